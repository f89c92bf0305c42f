"""What an operator does to jobs: retry, unblock and delete."""

from collections.abc import Sequence
from itertools import starmap
from typing import NamedTuple

from msgspec import Struct

from nexjob_core.store.relational import counters, dedupe, dependencies, retention
from nexjob_core.store.relational.key_order import leave, parked_on_joining, take_places
from nexjob_core.store.relational.log import spilling, successes
from nexjob_core.store.relational.log.stored import logs_of
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.rules import retaken, unclaimed_state
from nexjob_core.store.values import State


class _Failed(NamedTuple):
    """A failed job. It has a `place` only if it holds its key."""

    id: int
    app: str
    queue: str
    name: str
    binding: str | None
    priority: int
    order_hash: int | None
    claim_token: int
    worker: str | None
    started_at: float | None
    progress: bytes | None
    tenant: str | None
    dedupe_key: str | None
    place: int | None
    parked: bool


_KEPT_BY_RETRY = _Failed._fields.index("dedupe_key")


class _Resting(Struct):
    """A live job that is not being processed, or the row with which a failed job holds its key."""

    id: int
    state: str
    order_hash: int | None
    parked: bool


def retry(transaction: Transaction, app: str, ids: Sequence[int]) -> list[int]:
    failed = list(starmap(_Failed, transaction.rows("failed_jobs", app=app, ids=list(ids))))
    failed = _retake_dedupe_keys(transaction, failed)
    joining = [job.order_hash for job in failed if job.place is None]
    names = {job.name for job in failed}
    spilling.make_way(transaction, [log for log in logs_of(transaction, [app]) if log.name in names], joining)
    now, places = transaction.now, take_places(transaction, len(failed))
    parkings = parked_on_joining(transaction, [job.order_hash for job in failed])
    rows = []
    for job, *at_the_tail in zip(failed, places, parkings, strict=True):
        place, parked = at_the_tail if job.place is None else (job.place, job.parked)
        same = job._replace(claim_token=job.claim_token + 1)[:_KEPT_BY_RETRY]
        state = unclaimed_state(bool(parked), now, now)
        rows.append((*same, state, place, int(parked), now, int(bool(job.dedupe_key))))
    retried, columns = [job.id for job in failed], ", ".join(_Failed._fields[:_KEPT_BY_RETRY])
    transaction.change("delete_live", ids=[job.id for job in failed if job.place is not None])
    transaction.insert("nexjob_live", f"{columns}, state, place, parked, run_at, has_dependencies", rows)
    counters.lower_totals(transaction, retried)
    transaction.change("delete_history", ids=retried)
    return retried


def unblock(transaction: Transaction, app: str, ids: Sequence[int]) -> int:
    holds = [job for job in _resting(transaction, app, ids) if job.state == State.FAILED]
    transaction.change("set_holds_key", ids=[job.id for job in holds], holds_key=0)
    leave(transaction, holds)
    return len(holds)


def delete(transaction: Transaction, app: str, ids: Sequence[int]) -> int:
    from_logs = spilling.erase_unstarted(transaction, app, ids) + successes.erase(transaction, app, ids)
    resting = _resting(transaction, app, ids)
    unfinished = [job.id for job in resting if job.state != State.FAILED]
    finished = transaction.column("finished_jobs", app=app, ids=list(ids))
    leave(transaction, resting)
    dependencies.on_finished(transaction, dict.fromkeys(unfinished))
    retention.erase(transaction, unfinished)
    retention.erase_finished(transaction, finished)
    return from_logs + len(unfinished) + len(finished)


def _retake_dedupe_keys(transaction: Transaction, failed: list[_Failed]) -> list[_Failed]:
    """Leaves out the jobs whose dedupe key another job now owns."""
    dedupe_keys = {job.id: dedupe.decode(job.dedupe_key) for job in failed if job.dedupe_key}
    taken = retaken(dedupe_keys, dedupe.owners(transaction, [each.digest for each in dedupe_keys.values()]))
    dedupe.take(transaction, [(taken[job.id], job.id, job.app) for job in failed if job.id in taken])
    return [job for job in failed if job.id in taken or not job.dedupe_key]


def _resting(transaction: Transaction, app: str, ids: Sequence[int]) -> list[_Resting]:
    return list(starmap(_Resting, transaction.rows("resting_jobs", app=app, ids=list(ids))))
