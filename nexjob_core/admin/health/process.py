"""Judges one process by what it knows of itself.

These alerts alone make it unready. A paused queue or a failed job is the same in every process, so taking
this one out of service would mend nothing, and would stall a rollout.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nexjob_core.admin.health.alerts import Alert, AlertKind, Severity
from nexjob_core.admin.health.bindings import judge_trigger
from nexjob_core.fleet.values import BindingState

MEND_THE_STORE = "See whether the database is up, its disk is full, or it is read-only. Run: nexjob doctor"
ALL_SLOTS_STUCK = "Every slot is taken by a job that was told to stop, and has not"


class Vitals(NamedTuple):
    now: float
    bindings: tuple[BindingState, ...] = ()
    is_stopping: bool = False
    has_joined: bool = True
    """Whether its last heartbeat is recent enough for it to take work."""
    failing_write: tuple[str, float] | None = None
    """Why its latest heartbeat, or its latest exchange of results for jobs, has failed, and since when."""
    lost_store: str | None = None
    is_stuck: bool = False


def judge_process(vitals: Vitals) -> list[Alert]:
    return [*_broken(vitals), *_idle(vitals)]


def broken(title: str, cause: str = "", since: float | None = None) -> Alert:
    """The one kind that fails `/healthz`."""
    return Alert(AlertKind.PROCESS_BROKEN, Severity.CRITICAL, "", title, cause, since, "Restart the process.")


def unheard(title: str) -> Alert:
    """For a supervisor to say of a child that has not reported."""
    return Alert(AlertKind.PROCESS_SILENT, Severity.WARNING, "", title, "", None, "See its log.")


def unreadable(cause: str = "", title: str = "The store does not answer") -> Alert:
    return Alert(AlertKind.STORE_UNREADABLE, Severity.CRITICAL, "", title, cause, None, MEND_THE_STORE)


def unwritable(title: str, cause: str, since: float | None = None) -> Alert:
    return Alert(AlertKind.STORE_UNWRITABLE, Severity.CRITICAL, "", title, cause, since, MEND_THE_STORE)


def _broken(vitals: Vitals) -> Iterator[Alert]:
    if vitals.lost_store is not None:
        yield broken("Its store is gone, or needs a newer release", vitals.lost_store)
    elif vitals.is_stuck:
        yield broken(ALL_SLOTS_STUCK)


def _idle(vitals: Vitals) -> Iterator[Alert]:
    if vitals.is_stopping:
        yield Alert(AlertKind.PROCESS_STOPPING, Severity.NOTICE, "", "It is stopping", "", None, "Wait.")
    elif vitals.failing_write:
        yield unwritable("It cannot write to the store", *vitals.failing_write)
    elif not vitals.has_joined:
        title = "Its heartbeat has not reached the store"
        yield Alert(AlertKind.PROCESS_STARTING, Severity.WARNING, "", title, "", None, MEND_THE_STORE)
    else:
        yield from filter(None, (judge_trigger(state, vitals.now) for state in vitals.bindings))
