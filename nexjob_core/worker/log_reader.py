"""Decides, for one log, when to lease more of it and what to spill."""

import math
import time
from collections import deque

from nexjob_core.store import Claim, Grant, Origin
from nexjob_core.store.log_protocol import SHARDS, Entry, Input, Leased, LogStore, Supply
from nexjob_core.worker.pace import MOST_BYTES, Pace
from nexjob_core.worker.window import Window

PATIENCE = 0.25
"""An entry that runs or waits for longer becomes a row, which any worker can take and nobody need watch."""
AT_ONCE = 4000
"""The most entries that one call leases or spills."""
SHALLOW = 512
"""A shard is read further than this many entries only to fill idle slots."""
LARGEST_WINDOW = 100_000
BRISK = 5000
"""While this many entries start in a second, a full window will soon have room."""
_ALL_SHARDS = frozenset(range(SHARDS))


class LogReader:
    def __init__(self, store: LogStore, supply: Supply, pace: Pace, now: float) -> None:
        assert supply.log is not None
        self._store = store
        self.log = supply.log
        self.supply = supply
        self.job_type = supply.queue, supply.name
        self.pace = pace
        self.window = Window()
        self.seen_at = now
        """When it last had an entry."""
        self.needs_more_rows = False
        """For slow jobs: whether the rows that were spilled from it have all been claimed."""
        self.is_out_of_bytes = False
        """Whether the last `take` may have been cut short by the size of the bodies."""
        self._unread = set(_ALL_SHARDS)
        """The shards that may have segments for us to lease."""
        self._next_try = math.inf
        """When to ask again for the shards that another worker has."""
        self._next_take_over = math.inf
        """When to take some of those shards, if we have been short of work all the while."""
        self._next_search = 0.0
        self._has_more = False
        self._waiting_since = math.inf
        """Since when entries have been runnable, with none started."""
        self._starts: deque[tuple[float, list[int]]] = deque()
        self._is_crowded = False

    @property
    def must_spill(self) -> bool:
        """Whether none of its entries is to start from the log."""
        return self.pace.is_slow

    def expect(self) -> None:
        self._unread = set(_ALL_SHARDS)

    def seen(self, supply: Supply, now: float) -> None:
        self.supply, self.seen_at = supply, now
        self.expect()

    def work_in(self, now: float) -> float:
        if self.pace.is_slow:
            return 0 if self.needs_more_rows and self._unread else self._next_try - now
        return 0 if self.window.runnable or self._has_more else self._next_try - now

    def fill(self, worker: str, wanted: int, idle_slots: int, now: float) -> None:
        """Leases more, if fewer than `wanted` entries are runnable."""
        window, self._has_more = self.window, False
        self._try_again(now)
        if (runnable := len(window.runnable)) >= wanted or not self._unread:
            return
        depth, sizes, is_starved = max(SHALLOW, wanted), window.sizes, runnable < idle_slots
        shallow = {shard for shard in self._unread if sizes.get(shard, 0) < depth}
        # Waiting until a shard is half empty makes for fewer and larger leases.
        if shallow and (is_starved or any(sizes.get(shard, 0) < depth / 2 for shard in shallow)):
            most = 4 * (wanted - runnable) + 20 * self.pace.ahead(now)
            self._lease(worker, shallow, min(most, AT_ONCE), now)
        elif is_starved and sizes.total() < LARGEST_WINDOW:
            self._lease(worker, self._unread, AT_ONCE, now)
        elif is_starved and now >= self._next_search:
            self._search_past_the_window(now)

    def lease_for_rows(self, worker: str, wanted: int, now: float) -> None:
        """For slow jobs: leases a little, all of which `spills` then makes into rows."""
        self._try_again(now)
        if self.needs_more_rows and self._unread and not self.window.runnable:
            self._lease(worker, self._unread, min(wanted, AT_ONCE), now)
            self.needs_more_rows = not self.window.sizes

    def take(self, most: int, grant: Grant) -> list[Entry]:
        if taken := self.window.take(most, grant.per_key, grant.max_bytes or MOST_BYTES):
            self._waiting_since = math.inf
        self.is_out_of_bytes = len(taken) < most and bool(self.window.runnable or grant.per_key > 1)
        return taken

    def spills(self, now: float) -> list[Entry]:
        """The entries that are to become rows."""
        window, spilled = self.window, []
        while self._starts and self._starts[0][0] < now - PATIENCE:
            spilled += window.spill_started(window.started.keys() & self._starts.popleft()[1], now)
        if self._waiting_since < now - PATIENCE and window.runnable:
            self.pace.note_stall()
            self._waiting_since = math.inf
        if self._is_crowded and window.keys:
            self._is_crowded, self._next_search = False, now
            spilled += window.spill_longest(AT_ONCE, now)
        if self.must_spill:
            spilled += window.spill_runnable(AT_ONCE, now)
        if window.blocked:
            spilled += window.spill_blocked(AT_ONCE, now if self.must_spill else now - PATIENCE)
        return spilled

    def claims(
        self, taken: list[Entry], inputs: dict[int, Input], started_at: float, now: float
    ) -> list[Claim]:
        """For the entries that a write has started."""
        self._starts.append((now, [entry[0] for entry in taken]))
        self.seen_at = now
        queue, name, binding = self.supply.queue, self.supply.name, self.supply.binding
        segments = {segment.first_id: segment for _, _, segment in taken}
        origins = {first_id: Origin(self.log, first_id, started_at) for first_id in segments}
        return [
            Claim(
                id,
                segment.claim_token,
                queue,
                name,
                1,
                order_hash,
                binding,
                *inputs[id],
                None,
                False,
                started_at - segment.stored_at,
                origins[segment.first_id],
                None if segment.tenants is None else segment.tenants[id - segment.first_id],
            )
            for id, order_hash, segment in taken
            if id in inputs
        ]

    def settle(self, now: float) -> None:
        """Called once the write has committed."""
        self.window.settle()
        self.is_out_of_bytes = False
        self._waiting_since = min(self._waiting_since, now) if self.window.runnable else math.inf

    def forget(self) -> None:
        """Its leases lapse, or are revoked by the next write that meets them."""
        self.window = Window()
        self.expect()

    def lose(self, claim_tokens: set[int]) -> None:
        self.window.drop(claim_tokens)
        self.expect()

    def _try_again(self, now: float) -> None:
        if now >= self._next_try:
            self._next_try = math.inf
            self.expect()

    def _lease(self, worker: str, shards: set[int], most: int, now: float) -> None:
        take_over = now >= self._next_take_over
        held = {shard: self.window.leases.get(shard) for shard in shards}
        leased = self._store.lease(self.log, worker, held, most, take_over=take_over)
        if leased is None:
            self._unread, self._next_try = set(), now + 0.002
            return
        self._add(leased, now)
        if not leased.has_more:
            self._unread = self._unread - shards
        self._has_more = bool(self._unread)
        if take_over or not leased.is_shared or leased.has_more:
            self._next_take_over = math.inf
        if leased.is_shared and not leased.has_more:
            self._next_try = min(self._next_try, now + PATIENCE / 5)
            self._next_take_over = min(self._next_take_over, now + PATIENCE / 2)

    def _add(self, leased: Leased, now: float) -> None:
        self.window.add(leased, now)

    def _search_past_the_window(self, now: float) -> None:
        """A few keys have filled the window. They give way only if others are waiting behind them."""
        is_brisk = sum(len(taken) for _, taken in self._starts) > BRISK * PATIENCE
        self._is_crowded = not is_brisk and self._store.has_other_keys(
            self.log, self._unread, self.window.keys
        )
        self._next_search = now + max(1, (time.monotonic() - now) * 20)
