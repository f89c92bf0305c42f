"""Makes rows of entries, so that the rules for rows apply to them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from nexjob_core.store.log_protocol import SHARDS
from nexjob_core.store.relational.key_order import parked_on_joining
from nexjob_core.store.relational.log.stored import (
    Log,
    StoredSegment,
    log_with_id,
    save_segments,
    segments,
    segments_of_jobs,
    segments_of_shard,
)
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.values import LARGEST_ID, State

_LIVE_COLUMNS = (
    "id, place, app, queue, name, binding, priority, order_hash, parked, run_at, "
    "state, attempt, claim_token, worker, started_at"
)

Entries = Mapping[int, StoredSegment]
"""Some entries' ids, each with its segment."""

AT_ONCE = 2000


class LongBacklog(Exception):
    """Spilling these keys' entries in one transaction would keep the lock from everyone else for too long."""

    def __init__(self, log: int, keys: set[int | None], last: int) -> None:
        self._entries = log, keys, last

    def spill_some(self, transaction: Transaction) -> bool:
        """Says whether more may be left."""
        some = dict(islice(_scan(transaction, *self._entries), AT_ONCE))
        _take_out(transaction, some, ())
        return len(some) == AT_ONCE


def spill(transaction: Transaction, entries: Entries, leaving: Collection[int] = ()) -> None:
    """The caller has their lease, or else nobody has. It saves the segments afterwards.

    An entry that is `leaving` is about to be cancelled before it has started. So it may be taken from the
    middle of its key, and never becomes its head.
    """
    ordered = sorted(entries.items(), key=lambda entry: entry[0])
    joining = [None if id in leaving else segment.key_of(id) for id, segment in ordered]
    rows = []
    for (id, segment), parked in zip(ordered, parked_on_joining(transaction, joining), strict=True):
        log, key = log_with_id(transaction, segment.log), segment.key_of(id)
        parked = parked or (id in leaving and key is not None)
        claim: tuple[object, ...] = (State.WAITING if parked else State.ENQUEUED, 0, 0, None, None)
        if id in segment.started:
            claim = (State.PROCESSING, 1, segment.claim_token, segment.worker, segment.started[id])
        job_type = (log.app, log.queue, log.name, log.binding, log.priority)
        rows.append((id, id, *job_type, key, int(parked), segment.stored_at, *claim))
        segment.remove(id)
    transaction.insert("nexjob_live", _LIVE_COLUMNS, rows)


def revoke(transaction: Transaction, log: int, shards: Collection[int]) -> None:
    """Ends the leases of these shards. The entries that have started go on as rows."""
    leased = segments(transaction, "leased_segments", log=log, shards=list(shards))
    spill(transaction, {id: segment for segment in leased for id in segment.started})
    for segment in leased:
        segment.worker = segment.claim_token = segment.touched_at = None
    save_segments(transaction, leased)


def make_rows(transaction: Transaction, ids: Collection[int], leaving: Collection[int] = ()) -> list[int]:
    """Spills and returns those of the jobs that are entries. The earlier entries of their keys go too."""
    found = _entries_among(segments_of_jobs(transaction, ids), ids)
    keys: defaultdict[int, set[int | None]] = defaultdict(set)
    for id, segment in found.items():
        if id not in leaving and id not in segment.started:
            keys[segment.log].add(segment.key_of(id))
    wanted = dict(found)
    for log, order_hashes in keys.items():
        wanted |= _entries_of_keys(transaction, log, order_hashes, max(found))
    # A segment may have been read twice, and only one copy of it can be changed and saved.
    _take_out(transaction, _entries_among(_distinct(wanted), wanted), leaving)
    return list(found)


def make_way(transaction: Transaction, logs: Sequence[Log], order_hashes: Iterable[int | None]) -> None:
    """Spills these keys' entries, so that jobs which are added to the keys elsewhere go behind them."""
    keys = set(order_hashes) if logs else set()
    for log in logs:
        _take_out(transaction, _entries_of_keys(transaction, log.id, keys), ())


def erase_unstarted(transaction: Transaction, app: str, ids: Collection[int]) -> int:
    """Deletes those of the jobs that are entries and have not started, and says how many."""
    of_app = [
        each for each in segments_of_jobs(transaction, ids) if log_with_id(transaction, each.log).app == app
    ]
    doomed = {id: each for id, each in _entries_among(of_app, ids).items() if id not in each.started}
    unleased = _unleased(transaction, doomed)
    for id, segment in unleased.items():
        segment.remove(id)
    save_segments(transaction, _distinct(unleased))
    transaction.change("delete_inputs", ids=list(unleased))
    return len(unleased)


def _take_out(transaction: Transaction, entries: Entries, leaving: Collection[int]) -> None:
    """As `spill`, for a caller that has no lease."""
    if entries:
        unleased = _unleased(transaction, entries)
        spill(transaction, unleased, leaving)
        save_segments(transaction, _distinct(unleased))


def _unleased(transaction: Transaction, entries: Entries) -> Entries:
    """Revokes their leases. Returns those that are still entries, with their segments as they now are."""
    leased = defaultdict(set)
    for segment in entries.values():
        if segment.worker is not None:
            leased[segment.log].add(segment.shard)
    if not leased:
        return entries
    for log, shards in leased.items():
        revoke(transaction, log, shards)
    first_ids = [segment.first_id for segment in _distinct(entries)]
    return _entries_among(segments(transaction, "segments", first_ids=first_ids), entries)


def _entries_of_keys(
    transaction: Transaction, log: int, keys: set[int | None], last: int = LARGEST_ID
) -> Entries:
    most = AT_ONCE + 1 if transaction.may_start_again else None
    if len(found := dict(islice(_scan(transaction, log, keys, last), most))) == most:
        raise LongBacklog(log, keys, min(last, transaction.value("last_id")))
    return found


def _scan(
    transaction: Transaction, log: int, keys: set[int | None], last: int
) -> Iterator[tuple[int, StoredSegment]]:
    """It reads the keys' shards from their beginnings, so it is for what seldom happens."""
    keys = keys - {None}
    shards = {key % SHARDS for key in keys if key is not None}
    for shard in shards if transaction.value("any_segment", log=log, shards=list(shards)) else ():
        for segment in segments_of_shard(transaction, log, shard, last=last):
            if not keys.isdisjoint(segment.order_hashes):
                yield from ((id, segment) for id, key in segment.entries() if key in keys and id <= last)


def _entries_among(among: Iterable[StoredSegment], ids: Collection[int]) -> dict[int, StoredSegment]:
    wanted = set(ids)
    return {id: segment for segment in among for id, _ in segment.entries() if id in wanted}


def _distinct(entries: Entries) -> list[StoredSegment]:
    return list({segment.first_id: segment for segment in entries.values()}.values())
