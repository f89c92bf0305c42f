"""Finds the jobs of a log, and shows each as a row would be shown."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import attrgetter

import msgspec
from msgspec import Struct

from nexjob_core.store.log_protocol import SEGMENT_SIZE, SHARDS
from nexjob_core.store.relational import conditions
from nexjob_core.store.relational.log import stored
from nexjob_core.store.relational.log.stored import COLUMNS, Log, StoredSegment, Success
from nexjob_core.store.relational.transaction import Row, Transaction
from nexjob_core.store.sql import begins_at_inputs
from nexjob_core.store.values import LARGEST_ID, JobRow, State, Where

UNFINISHED = frozenset({State.WAITING, State.ENQUEUED, State.PROCESSING})
_UNSTARTED = frozenset({State.WAITING, State.ENQUEUED})
_END_OF_TIME = 1e18


class Found(Struct, gc=False):
    """An entry, or a job that has succeeded as one."""

    id: int
    log: int
    state: State
    order_hash: int | None
    stored_at: float
    claim_token: int = 0
    worker: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    head: int | None = None
    """The job that it is waiting behind."""
    success: int | None = None


class Search:
    """Reads only as much of the logs as its caller takes."""

    def __init__(self, transaction: Transaction, where: Where) -> None:
        self._transaction = transaction
        self._where = where
        self.states = _possible_states(where)
        logs = stored.logs_of(transaction, [where.app] if self.states else [])
        self.logs = {log.id: log for log in logs if _is_of(log, where)}
        ends = [each for each in (where.until, where.due_before) if each is not None]
        self.times = {
            "since": max(where.since or 0.0, 0.0),
            "until": min([*ends, _END_OF_TIME]),
            "finished_since": max(where.finished_since or 0.0, 0.0),
        }

    def between(self, above: int = 0, below: int = LARGEST_ID, newest_first: bool = False) -> Iterator[Found]:
        """In order of id."""
        if begins_at_inputs(self._where):
            pages = [self._by_inputs(above, below, newest_first)] if self.logs else []
        else:
            readers = [(self._entries, UNFINISHED), (self._successes, {State.SUCCEEDED})]
            pages = [
                read(log, above, below, newest_first)
                for read, states in readers
                if self.states & states
                for log in self.logs
            ]
        merged = heapq.merge(*pages, key=attrgetter("id"), reverse=newest_first)
        return (each for each in merged if above < each.id < below and self._matches(each))

    def running(self) -> list[Found]:
        busy = stored.segments(self._transaction, "busy_segments", logs=list(self.logs))
        return [_entry(segment, id) for segment in busy for id in segment.started]

    def as_rows(self, found: Collection[Found]) -> list[JobRow]:
        facts = {
            id: rest for id, *rest in self._transaction.rows("entry_facts", ids=[each.id for each in found])
        }
        return [_row(each, self.logs[each.log], *facts[each.id]) for each in found]

    def _matches(self, job: Found) -> bool:
        is_in_time = self.times["since"] <= job.stored_at < self.times["until"]
        has_finished_in_time = (job.finished_at or 0.0) >= self.times["finished_since"]
        return job.state in self.states and job.log in self.logs and is_in_time and has_finished_in_time

    def _by_inputs(self, above: int, below: int, newest_first: bool) -> Iterator[Found]:
        for limit in stored.page_sizes():
            parts, values = conditions.on_inputs(self._transaction, self._where, above, below, newest_first)
            segment_of = dict(self._transaction.rows("find_entries", parts, limit=limit * 8, **values))
            first_ids, found = list(set(segment_of.values())), []
            if self.states & UNFINISHED:
                segments = stored.segments(self._transaction, "segments", first_ids=first_ids)
                found += self._with_states(segments, segment_of)
            if State.SUCCEEDED in self.states:
                successes = stored.successes(self._transaction, "successes", first_ids=first_ids)
                found += _members(successes, segment_of)
            yield from sorted(found, key=attrgetter("id"), reverse=newest_first)
            if len(segment_of) < limit * 8:
                return
            above, below = (above, min(segment_of)) if newest_first else (max(segment_of), below)

    def _entries(self, log: int, above: int, below: int, newest_first: bool) -> Iterator[Found]:
        for rows in self._pages("segments_between", log, above, below, newest_first):
            found = self._with_states(stored.as_segments(rows), None)
            yield from sorted(found, key=attrgetter("id"), reverse=newest_first)

    def _successes(self, log: int, above: int, below: int, newest_first: bool) -> Iterator[Found]:
        for rows in self._pages("segments_with_successes", log, above, below, newest_first):
            successes = stored.successes(self._transaction, "successes", first_ids=[row[0] for row in rows])
            yield from sorted(_members(successes, None), key=attrgetter("id"), reverse=newest_first)

    def _pages(self, query: str, log: int, above: int, below: int, newest_first: bool) -> Iterator[list[Row]]:
        """Of rows that begin with a segment's first id. No two segments' ids overlap."""
        parts, above = (*COLUMNS, ("direction", "desc" if newest_first else "asc")), above - SEGMENT_SIZE
        for limit in stored.page_sizes():
            rows = self._transaction.rows(
                query, parts, log=log, above=above, below=below, limit=limit, **self.times
            )
            yield rows
            if len(rows) < limit:
                return
            above, below = (above, rows[-1][0]) if newest_first else (rows[-1][0], below)

    def _with_states(self, segments: list[StoredSegment], ids: Collection[int] | None) -> list[Found]:
        """The entries of these segments, or those with these ids."""
        found = [
            _entry(segment, id)
            for segment in segments
            for id, _ in segment.entries()
            if ids is None or id in ids
        ]
        keyed = [each for each in found if each.state is State.ENQUEUED and each.order_hash is not None]
        if keyed and self.states & _UNSTARTED:
            keys = list({each.order_hash for each in keyed})
            heads = dict(self._transaction.rows("heads_of_keys", order_hashes=keys))
            heads |= self._first_entries([each for each in keyed if each.order_hash not in heads])
            for each in keyed:
                if (head := heads[each.order_hash]) != each.id:
                    each.state, each.head = State.WAITING, head
        return found

    def _first_entries(self, entries: list[Found]) -> dict[int | None, int]:
        """Of their keys. It reads each shard from its beginning, until it has met them all."""
        of_shard: defaultdict[tuple[int, int], set[int | None]] = defaultdict(set)
        for each in entries:
            of_shard[each.log, (each.order_hash or 0) % SHARDS].add(each.order_hash)
        firsts = {}
        for shard, keys in of_shard.items():
            for segment in stored.segments_of_shard(self._transaction, *shard):
                for id, key in () if keys.isdisjoint(segment.order_hashes) else segment.entries():
                    if key in keys:
                        firsts[key] = id
                        keys.remove(key)
                if not keys:
                    break
        return firsts


def _possible_states(where: Where) -> set[State]:
    if where.holds_key or where.cause is not None or where.tenant is not None:
        return set()
    states = {*UNFINISHED, State.SUCCEEDED}.intersection(State if where.states is None else where.states)
    if where.attempted is not None:
        states = states - _UNSTARTED if where.attempted else states & _UNSTARTED
    return states if where.finished_since is None else states - UNFINISHED


def _is_of(log: Log, where: Where) -> bool:
    return (
        (where.names is None or log.name in where.names)
        and (where.queues is None or log.queue in where.queues)
        and where.binding in (None, log.binding)
    )


def _entry(segment: StoredSegment, id: int) -> Found:
    found = Found(id, segment.log, State.ENQUEUED, segment.key_of(id), segment.stored_at)
    if id in segment.started:
        found.state, found.started_at = State.PROCESSING, segment.started[id]
        found.claim_token, found.worker = segment.claim_token or 0, segment.worker
    return found


def _members(successes: list[Success], ids: Collection[int] | None) -> list[Found]:
    return [
        Found(id, each.log, State.SUCCEEDED, key, each.stored_at, each.claim_token + 1, *ran, None, each.id)
        for each in successes
        for ran in [(each.worker, each.started_at, each.finished_at)]
        for id, key in each.order_hashes.items()
        if ids is None or id in ids
    ]


def _row(job: Found, log: Log, key: bytes | None, tags: str | None, follows: int | None) -> JobRow:
    return JobRow(
        job.id,
        job.claim_token,
        log.queue,
        log.name,
        job.state,
        int(job.started_at is not None),
        log.priority,
        log.binding,
        key,
        tuple(msgspec.json.decode(tags)) if tags else (),
        job.worker,
        job.stored_at,
        job.stored_at,
        job.started_at,
        job.finished_at,
        order_hash=job.order_hash,
        follows=follows,
    )
