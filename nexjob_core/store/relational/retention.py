"""Drops what is no longer to be kept."""

import math
from collections.abc import Sequence

import msgspec

from nexjob_core.store.relational import counters, dedupe
from nexjob_core.store.relational.log import successes
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.rules import purge_reach, purged
from nexjob_core.store.values import LARGEST_ID, Expiry, Purged, Transition


def trim_finished(transaction: Transaction, transitions: Sequence[Transition]) -> None:
    successes.trim_inputs(transaction, transitions)
    transaction.change("drop_progress", ids=[transition.id for transition in transitions])
    transaction.change("delete_attempts", ids=[transition.id for transition in transitions])


def erase(transaction: Transaction, ids: list[int]) -> None:
    transaction.change("delete_inputs", ids=ids)
    transaction.change("delete_attempts", ids=ids)


def erase_finished(transaction: Transaction, ids: list[int]) -> None:
    counters.lower_totals(transaction, ids)
    transaction.change("delete_history", ids=ids)
    erase(transaction, ids)


def purge(transaction: Transaction, app: str, expiry: Expiry, limit: int, after: int) -> Purged:
    if count := successes.purge(transaction, app, expiry, limit):
        return Purged(count, after)
    from_broker = [0, 1] if expiry.from_broker is None else [int(expiry.from_broker)]
    values = {"app": app, "after": after, **msgspec.structs.asdict(expiry), "from_broker": from_broker}
    in_reach = transaction.rows("last_in_reach", skipped=purge_reach(limit) - 1, **values)
    ((last, stored_at),) = in_reach or [(LARGEST_ID, math.inf)]
    ids = transaction.column("expired", last=last, limit=limit, **values)
    erase_finished(transaction, ids)
    return purged(ids, limit, last, stored_at, expiry.finished_before)


def prune_expired(transaction: Transaction, app: str, minutes_before: float, limit: int) -> int:
    transaction.change("delete_logs", logs=transaction.column("unused_logs", app=app))
    freed = dedupe.free(transaction, transaction.column("lapsed_dedupe_keys", app=app, limit=limit))
    return freed + counters.prune_minutes(transaction, app, minutes_before, limit)


def prune_dedupe_keys(transaction: Transaction, scope: str, before: float, limit: int) -> int:
    return dedupe.free(
        transaction, transaction.column("old_dedupe_keys", scope=scope, before=before, limit=limit)
    )
