"""Counts the jobs of a log, where it can without making an object of each."""

from collections import Counter
from itertools import compress

from nexjob_core.store.relational.key_order import with_rows
from nexjob_core.store.relational.log.reading import UNFINISHED, Search
from nexjob_core.store.relational.log.stored import logs_of, segments_of_log
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.sql import begins_at_inputs
from nexjob_core.store.values import JobCount, State, Where


def count(transaction: Transaction, where: Where) -> int:
    search = Search(transaction, where)
    if begins_at_inputs(where):
        return sum(1 for _ in search.between())
    logs, live, total = list(search.logs), search.states & UNFINISHED, 0
    if State.SUCCEEDED in search.states:
        total += int(transaction.value("count_successes", logs=logs, **search.times) or 0)
    if live == UNFINISHED:
        total += int(transaction.value("count_entries", logs=logs, **search.times) or 0)
    elif live:
        since, until = search.times["since"], search.times["until"]
        counts = [_by_state(transaction, log, since, until) for log in logs]
        total += sum(each[state] for each in counts for state in live)
    return total


def job_counts(transaction: Transaction, app: str) -> list[JobCount]:
    """Of the entries. A job type comes once for each of its logs."""
    return [
        JobCount(queue, name, state, jobs)
        for queue, name, log, *_, first_id in transaction.rows("supplies", app=app)
        if first_id is not None
        for state, jobs in _by_state(transaction, log, 0.0, float("inf")).items()
    ]


def unstarted_by_key(transaction: Transaction, app: str) -> Counter[int | None]:
    counts: Counter[int | None] = Counter()
    for log in logs_of(transaction, [app]):
        for segment in segments_of_log(transaction, log.id):
            counts.update(compress(segment.order_hashes, segment.unstarted))
    return counts


def _by_state(transaction: Transaction, log: int, since: float, until: float) -> dict[State, int]:
    """An unstarted entry is enqueued if it has no key, or is the first job of its key."""
    seen, heads = set[int | None](), set[int | None]()
    keyless = unstarted = running = 0
    for segment in segments_of_log(transaction, log):
        seen.update(map(segment.key_of, segment.started))
        keys = list(compress(segment.order_hashes, segment.unstarted))
        if since <= segment.stored_at < until:
            heads.update(set(keys) - seen)
            keyless, unstarted = keyless + keys.count(None), unstarted + len(keys)
            running += len(segment.started)
        seen.update(keys)
    enqueued = keyless + len(heads - {None} - with_rows(transaction, heads))
    return {State.WAITING: unstarted - enqueued, State.ENQUEUED: enqueued, State.PROCESSING: running}
