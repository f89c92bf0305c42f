"""Adds and deletes the jobs that have succeeded as entries."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import msgspec

from nexjob_core.store.relational import counters
from nexjob_core.store.relational.log.stored import (
    Log,
    StoredSegment,
    Success,
    insert_successes,
    log_with_id,
    logs_of,
    successes,
)
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.rules import Kind
from nexjob_core.store.values import Expiry, Keep, Report, State, Transition

_EVERYTHING, _NOTHING = Keep.ALL, Keep.NOTHING
_decode_reports = msgspec.json.Decoder(dict[int, Report]).decode


def add(transaction: Transaction, finished: Iterable[tuple[StoredSegment, float, list[Transition]]]) -> None:
    """Takes the jobs that started at one time, with their segment, which the caller then saves."""
    now, rows, discarded = transaction.now, [], list[tuple[int, Transition]]()
    amounts: defaultdict[int, tuple[int, float, float]] = defaultdict(lambda: (0, 0.0, 0.0))
    for segment, started_at, transitions in finished:
        if not transitions:
            continue
        members, reports = {}, {}
        jobs, ran, waited = amounts[segment.log]
        for each in transitions:
            del segment.started[each.id]
            ran += each.duration
            if each.keep is not _NOTHING:
                members[each.id] = segment.order_hashes[each.id - segment.first_id]
            if each.keep is not _EVERYTHING:
                discarded.append((segment.log, each))
            elif each.report is not None:
                reports[each.id] = each.report
        waited += len(transitions) * max(0.0, started_at - segment.stored_at)
        amounts[segment.log] = (jobs + len(transitions), ran, waited)
        if members:
            place = (max(members), segment.log, segment.first_id, segment.stored_at, started_at, now)
            success = Success(*place, segment.worker, transitions[0].claim_token, members)
            rows.append(success.row(_encoded(reports)))
    insert_successes(transaction, rows)
    for log, amount in amounts.items():
        counters.count(transaction, {_kind(log_with_id(transaction, log)): amount})
    trim_inputs(transaction, [each for _, each in discarded if each.keep is not _NOTHING])
    _erase_inputs(transaction, {each.id: log for log, each in discarded if each.keep is _NOTHING})


def trim_inputs(transaction: Transaction, transitions: Sequence[Transition]) -> None:
    rows = [(transition.id, None, 1, transition.envelope) for transition in transitions]
    transaction.update("nexjob_inputs", "id, body, trimmed, envelope", rows)


def reports_of(transaction: Transaction, success_ids: Collection[int]) -> dict[int, Report]:
    """By the ids of their jobs."""
    rows = transaction.rows("reports", ids=list(success_ids))
    return {id: report for _, reports in rows for id, report in _decode_reports(reports).items()}


def erase(transaction: Transaction, app: str, ids: Collection[int]) -> int:
    """Deletes those of the jobs that are among the successes, and says how many."""
    found = successes(
        transaction, "successes", first_ids=transaction.column("segments_of_jobs", ids=list(ids))
    )
    return _erase(
        transaction, [each for each in found if log_with_id(transaction, each.log).app == app], set(ids)
    )


def purge(transaction: Transaction, app: str, expiry: Expiry, limit: int) -> int:
    for log in logs_of(transaction, [app] if expiry.state is State.SUCCEEDED else []):
        is_of_kind = (log.queue, log.name) == (expiry.queue, expiry.name)
        if is_of_kind and expiry.from_broker in (None, log.binding is not None):
            old = successes(
                transaction, "old_successes", log=log.id, before=expiry.finished_before, limit=limit
            )
            if ids := [id for each in old for id in each.order_hashes][:limit]:
                return _erase(transaction, old, set(ids))
    return 0


def _erase(transaction: Transaction, among: list[Success], ids: set[int]) -> int:
    changed = [each for each in among if not ids.isdisjoint(each.order_hashes)]
    erased = {id: each.log for each in changed for id in ids.intersection(each.order_hashes)}
    remaining = [each for each in changed if not ids.issuperset(each.order_hashes)]
    reports, rows = reports_of(transaction, [each.id for each in remaining]), []
    for each in remaining:
        each.order_hashes = {id: key for id, key in each.order_hashes.items() if id not in ids}
        rows.append(each.row(_encoded({id: reports[id] for id in each.order_hashes if id in reports})))
    transaction.change("delete_successes", ids=[each.id for each in changed])
    insert_successes(transaction, rows)
    _erase_inputs(transaction, erased)
    return len(erased)


def _erase_inputs(transaction: Transaction, logs_by_id: dict[int, int]) -> None:
    transaction.change("delete_inputs", ids=list(logs_by_id))
    for log, jobs in Counter(logs_by_id.values()).items():
        counters.add_to_totals(transaction, {_kind(log_with_id(transaction, log)): -jobs})


def _kind(log: Log) -> Kind:
    return log.app, log.queue, log.name, State.SUCCEEDED, ""


def _encoded(reports: dict[int, Report]) -> bytes | None:
    return msgspec.json.encode(reports) if reports else None
