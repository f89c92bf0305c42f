"""The background tasks that keep jobs moving, one to a module.

`promote` enqueues jobs that have fallen due, `unstage` empties the outbox, `schedules` fires cron jobs,
`rescue` requeues the jobs of dead workers, and `purge` deletes old ones. `cancel`, `canaries`,
`dedupe_keys` and `forget` have no loop of their own: operators, breakers, intake and `purge` call them.

Each needs only the store and plain values. Many processes may run one at once: claim tokens and versions let
only one of them make each change.
"""
