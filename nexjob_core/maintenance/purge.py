"""Deletes the finished jobs, and the records of the audit trail, whose time is up."""

import logging
from collections.abc import Iterator

from nexjob_core.errors import Conflict
from nexjob_core.fleet.audit import prune_records
from nexjob_core.fleet.processes import job_settings, live_processes
from nexjob_core.fleet.shared import LAST_PASSES
from nexjob_core.fleet.values import Fired
from nexjob_core.maintenance.forget import forget_long_removed
from nexjob_core.policies.retention import Retention
from nexjob_core.store import ABSENT, FINAL, Store

log = logging.getLogger("nexjob")

MINUTES_KEPT = 7 * 86400.0
LONGEST_WAIT = 60.0


class Purger:
    """One process of the fleet makes each pass. A step is one statement, so it can stop between any two."""

    def __init__(self, app: str, retention: Retention) -> None:
        self._app = app
        self._retention = retention
        self._pass: Iterator[None] | None = None
        self._owed = False

    def step(self, store: Store) -> float:
        if self._pass is None:
            if not self._owed and (wait := self._reserve_pass(store)):
                return min(wait, LONGEST_WAIT)
            self._pass, self._owed = purge_pass(store, self._app, self._retention), True
        steps, self._pass = self._pass, None  # after an error, the pass begins again
        for _ in steps:
            self._pass = steps
            return 0
        self._owed = False
        return 0

    def _reserve_pass(self, store: Store) -> float:
        """Returns zero if this process is to make the pass now, or else the seconds until the next is due."""
        every, _ = self._retention.pace
        last = LAST_PASSES.get(store, self._app, "purge")
        if last and last.age < every:
            return every - last.age
        try:
            store.put(
                [
                    LAST_PASSES.put(
                        self._app, "purge", Fired(store.info().now), last.version if last else ABSENT
                    )
                ]
            )
        except Conflict:
            return every
        return 0


def purge_pass(store: Store, app: str, retention: Retention) -> Iterator[None]:
    """Uses the retention that each job's workers have declared, or `retention` if none has."""
    now, declared, (_, batch), purged = store.info().now, job_settings(store, app), retention.pace, 0
    for job_count in store.job_counts(app, FINAL):
        settings = declared.get(job_count.name)
        periods = (settings and settings.periods) or retention.periods
        has_handler = bool(settings and settings.dead_letter)
        for expiry in periods.expiries(job_count.queue, job_count.name, job_count.state, has_handler, now):
            resume = None
            while True:
                done = store.purge(app, expiry, batch, resume)
                purged, resume = purged + done.count, done.resume
                yield
                if resume is None:
                    break
    while store.prune_expired(app, now - MINUTES_KEPT, batch) >= batch:
        yield
    workers = (process.worker for process in live_processes(store, app).values() if process.worker)
    kept = {
        retention.audit_seconds,
        *(each.audit_seconds for each in workers if each.audit_seconds is not None),
    }
    while all(kept) and prune_records(store, app, now - max(kept), batch) >= batch:
        yield
    forget_long_removed(store, app, now)
    if purged:
        log.info("Purged %d finished jobs.", purged)
