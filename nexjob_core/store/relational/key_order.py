"""Keeps a key's rows in order. They share an `order_hash` and are sorted by `place`.

All but the head are `parked`.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.rules import parkings

_MANY = 200
"""For more keys than this, it is quicker to list those that have rows than to ask about each."""
_LONGEST_LIST = 2000


class Leaving(Protocol):
    """What the order needs to know of a live job."""

    id: int
    order_hash: int | None
    parked: bool


def take_places(transaction: Transaction, count: int) -> range:
    """Reserves the next numbers of the sequence that orders jobs. A new job's id is its first place."""
    last = transaction.value("last_id")
    transaction.change("set_last_id", last_id=last + count)
    return range(last + 1, last + count + 1)


def leave(transaction: Transaction, jobs: Sequence[Leaving]) -> None:
    """Takes jobs out of the live table, and gives a new head to each key that one of them was the head of."""
    heads = {job.id for job in jobs if job.order_hash is not None and not job.parked}
    transaction.change("delete_live", ids=[job.id for job in jobs if job.id not in heads])
    successors = transaction.ask("first_parked", heads=list(heads))
    transaction.change("delete_live", ids=list(heads))
    transaction.change("unpark", ids=[id for (id,) in successors() if id is not None])


def with_rows(transaction: Transaction, order_hashes: Collection[int | None]) -> set[int]:
    """Those of the keys that have a live row."""
    wanted = {each for each in order_hashes if each is not None}
    # A long log may have a million keys, of which few have rows.
    if len(wanted) > _MANY:
        limit = min(len(wanted), _LONGEST_LIST)
        if len(found := transaction.column("all_keys_with_rows", limit=limit)) < limit:
            return wanted.intersection(found)
    return set(transaction.column("keys_with_rows", order_hashes=list(wanted)))


def parked_on_joining(transaction: Transaction, order_hashes: Sequence[int | None]) -> list[bool]:
    """For jobs about to be added to these keys in this order: whether each will wait behind another."""
    return parkings(order_hashes, with_rows(transaction, order_hashes))
