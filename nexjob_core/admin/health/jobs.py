"""Judges queues, schedules, failures and outbound messages."""

from collections.abc import Iterator
from shlex import quote

from nexjob_core.admin.health.alerts import Alert, AlertKind, Severity
from nexjob_core.admin.health.evidence import LONG_STALL, STALL, Evidence, Stall
from nexjob_core.admin.overview import QueueOverview
from nexjob_core.admin.tenants import MOST_TENANTS, tenant_label
from nexjob_core.fleet.values import Kind
from nexjob_core.jobs.outbound import sender_name
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import LIVE, State
from nexjob_core.support.text import counted

LATE_OCCURRENCE = 60.0
"""How long after its time an occurrence may be left unfired by a live worker."""
FIRST_CLAIM = 60.0
"""How long a worker has to take a job that is due, after it has started or the queue has been resumed."""

_NOT_LOOKED_UP = "", None


def judge_queues(evidence: Evidence) -> Iterator[Alert]:
    for queue in evidence.overview.queues:
        name, unfinished = queue.name, sum(queue.jobs[state] for state in LIVE)
        if queue.removed and not unfinished:
            continue
        waiting = f"It has {counted(unfinished, 'unfinished job')}."
        if queue.paused:
            title, step = f"The queue {name} is paused", f"Run: nexjob queues resume {quote(name)}"
            yield Alert(
                AlertKind.QUEUE_PAUSED,
                Severity.WARNING,
                name,
                title,
                waiting,
                evidence.queues_paused_at.get(name),
                step,
            )
        if queue.breaker not in (None, Stage.CLOSED):
            yield _breaker(queue, unfinished, waiting, evidence)
        if stall := evidence.stalled.get(name):
            yield _stalled(queue, stall, evidence)
    for name, breakers in evidence.tenant_breakers.items():
        if breakers:
            yield Alert(
                AlertKind.TENANTS_HELD,
                Severity.WARNING,
                name,
                f"The breaker of {name} holds back {counted(len(breakers), 'tenant')}",
                ", ".join(tenant_label(each.tenant) for each in breakers[:MOST_TENANTS]),
                min((each.since for each in breakers if each.since is not None), default=None),
                "Each closes by itself once its jobs succeed. "
                f"To close them now, run: nexjob queues reset {quote(name)}",
            )
    yield from _unserved(evidence)


def judge_schedules(evidence: Evidence) -> Iterator[Alert]:
    for name in evidence.schedules_never_run:
        title, cause = f"The schedule {name} has not started", "No worker has declared it yet."
        yield Alert(AlertKind.SCHEDULE_STOPPED, Severity.WARNING, name, title, cause, None, "Start a worker.")
    for name, due, has_worker, paused_at in evidence.schedules:
        if paused_at is not None:
            title, cause = f"The schedule {name} is paused", "Its occurrences are skipped."
            step = f"Run: nexjob schedules resume {quote(name)}"
            yield Alert(AlertKind.SCHEDULE_PAUSED, Severity.WARNING, name, title, cause, paused_at, step)
        elif due is not None and not has_worker:
            is_missed = due <= evidence.now
            yield Alert(
                AlertKind.SCHEDULE_STOPPED,
                Severity.CRITICAL if is_missed else Severity.WARNING,
                name,
                f"The schedule {name} has stopped",
                f"No live worker declares it, so it {'has missed an' if is_missed else 'will miss its next'} "
                "occurrence.",
                due if is_missed else evidence.stopped_at(Kind.SCHEDULE, name),
                f"Start a worker. If it is gone for good, run: nexjob forget schedule {quote(name)}",
            )
        elif due is not None and evidence.now - due > LATE_OCCURRENCE:
            title, cause = f"The schedule {name} has stopped", "A worker declares it, and has not fired it."
            step = "See the worker's log for the error."
            yield Alert(AlertKind.SCHEDULE_STOPPED, Severity.CRITICAL, name, title, cause, due, step)


def judge_failures(evidence: Evidence) -> Iterator[Alert]:
    for sender, count in evidence.failures.unsent.items():
        connector = sender.removeprefix(sender_name(""))
        error, since = evidence.failures.errors.get(sender, _NOT_LOOKED_UP)
        yield Alert(
            AlertKind.DESTINATION_FAILING,
            Severity.CRITICAL,
            connector,
            f"{counted(count, 'message')} could not be sent to {connector}",
            error,
            since,
            "They are kept, and sent again until it works. To check the broker, run: nexjob doctor",
            {"name": sender},
        )
    if held := evidence.overview.held_keys:
        yield Alert(
            AlertKind.KEYS_HELD,
            Severity.WARNING,
            "",
            f"Failed jobs hold {counted(held, 'key')}",
            "No later job of a held key runs.",
            evidence.first_holder.finished_at if evidence.first_holder else None,
            "Retry or cancel them. Run: nexjob jobs list --holding",
        )
    for group in evidence.failures.groups:
        counts = (("failed", group.failed), ("retrying", group.retrying))
        error, since = evidence.failures.errors.get(group.cause, _NOT_LOOKED_UP)
        first, *others = (name for name, _ in group.names.most_common())
        where = f"{first} and {counted(len(others), 'other')}" if others else first
        yield Alert(
            AlertKind.JOBS_FAILED if group.failed else AlertKind.JOBS_RETRYING,
            Severity.WARNING if group.failed else Severity.NOTICE,
            first,
            f"{', '.join(f'{count:,} {state}' for state, count in counts if count)} in {where}",
            error,
            since,
            f"Fix the cause. Then run: nexjob jobs retry --cause {group.cause}"
            if group.failed
            else "They are tried again by themselves.",
            {"cause": group.cause},
        )


def _breaker(queue: QueueOverview, unfinished: int, waiting: str, evidence: Evidence) -> Alert:
    name, circuit = queue.name, evidence.circuits.get(queue.name, Circuit())
    # A half-open breaker stays so until there is a job to try, and an idle queue has none.
    is_passing = queue.breaker is Stage.RECOVERING or (queue.breaker is Stage.HALF_OPEN and not unfinished)
    return Alert(
        AlertKind.BREAKER_OPEN,
        Severity.NOTICE if is_passing else Severity.CRITICAL,
        name,
        f"The breaker of {name} is {queue.breaker}"
        + " for jobs with no tenant" * (name in evidence.tenant_breakers),
        circuit.error or waiting,
        circuit.opened_at,
        "Fix what its jobs call, and it closes by itself. "
        f"To close it now, run: nexjob queues reset {quote(name)}",
    )


def _stalled(queue: QueueOverview, stall: Stall, evidence: Evidence) -> Alert:
    job, settled = stall.job, evidence.now - FIRST_CLAIM
    with_room = [
        process
        for process in evidence.live.values()
        if (w := process.worker) and w.serves(job.queue, job.name) and w.running < w.concurrency
    ]
    step = "If that is too slow, add workers, or cancel what hangs. Run: nexjob jobs list --state processing"
    severity = Severity.WARNING if stall.is_long else Severity.NOTICE
    if stall.is_throttled:
        why = "Other jobs are using its throttle."
    elif queue.jobs[State.PROCESSING] or not with_room:
        why = "It waits for jobs that are running."
    elif evidence.pauses_changed_at > settled or all(each.started_at > settled for each in with_room):
        why, step = "A worker has only just become able to take it.", "Wait."
    else:
        severity, why, step = Severity.CRITICAL, "A worker has free slots.", "See the workers' logs."
    minutes = (LONG_STALL if stall.is_long else STALL) / 60
    return Alert(
        AlertKind.QUEUE_STALLED,
        severity,
        queue.name,
        f"The queue {queue.name} {'is waiting' if severity is Severity.NOTICE else 'has stalled'}",
        f"Job {job.id} is due, and no job of the queue has ended in {minutes:.0f} minutes. {why}",
        job.run_at,
        step,
    )


def _unserved(evidence: Evidence) -> Iterator[Alert]:
    has_workers = any(not worker.silent for worker in evidence.overview.workers)
    for each in sorted(evidence.overview.unserved, key=lambda each: -each.count):
        oldest = evidence.oldest_unserved.get(job_type := (each.queue, each.name))
        times = [evidence.stopped_at(Kind.JOB, each.name)]
        if oldest:
            times.append(oldest.run_at if oldest.run_at <= evidence.now else oldest.created_at)
        is_due = job_type not in evidence.only_scheduled
        yield Alert(
            AlertKind.JOBS_UNSERVED,
            Severity.CRITICAL if is_due else Severity.WARNING,
            each.name,
            f"No live worker runs {each.name}",
            f"{counted(each.count, 'job')} in {each.queue}{'' if is_due else ', all scheduled'}.",
            max(filter(None, times), default=None),
            "Start a worker that has the job and serves its queue. If the job was renamed, list its old name "
            "in aliases=. If it is gone for good, run: "
            f"nexjob jobs cancel --name {quote(each.name)} --queue {quote(each.queue)}"
            if has_workers
            else "Start a worker.",
            {"name": each.name, "queue": each.queue},
        )
