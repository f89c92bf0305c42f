"""Reads a log of jobs that have tenants.

A log runs in the order of arrival, which is fair enough only while it runs quickly and no tenant has much in
it. Otherwise its entries are spilled, since rows can take turns.
"""

import math
from collections import Counter, defaultdict

from nexjob_core.store import Grant
from nexjob_core.store.log_protocol import Entry, Leased, LogStore, Supply
from nexjob_core.worker.feed import Demand
from nexjob_core.worker.gate import Gate
from nexjob_core.worker.log_reader import LARGEST_WINDOW, PATIENCE, LogReader
from nexjob_core.worker.pace import MOST_BYTES, Pace

SPILL_AT_ONCE = 1000
"""Nothing is claimed while entries are spilled, so it is done a little at a time."""
SHARE = 100
"""A tenant is noisy if it has more entries than this in one backlog, or more that are deferred."""
NEXT_TRY = 0.01
"""How often the tenant of a deferred entry is asked about again."""


class TenantLogReader(LogReader):
    """An entry that gets no permit is deferred: the window takes it for started, but no write starts it."""

    def __init__(self, store: LogStore, supply: Supply, pace: Pace, now: float) -> None:
        super().__init__(store, supply, pace, now)
        self._now = now
        self.forget()

    def forget(self) -> None:
        super().forget()
        self._has_claimed = False
        self._gate: Gate | None = None
        """That of the last claim."""
        self._deferred: defaultdict[str, list[Entry]] = defaultdict(list)
        self._deferred_since: dict[str, float] = {}
        """Since when each tenant has always had a deferred entry."""
        self._in_backlog: Counter[str] = Counter()
        """How many entries of each tenant it has leased since it last reached the end of the log."""
        self._noisy: set[str] = set()

    @property
    def must_spill(self) -> bool:
        return self._has_claimed and (self._gate is None or self.pace.is_slow)

    def work_in(self, now: float) -> float:
        if self._gate is None or not self._gate.grant.limit:
            return math.inf
        return min(super().work_in(now), NEXT_TRY if self._deferred else math.inf)

    def spill_in(self, now: float) -> float:
        """It spills even while no slot is free, so that every tenant is in line when one is."""
        if not self.must_spill:
            return math.inf
        return 0 if self._unread or self.window.runnable else self._next_try - now

    def read(self, demand: Demand, now: float) -> Grant | None:
        """Leases what it needs, and says how many entries may start."""
        self._now = now
        if demand.gate_for is not None:
            self._has_claimed, self._gate = True, demand.gate_for(self.job_type)
        if self.must_spill:
            self._try_again(now)
            if self._unread and not self.window.runnable:
                self._lease(demand.worker, self._unread, SPILL_AT_ONCE, now)
        elif demand.gate_for is not None and (gate := self._gate) is not None:
            allowed = gate.allowances(self._deferred, now).items()
            self.window.put_back(
                [each for tenant, most in allowed if most for each in self._release(tenant, most)]
            )
            # Even with no room, so that entries which are stuck behind hanging jobs are noticed.
            self.fill(demand.worker, max(min(gate.grant.limit, demand.limit), 1), demand.idle_slots, now)
            return gate.grant
        return None

    def take(self, most: int, grant: Grant) -> list[Entry]:
        assert self._gate is not None
        taken, wanted, size = list[Entry](), dict[str, int](), 0
        while len(taken) < most and size < MOST_BYTES and (heads := super().take(most - len(taken), grant)):
            tenants = list(map(_tenant, heads))
            allowed = self._gate.allowances(tenants, self._now)
            for tenant, entry in zip(tenants, heads, strict=True):
                if (count := wanted.get(tenant, 0)) < allowed[tenant]:
                    taken.append(entry)
                    wanted[tenant], size = count + 1, size + entry[2].largest_input
                else:
                    self._defer(tenant, entry)
        if (granted := self._gate.book(wanted)) == wanted:
            return taken
        left, booked = Counter(granted), list[Entry]()
        for entry in taken:
            left[tenant := _tenant(entry)] -= 1
            booked.append(entry) if left[tenant] >= 0 else self._defer(tenant, entry)
        return booked

    def spills(self, now: float) -> list[Entry]:
        window, spilled = self.window, []
        overdue = math.inf if self.must_spill else now - PATIENCE
        for tenant, deferred in list(self._deferred.items()):
            if len(deferred) > SHARE or self._deferred_since[tenant] <= overdue:
                spilled += window.spill_started(
                    [entry[0] for entry in self._release(tenant, len(deferred))], now
                )
        if noisy := self._noisy:
            self._noisy = set()
            spilled += window.spill_keys_of(lambda entry: _tenant(entry) in noisy)
        return spilled + super().spills(now)

    def settle(self, now: float) -> None:
        super().settle(now)
        self._deferred_since = {tenant: self._deferred_since[tenant] for tenant in self._deferred}

    def _add(self, leased: Leased, now: float) -> None:
        super()._add(leased, now)
        tenants = [tenant for segment in leased.segments for tenant in segment.tenants or ()]
        if leased.has_more or self._in_backlog:
            counts = self._in_backlog
            counts.update(tenants)
            noise = [tenant for tenant in tenants if counts[tenant] > SHARE]
            self._noisy = set(noise)
            if len(noise) * 2 > len(tenants):
                self.pace.note_noise(now)
        if not leased.has_more or len(self._in_backlog) > LARGEST_WINDOW:
            self._in_backlog.clear()

    def _defer(self, tenant: str, entry: Entry) -> None:
        self._deferred[tenant].append(entry)
        self._deferred_since.setdefault(tenant, self._now)

    def _release(self, tenant: str, most: int) -> list[Entry]:
        """Leaves out the entries that the window has dropped meanwhile, with their lease."""
        if len(deferred := self._deferred.pop(tenant)) > most:
            deferred.sort(key=lambda entry: entry[0])
            deferred, self._deferred[tenant] = deferred[:most], deferred[most:]
        return [entry for entry in deferred if self.window.started.get(entry[0]) is entry]


def _tenant(entry: Entry) -> str:
    id, _, segment = entry
    assert segment.tenants is not None
    return segment.tenants[id - segment.first_id]
