"""Enqueues each occurrence of a schedule, once across the fleet."""

import logging
from collections.abc import Iterable

from nexjob_core.errors import Conflict, StoreUnavailable
from nexjob_core.fleet.shared import PAUSED_SCHEDULES, SCHEDULES
from nexjob_core.fleet.values import Fired
from nexjob_core.jobs.schedule import Schedule
from nexjob_core.store import ABSENT, Duplicate, Store
from nexjob_core.telemetry.counts import count_enqueued

log = logging.getLogger("nexjob")

LONGEST_WAIT = 5.0


def fire_schedules(store: Store, app: str, schedules: Iterable[Schedule]) -> float:
    """Returns how long to wait before the next look."""
    paused = PAUSED_SCHEDULES.read(store, app)  # read first, since resuming also moves the last occurrence on
    now, fired, wait = store.info().now, SCHEDULES.read(store, app), LONGEST_WAIT
    for schedule in (each for each in schedules if each.name not in paused):
        entry = fired.get(schedule.key)
        try:
            if entry is None:
                store.put([SCHEDULES.put(app, schedule.key, Fired(now), ABSENT)])
            else:
                _fire(store, app, schedule, schedule.cron.due(entry.value.up_to, now), entry.version)
            wait = min(wait, next(schedule.cron.after(now), now + wait) - now)
        except Conflict:
            wait = 0  # another process was quicker
        except StoreUnavailable:
            raise
        except Exception:
            log.exception("The schedule %s could not fire. Other schedules are not affected.", schedule.name)
    return wait


def _fire(store: Store, app: str, schedule: Schedule, due: list[float], version: int) -> None:
    if due:
        tick = SCHEDULES.put(app, schedule.key, Fired(due[-1]), version)
        jobs = list(map(schedule.job, due))
        outcomes = store.enqueue(jobs, [tick])
        count_enqueued(jobs, outcomes)
        for stored in outcomes:
            if isinstance(stored, Duplicate):
                log.info(
                    "The schedule %s skips an occurrence, because job %d is unfinished.",
                    schedule.name,
                    stored.id,
                )
        store.notify(app)
