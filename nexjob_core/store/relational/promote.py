"""Enqueues the scheduled jobs that have fallen due, and the children whose parents have finished."""

from nexjob_core.store.relational import dependencies
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.values import Promoted


def if_idle(transaction: Transaction, app: str, limit: int) -> Promoted | None:
    """What `promote` would return, if it would change nothing. This needs no lock."""
    ended = transaction.ask("ended_edges", app=app, limit=1)
    if (next_in := _next_due_in(transaction, app)) == 0 or ended():
        return None
    return Promoted(0, next_in, dependencies.unrunnable(transaction, app, limit))


def promote(transaction: Transaction, app: str, limit: int) -> Promoted:
    due = transaction.column("due", app=app, limit=limit)
    transaction.change("promote", ids=due)
    count = len(due) + dependencies.note_parents(transaction, app, limit)
    return Promoted(count, _next_due_in(transaction, app), dependencies.unrunnable(transaction, app, limit))


def _next_due_in(transaction: Transaction, app: str) -> float | None:
    run_at: float | None = transaction.value("first_due", app=app)
    return None if run_at is None else max(0.0, run_at - transaction.now)
