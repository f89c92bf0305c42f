"""The totals of finished jobs and the counts of each minute, which spare reading the history."""

from collections.abc import Mapping

from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.rules import Kind, minute_of
from nexjob_core.store.values import FINAL, Minute, State


def count(transaction: Transaction, kinds: Mapping[Kind, tuple[int, float, float]]) -> None:
    """Each kind has its count, the seconds that its jobs ran and the seconds that they waited."""
    start = minute_of(transaction.now)
    rows = [(app, start, *kind, *amounts) for (app, *kind), amounts in kinds.items()]
    key = "app, start, queue, name, state, fingerprint"
    transaction.upsert("nexjob_minutes", key, "jobs, run_seconds, wait_seconds", rows, add=True)
    add_to_totals(transaction, {kind: jobs for kind, (jobs, _, _) in kinds.items() if kind[3] in FINAL})


def add_to_totals(transaction: Transaction, kinds: Mapping[Kind, int]) -> None:
    rows = [(*kind, jobs) for kind, jobs in kinds.items()]
    transaction.upsert("nexjob_totals", "app, queue, name, state, cause", "jobs", rows, add=True)


def lower_totals(transaction: Transaction, ids: list[int]) -> None:
    """For rows that are about to leave the history."""
    rows = transaction.rows("kinds_of_finished", ids=ids)
    kinds = {(app, queue, name, state, cause or ""): -jobs for app, queue, name, state, cause, jobs in rows}
    add_to_totals(transaction, kinds)


def minutes(transaction: Transaction, app: str, since: float) -> list[Minute]:
    rows = transaction.rows("minutes", app=app, start=minute_of(since))
    return [Minute(start, queue, name, State(state), *rest) for start, queue, name, state, *rest in rows]


def prune_minutes(transaction: Transaction, app: str, before: float, limit: int) -> int:
    old = transaction.rows("old_minutes", app=app, before=minute_of(before), limit=limit)
    if old:
        last = old[-1][0]
        transaction.change("delete_minutes_before", app=app, start=last)
        for start, queue, name, state, fingerprint in old:
            if start == last:
                kind = {"queue": queue, "name": name, "state": state, "fingerprint": fingerprint}
                transaction.change("delete_minute", app=app, start=start, **kind)
    return len(old)
