"""Remembers the segments that this process has leased, so that `record` need not read them first.

On a server, that leaves one round trip, during which the worker's handlers can run.
"""

import time
from collections.abc import Collection, Iterable, Mapping

from nexjob_core.store.clock import Clock
from nexjob_core.store.relational.log.stored import StoredSegment
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.values import ABSENT

_MOST_SEGMENTS = 20_000
_CLOCK_TRUSTED = 1.0
"""For so many seconds after it has read the database's clock, it tells that time by its own."""


class Memory:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._segments: dict[int, StoredSegment] = {}
        self._read_at = self._database_time = float("-inf")

    def note_time(self, transaction: Transaction) -> None:
        """A reading is late by as long as its transaction then took, so an earlier one may be the better."""
        reading, at = transaction.now - self._clock.offset, time.perf_counter()
        counted_on = self._database_time + 0.999 * (at - self._read_at)  # a little slow, so never ahead
        self._database_time = counted_on if reading < counted_on < reading + _CLOCK_TRUSTED else reading
        self._read_at = at

    def keep(self, segments: Iterable[StoredSegment]) -> None:
        """Once they are committed."""
        if len(self._segments) > _MOST_SEGMENTS:  # most will be of leases that others have since taken
            self._segments.clear()
        self._segments.update((each.first_id, each) for each in segments if each.worker and each.size)

    def take(self, first_ids: Collection[int]) -> dict[int, StoredSegment] | None:
        """It forgets them, since the caller is to change them. None if it lacks any."""
        found = {id: segment for id in first_ids if (segment := self._segments.pop(id, None))}
        is_fresh = time.perf_counter() - self._read_at < _CLOCK_TRUSTED
        return found if is_fresh and 0 < len(found) == len(first_ids) else None

    def rely_on(
        self, transaction: Transaction, segments: Mapping[int, StoredSegment], guards: Mapping[str, int]
    ) -> None:
        """The transaction will raise Conflict, unless the segments and the guards are still as given.

        Whatever another does to a leased segment changes its claim token, or else makes it smaller.
        """
        transaction.assume_now(self._database_time + self._clock.offset + time.perf_counter() - self._read_at)
        versions = [version for version in guards.values() if version != ABSENT]
        transaction.forbid(
            "changed_segments",
            first_ids=list(segments),
            claim_tokens=list({each.claim_token for each in segments.values()}),
            segments=len(segments),
            size=sum(each.size for each in segments.values()),
            running=sum(len(each.started) for each in segments.values()),
        )
        transaction.forbid(
            "changed_guards", names=list(guards), versions=[ABSENT, *versions], present=len(versions)
        )
