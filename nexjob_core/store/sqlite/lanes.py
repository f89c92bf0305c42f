"""Order. A lane has no row of its own: it is the live jobs that name it, by place."""

from collections.abc import Sequence
from typing import Protocol

from nexjob_core.store.rules import parkings
from nexjob_core.store.sqlite.transaction import Transaction


class Leaving(Protocol):
    """What the order needs to know of a live job."""

    id: int
    lane: int | None
    parked: bool
    next: int | None


def take_places(transaction: Transaction, count: int) -> range:
    """Numbers above all that were given out before. A new job's id is its first place."""
    last = transaction.value("advance_sequence", count=count)
    return range(last - count + 1, last + 1)


def leave(transaction: Transaction, jobs: Sequence[Leaving]) -> None:
    """Takes jobs out of the live table, and gives the lanes that they headed their next heads."""
    transaction.change("delete_live", ids=[job.id for job in jobs])
    if loose := [job.next for job in jobs if job.parked and job.next]:
        transaction.change("unlink", ids=loose)
    nexts = {job.lane: job.next for job in jobs if job.lane is not None and not job.parked}
    transaction.vacated_lanes = list(nexts)
    if nexts:
        linked = {id for id in nexts.values() if id}
        linked -= {id for (id,) in transaction.rows("not_linked", ids=list(linked))}
        # Where a chain has ended or is broken, the index has the lane's next job.
        by_index = [lane for lane, id in nexts.items() if id not in linked]
        transaction.change("unpark", ids=list(linked), lanes=by_index)


def parked_on_joining(transaction: Transaction, lanes: Sequence[int | None]) -> list[bool]:
    """For jobs about to join these lanes in this order, whether each will be behind another."""
    occupied = {lane for (lane,) in transaction.rows("occupied_lanes", lanes=list(set(lanes) - {None}))}
    return parkings(lanes, occupied)
