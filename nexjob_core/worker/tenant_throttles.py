"""A throttle that applies to each tenant apart."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import filterfalse
from typing import NamedTuple, cast

from msgspec.structs import replace

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.shared import PROCESSES, TENANT_THROTTLES, Entry
from nexjob_core.policies.throttle import TenantUsages, Throttle, Usage
from nexjob_core.store import Store
from nexjob_core.worker.limiters import SHORT_REST
from nexjob_core.worker.run import Run
from nexjob_core.worker.tenant_limiters import TenantLimiter

TRUSTED = 0.25
"""For so many seconds after a throttle has read the store's clock, it may count on from that reading."""
_UNUSED = Usage()


class _Outcome(NamedTuple):
    """What each of these tenants got, its usage afterwards, and how long it must wait for more."""

    tenants: list[str]
    granted: int
    usage: Usage
    rest: float


class TenantThrottles(TenantLimiter):
    """All tenants share one value, so that a claim costs one write however many it serves."""

    def __init__(
        self, store: Store, app: str, heartbeat: Membership, throttle: Throttle, horizon: float
    ) -> None:
        super().__init__(store, app, heartbeat)
        self._throttle = throttle
        self._horizon = horizon
        self.allows_ahead = throttle.concurrency is None and horizon <= throttle.longest_delay
        self.most_at_once = throttle.most_at_once
        self._rest_until: dict[str, float] = {}
        self._in_use: Counter[str] = Counter()
        self._recorded: Counter[str] | None = Counter()
        """The permits that the shared value gives us, or None after a write whose fate is unknown."""
        self._paid: list[_Outcome] = []
        """What the tenants got at the last write."""
        self._unused: dict[str, int] = {}
        """The starts that were paid for then, and have not been made."""
        self._lapses_at = 0.0
        """When nothing will be left in the shared value, if nobody writes it again."""
        self._swept_at = self._booked_at = self._clock_read_at = -math.inf
        self._clock_offset = 0.0
        self._written: Entry[TenantUsages] | None = None
        self._is_alone = True
        """Whether nobody else had written the shared value between our last two writes."""

    @property
    def waits_for_writes(self) -> bool:  # type: ignore[override]
        return bool(self._in_use)

    def allowances(self, tenants: Iterable[str], now: float) -> dict[str, int]:
        rest_until, in_use = self._rest_until, self._in_use if self._throttle.rate is None else {}
        resting = {tenant: until for tenant in tenants if (until := rest_until.get(tenant, 0)) > now}
        self._refuse_until(min(resting.values(), default=math.inf))
        return {each: self.most_at_once - count for each, count in in_use.items()} | dict.fromkeys(resting, 0)

    def acquire(self, wanted: Mapping[str, int], *, is_ahead: bool) -> dict[str, int]:
        throttle, within, outcomes = self._throttle, self._horizon if is_ahead else 0, list[_Outcome]()
        unused = {
            tenant: (self._unused[tenant], each.usage)
            for each in (self._paid if self._unused else ())
            for tenant in self._unused.keys() & each.tenants
        }
        # While it books for a log, it does without reading the value and the clock each time.
        may_guess = self._is_alone and min(self._booked_at, self._clock_read_at) > time.monotonic() - TRUSTED

        def take(stored: TenantUsages) -> TenantUsages:
            now = self._store_time(may_guess)
            self._is_alone = self._written is None or stored == self._written.value
            live = [group for group in stored if group[0].matters(now)]
            # Without a concurrency, nothing changes for the tenants that are not named, which are most.
            named, others = (live, []) if throttle.concurrency else _split(live, {*wanted, *unused})
            usages = self._current(named, unused, now)
            outcomes[:] = self._take(usages, wanted, now, within)
            others += _grouped({tenant: usage for tenant, usage in usages.items() if tenant not in wanted})
            changed = others + [(each.usage, each.tenants) for each in outcomes]
            latest = max((usage.paid_until for usage, _ in changed), default=math.inf)
            self._lapses_at = time.monotonic() + latest - now
            return changed

        self._recorded, self._unused = None, {}
        for tenant in unused:
            self._rest_until.pop(tenant, None)
        self._written = TENANT_THROTTLES.update(
            self._store,
            self._app,
            throttle.name,
            [],
            take,
            delete_default=True,
            guess=self._written if may_guess else None,
        )
        granted, now = dict[str, int](), time.monotonic()
        for tenants, got, _, rest in outcomes:
            granted.update(dict.fromkeys(tenants if got else (), got))
            self._rest_until.update(dict.fromkeys(tenants if rest else (), now + rest))
        if throttle.rate is not None:
            self._paid, self._unused = outcomes, granted.copy()
        self._recorded = self._in_use + Counter(granted) if throttle.concurrency else Counter()
        return granted

    def book(self, wanted: Mapping[str, int]) -> dict[str, int]:
        # Earlier permits are about to be used, so they must not be given back.
        self._unused, self._booked_at = {}, time.monotonic()
        return self.acquire(wanted, is_ahead=True)

    def admit(self, runs: list[Run]) -> None:
        tenants, unused = _tenants_of(runs), self._unused
        if self._throttle.concurrency:
            self._in_use.update(tenants)
        for tenant in tenants:
            if (count := unused.pop(tenant, 0)) > 1:
                unused[tenant] = count - 1

    def leave(self, runs: list[Run]) -> None:
        for tenant in _tenants_of(runs) if self._throttle.concurrency else ():
            self._in_use[tenant] -= 1
            if self._in_use[tenant] <= 0:
                del self._in_use[tenant]
            self._rest_until.pop(tenant, None)

    def settle(self) -> None:
        if self._unused or (self._throttle.concurrency and self._in_use != self._recorded):
            self.acquire({}, is_ahead=False)

    def _review(self) -> None:
        now = time.monotonic()
        self._rest_until = {tenant: until for tenant, until in self._rest_until.items() if until > now}
        if now >= self._lapses_at:
            self.acquire({}, is_ahead=False)

    def _store_time(self, may_guess: bool) -> float:
        if not may_guess:
            now, self._clock_read_at = self._store.info().now, time.monotonic()
            self._clock_offset = now - self._clock_read_at
        return time.monotonic() + self._clock_offset

    def _take(
        self, usages: Mapping[str, Usage], wanted: Mapping[str, int], now: float, within: float
    ) -> Iterator[_Outcome]:
        """Tenants that share a usage mostly ask alike, and so get one answer and go on sharing."""
        throttle, in_use, alike = self._throttle, self._in_use, defaultdict[object, list[str]](list)
        known = {tenant: (id(usages.get(tenant)), in_use[tenant]) for tenant in {*usages, *in_use}}
        for tenant, count in wanted.items():
            alike[(known[tenant], count) if tenant in known else count].append(tenant)
        for tenants in alike.values():
            usage, count = usages.get(first := tenants[0], _UNUSED), wanted[first]
            usage, got = throttle.take(usage, self._heartbeat.id, in_use[first], count, now, within)
            yield _Outcome(
                tenants, got, usage, throttle.rest(usage, now, within) or SHORT_REST * (got < count)
            )

    def _current(
        self, stored: TenantUsages, unused: Mapping[str, tuple[int, Usage]], now: float
    ) -> dict[str, Usage]:
        """With our permits as they are now, and without the dead's, or the tenants that are at rest."""
        throttle, process, usages = self._throttle, self._heartbeat.id, dict[str, Usage]()
        for usage, tenants in stored:
            usages.update(dict.fromkeys(tenants, usage))
        changed = {
            tenant: throttle.give_back(usages[tenant], process, self._in_use[tenant], *unused[tenant])
            for tenant in unused.keys() & usages
        }
        if throttle.concurrency:
            has_others, living = any(usage.permits.in_use.keys() - {process} for usage, _ in stored), None
            if has_others and time.monotonic() - self._swept_at >= 1:
                self._swept_at, living = time.monotonic(), PROCESSES.read(self._store, self._app)
            for tenant, usage in (dict.fromkeys(self._in_use, _UNUSED) | usages | changed).items():
                permits = usage.permits if living is None else usage.permits.among(living)
                changed[tenant] = replace(usage, permits=permits.with_count(process, self._in_use[tenant]))
        usages |= changed
        for tenant in [tenant for tenant, usage in changed.items() if not usage.matters(now)]:
            del usages[tenant]
        return usages


def _tenants_of(runs: list[Run]) -> list[str]:
    return cast(list[str], [run.claim.tenant for run in runs])


def _split(usages: TenantUsages, wanted: set[str]) -> tuple[TenantUsages, TenantUsages]:
    """The usages of these tenants, and those of the rest."""
    theirs, others = [], []
    for usage, tenants in usages:
        if found := wanted.intersection(tenants):
            theirs.append((usage, list(found)))
            tenants = list(filterfalse(found.__contains__, tenants))
        if tenants:
            others.append((usage, tenants))
    return theirs, others


def _grouped(usages: Mapping[str, Usage]) -> TenantUsages:
    groups: dict[int, tuple[Usage, list[str]]] = {}
    for tenant, usage in usages.items():
        if (group := groups.get(id(usage))) is None:
            group = groups[id(usage)] = usage, []
        group[1].append(tenant)
    return list(groups.values())
