"""Reads a log of jobs that have tenants.

A log runs in the order of arrival, which is fair enough only while it runs quickly. Otherwise its entries are
spilled, since rows can take turns.
"""

import math
from collections import Counter, defaultdict

from nexjob_core.store import Grant
from nexjob_core.store.log_protocol import Entry, Leased, LogStore, Supply
from nexjob_core.worker.feed import Demand
from nexjob_core.worker.gate import Gate
from nexjob_core.worker.log_reader import PATIENCE, LogReader
from nexjob_core.worker.pace import MOST_BYTES, Pace

SPILL_AT_ONCE = 1000
"""Nothing is claimed while entries are spilled, so it is done a little at a time."""
NOISE = 100
"""In a backlog, a tenant is noisy if it has more entries than this in one lease, and over a tenth of it."""
NEXT_TRY = 0.01
"""How often a held entry's tenant is asked about again."""


class TenantLogReader(LogReader):
    """An entry that gets no permit is held: the window takes it for started, but no write starts it."""

    def __init__(self, store: LogStore, supply: Supply, pace: Pace, now: float) -> None:
        super().__init__(store, supply, pace, now)
        self._gate: Gate | None = None
        self._was_refused = False
        """Whether the last claim had no gate for it."""
        self._held: defaultdict[str, list[Entry]] = defaultdict(list)
        self._held_since: dict[str, float] = {}
        """Since when each tenant has always had a held entry."""
        self._noisy: set[str] = set()
        self._now = now

    @property
    def is_slow(self) -> bool:
        return self._was_refused or (self._gate is not None and self.pace.is_slow)

    def work_in(self, now: float) -> float:
        if self._gate is None or not self._gate.grant.limit:
            return math.inf
        return min(super().work_in(now), NEXT_TRY if self._held else math.inf)

    def spill_in(self, now: float) -> float:
        """It goes on with no free slot too, so that the next one is given out among all the tenants."""
        if not self.is_slow:
            return math.inf
        return 0 if self._unread or self.window.runnable else self._next_try - now

    def read(self, demand: Demand, now: float) -> Grant | None:
        """Leases what it needs, and says how many entries may start."""
        if demand.gate is not None:
            self._gate = demand.gate(self.job_type)
            self._was_refused = self._gate is None
        self._now = now
        if self.is_slow:
            self._try_again(now)
            if self._unread and not self.window.runnable:
                self._lease(demand.worker, self._unread, SPILL_AT_ONCE, now)
        elif demand.gate is not None and (gate := self._gate) is not None:
            for tenant in [each for each in self._held if gate.allowance(each, now)]:
                self.window.put_back(self._release(tenant))
            # Even with no room, so that entries which are stuck behind hanging jobs are noticed.
            self.fill(demand.worker, max(min(gate.grant.limit, demand.limit), 1), demand.idle_slots, now)
            return gate.grant
        return None

    def take(self, most: int, grant: Grant) -> list[Entry]:
        assert self._gate is not None
        allowance, now = self._gate.allowance, self._now
        chosen: dict[str, list[Entry]] = {}
        size = 0
        while most and size < MOST_BYTES and (heads := super().take(most, grant)):
            for entry in heads:
                entries = chosen.setdefault(tenant := _tenant(entry), [])
                if len(entries) < allowance(tenant, now):
                    entries.append(entry)
                    most, size = most - 1, size + entry[2].largest_input
                else:
                    self._hold(tenant, entry)
        granted = self._gate.book({tenant: len(entries) for tenant, entries in chosen.items() if entries})
        taken: list[Entry] = []
        for tenant, entries in chosen.items():
            for _ in range(len(entries) - granted.get(tenant, 0)):
                self._hold(tenant, entries.pop())
            taken += entries
        taken.sort()
        return taken

    def spills(self, now: float) -> list[Entry]:
        window, overdue = self.window, math.inf if self.is_slow else now - PATIENCE
        stuck = [tenant for tenant in self._held if self._held_since[tenant] <= overdue]
        spilled = window.spill_started([entry[0] for each in stuck for entry in self._release(each)], now)
        if noisy := self._noisy:
            self._noisy = set()
            spilled += window.spill_keys_of(lambda entry: _tenant(entry) in noisy)
        return spilled + super().spills(now)

    def settle(self, now: float) -> None:
        super().settle(now)
        self._held_since = {tenant: self._held_since[tenant] for tenant in self._held}

    def forget(self) -> None:
        super().forget()
        self._gate, self._was_refused = None, False

    def _add(self, leased: Leased, now: float) -> None:
        super()._add(leased, now)
        if leased.has_more:
            counts = Counter([tenant for segment in leased.segments for tenant in segment.tenants or ()])
            most = max(NOISE, counts.total() // 10)
            self._noisy = {tenant for tenant, count in counts.items() if count > most}

    def _hold(self, tenant: str, entry: Entry) -> None:
        self._held[tenant].append(entry)
        self._held_since.setdefault(tenant, self._now)

    def _release(self, tenant: str) -> list[Entry]:
        """Leaves out the entries that the window has dropped since, with their lease."""
        return [entry for entry in self._held.pop(tenant) if self.window.started.get(entry[0]) is entry]


def _tenant(entry: Entry) -> str:
    id, _, segment = entry
    assert segment.tenants is not None
    return segment.tenants[id - segment.first_id]
