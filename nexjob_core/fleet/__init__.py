"""What the processes of one app, its fleet, tell one another.

They never talk directly. Each writes small versioned values to the store, and reads those of the others.
`values` defines those shared values and `shared` reads and writes them. `heartbeat` keeps this process's own
up to date, and `processes` works out from all the heartbeats who is alive. `presence` works out what is
still in their code. `audit` keeps the records of operators' actions, and `retries` follows the
jobs that they have retried.
"""
