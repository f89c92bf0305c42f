"""Applies transitions: finishes jobs, or requeues them."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from nexjob_core.store.relational import counters, dependencies, retention
from nexjob_core.store.relational.enqueue import enqueue
from nexjob_core.store.relational.key_order import leave
from nexjob_core.store.relational.log import recording, spilling
from nexjob_core.store.relational.transaction import Transaction, to_json
from nexjob_core.store.rules import Changes, LiveJob, cause_of, counted, holds, kept
from nexjob_core.store.values import FINAL, Keep, Progress, State, Transition

_NEVER_TO_RUN = (State.CANCELLED, State.EXPIRED)


def lock_for(transaction: Transaction, transitions: Sequence[Transition]) -> None:
    if any(transition.follow_ups for transition in transitions):
        transaction.lock_ids()
    transaction.lock()


def apply(transaction: Transaction, transitions: Sequence[Transition]) -> list[bool]:
    """The caller has called `lock_for`."""
    segments = recording.read(transaction, recording.first_ids_of(transitions))
    return apply_to_rows(
        transaction, transitions, recording.record(transaction, segments, transitions).succeeded
    )


def apply_to_rows(
    transaction: Transaction, transitions: Sequence[Transition], succeeded: Collection[int]
) -> list[bool]:
    """The jobs that have `succeeded` as entries of a log need only their follow-ups."""
    of_rows = [transition for transition in transitions if transition.id not in succeeded]
    changes = _with_live_jobs(transaction, of_rows)
    _change_rows(transaction, changes)
    applied = {*succeeded, *(job.id for _, job in changes)}
    emitted = [(job, each.id) for each in transitions if each.id in applied for job in each.follow_ups]
    if emitted:
        enqueue(transaction, [job for job, _ in emitted], follows=[id for _, id in emitted])
    _discard(transaction, changes)
    return [transition.id in applied for transition in transitions]


def save(transaction: Transaction, progress: Sequence[Progress]) -> None:
    latest = {(each.id, each.claim_token): each.value for each in progress}
    live = _live_jobs(transaction, [id for id, _ in latest], leaving=())
    running = {(job.id, job.claim_token) for job in live.values() if job.state == State.PROCESSING}
    saved = [(id, value) for (id, claim_token), value in latest.items() if (id, claim_token) in running]
    transaction.update("nexjob_live", "id, progress", saved)


def _with_live_jobs(transaction: Transaction, transitions: Sequence[Transition]) -> Changes:
    """The transitions that have their job's claim token."""
    leaving = {each.id for each in transitions if each.claim_token == 0 and each.to in _NEVER_TO_RUN}
    live = _live_jobs(transaction, [each.id for each in transitions], leaving)
    return [
        (each, job)
        for each in transitions
        if (job := live.get(each.id)) and job.claim_token == each.claim_token
    ]


def _live_jobs(transaction: Transaction, ids: list[int], leaving: Collection[int]) -> dict[int, LiveJob]:
    """Those that are entries of a log become rows first."""
    rows = transaction.rows("live_jobs", ids=ids)
    if len(rows) < len(ids) and spilling.make_rows(transaction, set(ids) - {row[0] for row in rows}, leaving):
        rows = transaction.rows("live_jobs", ids=ids)
    return {row[0]: LiveJob(*row) for row in rows}


def _change_rows(transaction: Transaction, changes: Changes) -> None:
    if not changes:
        return
    saved = [(job.id, transition.progress) for transition, job in changes if transition.progress is not None]
    transaction.update("nexjob_live", "id, progress", saved)
    # Requeuing comes first, so that a follower is waiting again by the time that its head's finishing
    # promotes it.
    _send_back(transaction, [(transition, job) for transition, job in changes if transition.to not in FINAL])
    _finish(transaction, [(transition, job) for transition, job in changes if transition.to in FINAL])
    _keep_reports(transaction, changes)
    counters.count(transaction, counted(changes))


def _send_back(transaction: Transaction, changes: Changes) -> None:
    now, rows, causes = transaction.now, [], []
    for transition, job in changes:
        run_at = now + transition.delay
        rows.append(
            (job.id, job.state_if_due_at(run_at, now), run_at, transition.attempt, job.claim_token + 1)
        )
        if (cause := cause_of(transition)) is not None or transition.attempt == 0:
            causes.append((job.id, cause))
    transaction.update("nexjob_live", "id, state, run_at, attempt, claim_token", rows)
    transaction.update("nexjob_live", "id, cause", causes)


def _finish(transaction: Transaction, changes: Changes) -> None:
    alike = defaultdict(list)
    for transition, _ in changes:
        alike[transition.to, transition.attempt, cause_of(transition)].append(transition.id)
    for (state, attempt, cause), ids in alike.items():
        transaction.change("insert_history", ids=ids, state=state, attempt=attempt, cause=cause)
    if outcomes := {job.id: transition.to for transition, job in changes if job.has_dependencies}:
        dependencies.on_finished(transaction, outcomes)
    if holders := [job.id for transition, job in changes if transition.hold and holds(transition, job)]:
        transaction.change("hold_keys", ids=holders)
        transaction.change("set_holds_key", ids=holders, holds_key=1)
        changes = [(transition, job) for transition, job in changes if not holds(transition, job)]
    leave(transaction, [job for _, job in changes])


def _discard(transaction: Transaction, changes: Changes) -> None:
    everything = Keep.ALL
    if keeps := [(each, kept(each, job)) for each, job in changes if each.keep != everything]:
        retention.trim_finished(transaction, [each for each, keep in keeps if keep == Keep.NO_BODY])
        retention.erase_finished(transaction, [each.id for each, keep in keeps if keep == Keep.NOTHING])


def _keep_reports(transaction: Transaction, changes: Changes) -> None:
    now = transaction.now
    rows = [
        (job.id, job.claim_token, job.attempt, job.worker, job.started_at, now, to_json(transition.report))
        for transition, job in changes
        if transition.report is not None
    ]
    columns = "job_id, claim_token, number, worker, started_at, finished_at, report"
    transaction.insert("nexjob_attempts", columns, rows)
