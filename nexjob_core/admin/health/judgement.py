"""Judges an app as a whole."""

import time
from collections.abc import Iterator

from nexjob_core.admin.health.alerts import Alert, AlertKind, Severity, gravest_first
from nexjob_core.admin.health.bindings import judge_bindings
from nexjob_core.admin.health.evidence import Evidence, Reader
from nexjob_core.admin.health.jobs import judge_failures, judge_queues, judge_schedules
from nexjob_core.admin.health.process import ALL_SLOTS_STUCK, broken, unreadable, unwritable
from nexjob_core.admin.overview import Overview
from nexjob_core.errors import NexJobError
from nexjob_core.store import JobCount
from nexjob_core.support.text import counted, one_line

PROCESSES_NAMED = 3
OLD_SNAPSHOT = 600.0
OLD_IN_TRANSACTIONS = 100_000
"""For a snapshot whose start the database does not tell."""


def check(
    reader: Reader, job_counts: list[JobCount] | None = None, found: Overview | None = None
) -> list[Alert]:
    """The app's alerts, gravest first. A store that fails is an alert too."""
    try:
        evidence = reader.gather(job_counts, found)
    except NexJobError as error:
        return reader.onsets.date([unreadable(one_line(error))], time.time())
    return reader.onsets.date(judge(evidence), evidence.now)


def judge(evidence: Evidence) -> list[Alert]:
    parts = _store, _heartbeats, _stuck, judge_bindings, judge_queues, judge_schedules, judge_failures
    return gravest_first(alert for part in parts for alert in part(evidence))


def _store(evidence: Evidence) -> Iterator[Alert]:
    for what, cause in evidence.unread.items():
        yield unreadable(cause, f"The store could not report {what}")
    workers = (beat.value.worker for beat in evidence.beats.values() if not beat.value.is_late(beat.age))
    if failures := [worker.failure for worker in workers if worker and worker.failure]:
        yield unwritable(f"{counted(len(failures), 'worker')} cannot write to the store", *failures[0])
    if (snapshot := evidence.snapshot) is None:
        return
    if (
        snapshot.transactions >= OLD_IN_TRANSACTIONS
        if snapshot.since is None
        else evidence.now - snapshot.since >= OLD_SNAPSHOT
    ):
        yield Alert(
            AlertKind.OLD_SNAPSHOT,
            Severity.WARNING,
            "",
            "An old snapshot holds vacuum back",
            f"The {snapshot.holder} is {counted(snapshot.transactions, 'transaction')} behind. "
            "While it lasts, the store grows and claims get slower.",
            snapshot.since,
            f"Let it finish. To end it, run in the database: {snapshot.cure}",
        )


def _stuck(evidence: Evidence) -> Iterator[Alert]:
    if ids := [id for id, each in evidence.live.items() if each.worker and each.worker.is_stuck]:
        yield broken(f"{counted(len(ids), 'worker')} can take no job", f"{ALL_SLOTS_STUCK}: {_named(ids)}.")


def _named(ids: list[str]) -> str:
    return ", ".join(ids[:PROCESSES_NAMED]) + " and others" * (len(ids) > PROCESSES_NAMED)


def _heartbeats(evidence: Evidence) -> Iterator[Alert]:
    """A store that takes no writes cannot be told so. It shows as heartbeats that all stop together."""
    late = {id: beat for id, beat in evidence.beats.items() if beat.value.is_late(beat.age)}
    if not late:
        return
    ages = [beat.age for beat in late.values()]
    named = _named([*late])
    if len(late) == len(evidence.beats):
        yield Alert(
            AlertKind.NO_HEARTBEATS,
            Severity.CRITICAL,
            "",
            "No process is reporting",
            f"The store takes no writes, as when its disk is full, or every process has died: {named}.",
            evidence.now - min(ages),
            "Restart the processes, unless `nexjob doctor` says that the store refuses writes.",
        )
        return
    workers = sum(beat.value.worker is not None for beat in late.values())
    counts = (counted(n, noun) for n, noun in ((workers, "worker"), (len(late) - workers, "trigger")) if n)
    yield Alert(
        AlertKind.PROCESS_SILENT,
        Severity.WARNING,
        "",
        f"{' and '.join(counts)} fell silent",
        f"No heartbeat has come from {named}.",
        evidence.now - max(ages),
        "See whether it has crashed or is cut off. The others take over its work after heartbeat_timeout.",
    )
