"""Gives a worker the oldest segments of the shards that are free."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import compress, starmap
from typing import NamedTuple

from nexjob_core.store.log_protocol import LAPSE, SEGMENT_SIZE, SHARDS, Leased, Segment
from nexjob_core.store.relational.key_order import with_rows
from nexjob_core.store.relational.log.spilling import revoke
from nexjob_core.store.relational.log.stored import StoredSegment, save_segments, segments, segments_of_shard
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.values import new_version

_BACKLOG = 0.1
"""A shard is taken from a live worker only if its first segment is this many seconds old."""
_AS_DIGITS = bytes.maketrans(b"\0\1", b"01")


class _Front(NamedTuple):
    """A segment, without its entries."""

    first_id: int
    shard: int
    size: int
    claim_token: int | None
    worker: str | None
    touched_at: float
    stored_at: float


def lease(
    transaction: Transaction,
    log: int,
    worker: str,
    shards: Mapping[int, Segment | None],
    most: int,
    take_over: bool,
) -> tuple[Leased, list[StoredSegment]]:
    if take_over:
        _level_up(transaction, log, worker)
    ours, reach = _still_ours(transaction, log, shards), max(most // SEGMENT_SIZE, 8)
    firsts = {shard: ours[shard].first_id + 1 if shard in ours else 0 for shard in shards}
    fronts = _fronts(transaction, log, firsts, reach)
    held = {
        shard: front[0]
        for shard, front in fronts.items()
        if shard not in ours and front[0].worker is not None
    }
    oldest = transaction.now - LAPSE
    others = {shard for shard, first in held.items() if first.worker != worker and first.touched_at >= oldest}
    free = sorted(segment for shard, front in fronts.items() if shard not in others for segment in front)
    chosen = []
    for front in free:
        if most > 0:
            chosen.append(front)
            most -= front.size
    revoke(transaction, log, held.keys() & {front.shard for front in chosen})
    taken = segments(transaction, "segments", first_ids=[front.first_id for front in chosen])
    new_token = new_version()
    for each in taken:
        each.worker, each.touched_at = worker, transaction.now
        each.claim_token = ours[each.shard].claim_token if each.shard in ours else new_token + 2 * each.shard
    save_segments(transaction, taken)
    blocked = with_rows(transaction, {key for each in taken for key in each.order_hashes})
    has_more = len(chosen) < len(free) or any(len(fronts[shard]) == reach for shard in fronts.keys() - others)
    taken.sort(key=lambda each: each.first_id)
    return Leased(list(map(_for_worker, taken)), list(blocked), has_more, bool(others)), taken


def has_other_keys(
    transaction: Transaction, log: int, shards: Collection[int], keys: Collection[int]
) -> bool:
    known = set(keys)
    return any(
        each.worker is None and not known.issuperset(compress(each.order_hashes, each.unstarted))
        for shard in shards
        for each in segments_of_shard(transaction, log, shard)
    )


def _still_ours(
    transaction: Transaction, log: int, shards: Mapping[int, Segment | None]
) -> dict[int, Segment]:
    """It looks at the last segment, whose lease a failover may have undone without the first's."""
    claimed = {shard: last for shard, last in shards.items() if last is not None}
    cases = [{"shard": shard, "last": last.first_id} for shard, last in claimed.items()]
    tokens = dict(transaction.each("lease_up_to", cases, log=log))
    return {shard: last for shard, last in claimed.items() if tokens.get(shard) == last.claim_token}


def _fronts(
    transaction: Transaction, log: int, firsts: Mapping[int, int], limit: int
) -> dict[int, list[_Front]]:
    """Up to `limit` segments of each shard, from that id on."""
    cases = [{"shard": shard, "first": first} for shard, first in firsts.items()]
    fronts = defaultdict(list)
    for front in sorted(starmap(_Front, transaction.each("front_of_shard", cases, log=log, limit=limit))):
        fronts[front.shard].append(front)
    return fronts


def _level_up(transaction: Transaction, log: int, worker: str) -> None:
    """Revokes enough leases to make `worker` level with the one that has the most shards."""
    of_worker = defaultdict(list)
    for (first,) in _fronts(transaction, log, dict.fromkeys(range(SHARDS), 0), 1).values():
        if first.worker is not None:
            of_worker[first.worker].append(first)
    busiest = max(of_worker.values(), key=len, default=[])
    backlogged = sorted(first.shard for first in busiest if first.stored_at < transaction.now - _BACKLOG)
    revoke(transaction, log, backlogged[: (len(busiest) - len(of_worker[worker])) // 2])


def _for_worker(each: StoredSegment) -> Segment:
    assert each.claim_token is not None
    unstarted = each.unstarted.translate(_AS_DIGITS).decode()
    return Segment(
        each.first_id,
        each.shard,
        each.claim_token,
        each.stored_at,
        each.largest_input,
        each.order_hashes,
        unstarted,
    )
