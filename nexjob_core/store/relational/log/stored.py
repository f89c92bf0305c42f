"""The rows of the log's tables."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress, count, repeat

import msgspec
from msgspec import Struct

from nexjob_core.store.relational.transaction import Row, Transaction
from nexjob_core.store.values import LARGEST_ID

_PLACE = "first_id, log, shard, stored_at, largest_input"
_LEASE = "worker, claim_token, touched_at"
_CHANGING = f"{_LEASE}, entries, size, running"
_SUCCESS = "log, segment, stored_at, started_at, finished_at, worker, claim_token, entries"
COLUMNS = (("segment", f"{_PLACE}, {_LEASE}, entries, order_hashes"), ("success", f"id, {_SUCCESS}"))

_encode = msgspec.msgpack.encode
_decode_entries = msgspec.msgpack.Decoder(tuple[bytearray, dict[int, float]]).decode
_decode_keys = msgspec.msgpack.Decoder(list[int | None]).decode
_decode_members = msgspec.msgpack.Decoder(dict[int, int | None]).decode


class Log(Struct, frozen=True):
    """`id` is a hash of all the rest but `streams`, which are those that have been appended to it."""

    id: int
    app: str
    queue: str
    name: str
    binding: str | None
    priority: int
    streams: frozenset[int]


class StoredSegment(Struct, gc=False):
    """Entries with consecutive ids. It is leased while it has a `worker`."""

    first_id: int
    log: int
    shard: int
    stored_at: float
    largest_input: int
    worker: str | None
    claim_token: int | None
    touched_at: float | None
    order_hashes: list[int | None]
    unstarted: bytearray
    """A 1 for each entry that has yet to start, and a 0 for any other."""
    started: dict[int, float]
    """When each entry that is running started, by id."""

    @property
    def size(self) -> int:
        return self.unstarted.count(1) + len(self.started)

    def entries(self) -> list[tuple[int, int | None]]:
        """The id and order hash of each, in order."""
        waiting = list(compress(zip(count(self.first_id), self.order_hashes), self.unstarted))
        return sorted(waiting + [(id, self.key_of(id)) for id in self.started]) if self.started else waiting

    def changing(self) -> Row:
        """The values of `_CHANGING`."""
        entries = _encode((self.unstarted, self.started))
        return self.worker, self.claim_token, self.touched_at, entries, self.size, len(self.started)

    def key_of(self, id: int) -> int | None:
        return self.order_hashes[id - self.first_id]

    def is_unstarted(self, id: int) -> bool:
        return 0 <= id - self.first_id < len(self.unstarted) and self.unstarted[id - self.first_id] == 1

    def remove(self, id: int) -> None:
        self.unstarted[id - self.first_id] = 0
        self.started.pop(id, None)


class Success(Struct, gc=False):
    """Jobs of one segment that started and succeeded together. `id` is that of one of them."""

    id: int
    log: int
    segment: int
    stored_at: float
    started_at: float
    finished_at: float
    worker: str | None
    claim_token: int
    order_hashes: dict[int, int | None]
    """By id."""

    def row(self, reports: bytes | None) -> Row:
        *fields, order_hashes = msgspec.structs.astuple(self)
        return (*fields, _encode(order_hashes), len(order_hashes), reports)


# Logs

_seen_logs: dict[int, Log] = {}


def logs_of(transaction: Transaction, apps: Collection[str]) -> list[Log]:
    return list(map(_log, transaction.rows("logs_of_apps", apps=list(apps))))


def log_with_id(transaction: Transaction, id: int) -> Log:
    """It is read only once, so its `streams` may be out of date."""
    if id not in _seen_logs:
        (_seen_logs[id],) = map(_log, transaction.rows("logs", logs=[id]))
    return _seen_logs[id]


def save_logs(transaction: Transaction, logs: Iterable[Log]) -> None:
    rows = [(*msgspec.structs.astuple(log)[:-1], " ".join(map(str, log.streams))) for log in logs]
    transaction.upsert("nexjob_logs", "log", "app, queue, name, binding, priority, streams", rows)


def _log(row: Row) -> Log:
    id, app, queue, name, binding, priority, streams = row
    return Log(id, app, queue, name, binding, priority, frozenset(map(int, streams.split())))


# Segments


def segments(transaction: Transaction, query: str, /, **values: object) -> list[StoredSegment]:
    return as_segments(transaction.rows(query, COLUMNS, **values))


def as_segments(rows: Iterable[Row]) -> list[StoredSegment]:
    return [StoredSegment(*_fields(row)) for row in rows]


def _fields(row: Row) -> Row:
    return *row[:-2], _decode_keys(row[-1]), *_decode_entries(row[-2])


def segments_of_jobs(transaction: Transaction, ids: Collection[int]) -> list[StoredSegment]:
    return segments(transaction, "segments", first_ids=transaction.column("segments_of_jobs", ids=list(ids)))


def segments_of_log(transaction: Transaction, log: int) -> Iterator[StoredSegment]:
    return _paged(transaction, "segments_after", 0, log=log)


def segments_of_shard(
    transaction: Transaction, log: int, shard: int, after: int = 0, last: int = LARGEST_ID
) -> Iterator[StoredSegment]:
    return _paged(transaction, "segments_of_shard", after, log=log, shard=shard, last=last)


def page_sizes() -> Iterator[int]:
    """Small at first, since most readers stop early."""
    return chain([8, 32, 128, 512], repeat(1024))


def _paged(transaction: Transaction, query: str, after: int, **values: object) -> Iterator[StoredSegment]:
    for limit in page_sizes():
        page = segments(transaction, query, after=after, limit=limit, **values)
        yield from page
        if len(page) < limit:
            return
        after = page[-1].first_id


def insert_segments(transaction: Transaction, new: Iterable[StoredSegment]) -> None:
    rows = [
        (*msgspec.structs.astuple(each)[:5], _encode(each.order_hashes), *each.changing())
        for each in new
        if each.size
    ]
    transaction.insert("nexjob_segments", f"{_PLACE}, order_hashes, {_CHANGING}", rows)


def save_segments(transaction: Transaction, changed: Iterable[StoredSegment]) -> None:
    """Those that have no entry left are deleted.

    They all exist, but an upsert is MySQL's quickest update. So the columns left out allow null.
    """
    rows = [(each.first_id, *each.changing()) for each in changed]
    transaction.upsert("nexjob_segments", "first_id", _CHANGING, [row for row in rows if row[-2]])
    transaction.change("delete_segments", first_ids=[row[0] for row in rows if not row[-2]])


# Successes


def successes(transaction: Transaction, query: str, /, **values: object) -> list[Success]:
    rows = transaction.rows(query, COLUMNS, **values)
    return [Success(*row[:-1], *[_decode_members(row[-1])]) for row in rows]


def insert_successes(transaction: Transaction, rows: list[Row]) -> None:
    transaction.insert("nexjob_successes", f"id, {_SUCCESS}, size, reports", rows)
