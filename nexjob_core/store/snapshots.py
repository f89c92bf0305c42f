"""What a store also offers if another session's snapshot can keep its database from cleaning up."""

from typing import NamedTuple

from nexjob_core.store.protocol import Store


class Snapshot(NamedTuple):
    holder: str
    """Such as "session 4711 of the role reports"."""
    transactions: int
    """How many have begun since."""
    since: float | None
    """None if the database does not tell, or not to our role."""
    cure: str
    """The statement that ends it."""


def oldest_snapshot(store: Store) -> Snapshot | None:
    ask = getattr(store, "oldest_snapshot", None)
    return ask() if ask else None
