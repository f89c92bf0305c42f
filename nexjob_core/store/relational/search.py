"""Reads jobs and their counts, whether they are rows or are in a log."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter

import msgspec
from msgspec.structs import astuple

from nexjob_core.store.relational import conditions
from nexjob_core.store.relational.key_order import with_rows
from nexjob_core.store.relational.log import counting, successes
from nexjob_core.store.relational.log.reading import UNFINISHED, Found, Search
from nexjob_core.store.relational.transaction import Row, Transaction
from nexjob_core.store.values import (
    FINAL,
    LARGEST_ID,
    LIVE,
    Attempt,
    Blocked,
    JobCount,
    JobDetails,
    JobRow,
    Report,
    State,
    Where,
)

_by_id = attrgetter("id")


def find(
    transaction: Transaction, where: Where, limit: int, after: int | None, newest_first: bool
) -> list[JobRow]:
    above, below = (0, LARGEST_ID if after is None else after) if newest_first else (after or 0, LARGEST_ID)
    rows = _rows(transaction, where, limit, above, below, newest_first)
    if rows and len(rows) == limit:  # no job beyond these can be on the page
        above, below = (rows[-1].id, below) if newest_first else (above, rows[-1].id)
    search = Search(transaction, where)
    rows += search.as_rows(list(islice(search.between(above, below, newest_first), limit)))
    return sorted(rows, key=_by_id, reverse=newest_first)[:limit]


def count(transaction: Transaction, where: Where) -> int:
    queries = conditions.on_rows(transaction, where, 0, LARGEST_ID, False, counting=True)
    answers = [transaction.ask("count", parts, **values) for parts, values in queries]
    return counting.count(transaction, where) + sum(int(jobs) for answer in answers for (jobs,) in answer())


def in_flight(transaction: Transaction, app: str, worker: str) -> list[JobRow]:
    rows = transaction.ask(
        "find", conditions.in_flight(transaction), app=app, worker=worker, limit=LARGEST_ID
    )
    search = Search(transaction, Where(app=app))
    entries = search.as_rows([each for each in search.running() if each.worker == worker])
    return sorted([*map(_job, rows()), *entries], key=_by_id)


def busy_workers(transaction: Transaction, app: str) -> list[str]:
    rows = transaction.ask("busy_workers", app=app)
    of_entries = {each.worker for each in Search(transaction, Where(app=app)).running() if each.worker}
    return sorted({worker for (worker,) in rows()} | of_entries)


def details(transaction: Transaction, app: str, ids: Sequence[int]) -> list[JobDetails]:
    where = Where(app=app, ids=tuple(ids))
    jobs, of_logs = _rows(transaction, where, len(ids), 0, LARGEST_ID, False), {}
    if len(jobs) < len(ids):
        search = Search(transaction, where)
        of_logs = {each.id: each for each in search.between()}
        jobs = sorted(jobs + search.as_rows(of_logs.values()), key=_by_id)
    found = [job.id for job in jobs]
    inputs, edges = transaction.ask("inputs", ids=found), transaction.ask("awaited_parents", ids=found)
    attempts, parents = _attempts(transaction, found, of_logs), defaultdict(list)
    for child, parent in edges():
        parents[child].append(parent)
    results = []
    for job, (id, body, envelope, progress, trimmed, head, broker_ref) in zip(jobs, inputs(), strict=True):
        kept, awaited, head = (
            tuple(attempts[id]),
            tuple(parents[id]),
            of_logs[id].head if id in of_logs else head,
        )
        results.append(
            JobDetails(job, body, envelope, kept, progress, bool(trimmed), awaited, head, broker_ref)
        )
    return results


def job_counts(transaction: Transaction, app: str, states: Sequence[State], by_cause: bool) -> list[JobCount]:
    totals = transaction.ask("totals", app=app, states=[state for state in states if state in FINAL])
    live = [state for state in states if state in LIVE]
    counts: Counter[tuple[str, str, str, str | None]] = Counter()
    if by_cause:
        of_live = transaction.rows("live_counts_by_cause", app=app) if live else []
        for queue, name, state, jobs, cause in [*of_live, *totals()]:
            counts[queue, name, state, cause] += jobs if cause else 0
    else:
        rows = transaction.rows("live_counts", app=app, states=live)
        entries = counting.job_counts(transaction, app) if UNFINISHED.intersection(live) else []
        for queue, name, state, jobs, *_ in [*rows, *map(astuple, entries), *totals()]:
            counts[queue, name, state, None] += int(jobs)
    return [
        JobCount(queue, name, State(state), jobs, cause)
        for (queue, name, state, cause), jobs in counts.items()
        if jobs and state in states
    ]


def blocked(transaction: Transaction, app: str, limit: int) -> list[Blocked]:
    entries = counting.unstarted_by_key(transaction, app)
    keys = list(with_rows(transaction, entries))
    rows = transaction.rows("blocked", (("among", ""),), app=app, limit=limit)
    among = (("among", "and order_hash in :keys"),)
    rows += transaction.rows("blocked", among, app=app, keys=keys, limit=len(keys))
    behind = {id: jobs + entries[key] for id, key, jobs in rows}
    return [
        Blocked(id, -jobs) for jobs, id in sorted((-jobs, id) for id, jobs in behind.items() if jobs)[:limit]
    ]


def _rows(
    transaction: Transaction, where: Where, limit: int, above: int, below: int, newest_first: bool
) -> list[JobRow]:
    queries = conditions.on_rows(transaction, where, above, below, newest_first)
    answers = [transaction.ask("find", parts, limit=limit, **values) for parts, values in queries]
    return list(
        map(_job, sorted((row for answer in answers for row in answer()), reverse=newest_first)[:limit])
    )


def _attempts(
    transaction: Transaction, ids: list[int], of_logs: dict[int, Found]
) -> dict[int, list[Attempt]]:
    attempts = defaultdict(list)
    for id, text, claim_token, number, worker, started_at, finished_at in transaction.rows(
        "attempts", ids=ids
    ):
        report = astuple(msgspec.json.decode(text, type=Report))
        attempts[id].append(Attempt(claim_token, number, worker, started_at, finished_at, *report))
    reports = successes.reports_of(transaction, {each.success for each in of_logs.values() if each.success})
    for id in reports.keys() & of_logs.keys():
        job = of_logs[id]
        ran = (job.worker, job.started_at, job.finished_at or 0.0)
        attempts[id].append(Attempt(job.claim_token - 1, 1, *ran, *astuple(reports[id])))
    return attempts


def _job(row: Row) -> JobRow:
    job_id, claim_token, queue, name, state, attempt, priority, binding, key, tags, *rest = row
    rest[-5] = bool(rest[-5])  # holds_key
    tags = tuple(msgspec.json.decode(tags)) if tags else ()
    return JobRow(
        job_id, claim_token, queue, name, State(state), attempt, priority, binding, key, tags, *rest
    )
