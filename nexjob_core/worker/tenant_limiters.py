"""Throttles and breakers that apply to each tenant apart. Nothing is stored for a tenant that is at rest."""

import math
import random
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.shared import PROCESSES, TENANT_THROTTLES, Entry, tenant_circuits
from nexjob_core.policies.breaker import Breaker, Circuit, Stage
from nexjob_core.policies.throttle import TenantUsages, Throttle, Usage
from nexjob_core.store import Put, Store, Transition
from nexjob_core.worker.limiters import SHORT_REST, BreakerLimiter
from nexjob_core.worker.pace import HORIZON
from nexjob_core.worker.run import Run

REVIEW_INTERVAL = 1.0
RECALLS_A_REVIEW = 20
"""Looking for one tenant's canary takes several queries, during which nothing is claimed."""
TRUSTED = 0.25
"""For so many seconds after a throttle has read the store's clock, it may count on from that reading."""
UNLIMITED = 2**31
_UNUSED = Usage()


class _Outcome(NamedTuple):
    """What a tenant got, its usage afterwards, and how long it must wait for more."""

    granted: int
    usage: Usage
    rest: float


class TenantLimiter(ABC):
    """As a `Limiter`, but it grants permits to many tenants in one call."""

    allows_ahead = True
    waits_for_writes = False
    """Whether a permit is in use that only the writing of a result will free."""

    def __init__(self, store: Store, app: str, heartbeat: Membership) -> None:
        self._store = store
        self._app = app
        self._heartbeat = heartbeat
        self._next_review = 0.0
        self.next_try = math.inf
        """The earliest time at which a tenant that `allowance` has refused may be allowed."""

    @abstractmethod
    def allowance(self, tenant: str, now: float) -> int:
        """The most permits that the tenant could get, as far as is known without asking the store."""

    @abstractmethod
    def acquire(self, wanted: Mapping[str, int], *, is_ahead: bool) -> dict[str, int]:
        """The permits of each tenant that gets any."""

    @abstractmethod
    def book(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """As `acquire` ahead of the slots, but it may be called again before the jobs are admitted."""

    @abstractmethod
    def admit(self, run: Run, tenant: str) -> None: ...

    @abstractmethod
    def leave(self, run: Run, tenant: str) -> None: ...

    @abstractmethod
    def settle(self) -> None: ...

    def review_if_due(self) -> None:
        if time.monotonic() >= self._next_review:
            self._review()
            self._next_review = time.monotonic() + REVIEW_INTERVAL

    @abstractmethod
    def _review(self) -> None:
        """Catches up with the other workers, and deletes what has lapsed."""

    def _refuse_until(self, moment: float) -> int:
        self.next_try = min(self.next_try, moment)
        return 0


class TenantThrottles(TenantLimiter):
    """All tenants share one value, so that a claim costs one write however many it serves."""

    def __init__(self, store: Store, app: str, heartbeat: Membership, throttle: Throttle) -> None:
        super().__init__(store, app, heartbeat)
        self._throttle = throttle
        self.allows_ahead = throttle.concurrency is None and throttle.may_start_late(HORIZON)
        self._rest_until: dict[str, float] = {}
        self._in_use: Counter[str] = Counter()
        self._recorded: Counter[str] | None = Counter()
        """The permits that the shared value gives us, or None after a write whose fate is unknown."""
        self._unused: dict[str, tuple[int, Usage]] = {}
        """The starts that were paid for and not yet made, each with its tenant's usage after paying."""
        self._lapses_at = 0.0
        """When nothing will be left in the shared value, if nobody writes it again."""
        self._swept_at = self._booked_at = self._clock_read_at = -math.inf
        self._clock_read = 0.0
        self._written: Entry[TenantUsages] | None = None
        self._is_alone = True
        """Whether nobody else had written the shared value between our last two writes."""

    @property
    def waits_for_writes(self) -> bool:  # type: ignore[override]
        return bool(self._in_use)

    def allowance(self, tenant: str, now: float) -> int:
        if (until := self._rest_until.get(tenant, 0)) > now:
            return self._refuse_until(until)
        return self._throttle.most_at_once - self._in_use.get(tenant, 0) * (self._throttle.rate is None)

    def acquire(self, wanted: Mapping[str, int], *, is_ahead: bool) -> dict[str, int]:
        throttle, process, outcomes = self._throttle, self._heartbeat.id, dict[str, _Outcome]()
        within = HORIZON if is_ahead else 0
        # While it books for a log, it does without reading the value and the clock each time.
        may_guess = self._is_alone and min(self._booked_at, self._clock_read_at) > time.monotonic() - TRUSTED

        def take(stored: TenantUsages) -> TenantUsages:
            if not may_guess:
                self._clock_read, self._clock_read_at = self._store.info().now, time.monotonic()
            now = self._clock_read + time.monotonic() - self._clock_read_at
            self._is_alone = self._written is None or stored == self._written.value

            usages, answers = self._current(stored, unused, now), dict[tuple[int, int, int], _Outcome]()
            asked = [(tenant, usages.get(tenant, _UNUSED), count) for tenant, count in wanted.items()]
            for tenant, usage, count in asked:
                # Tenants that share a usage mostly ask alike, and so go on sharing one.
                in_use = self._in_use.get(tenant, 0)
                question = id(usage), in_use, count
                if (outcome := answers.get(question)) is None:
                    usage, got = throttle.take(usage, process, in_use, count, now, within)
                    rest = throttle.rest(usage, now) or SHORT_REST * (got < count)
                    outcome = answers[question] = _Outcome(got, usage, rest)
                outcomes[tenant], usages[tenant] = outcome, outcome.usage
            changed = _grouped(usages)
            latest = max((usage.paid_until for usage, _ in changed), default=None)
            self._lapses_at = math.inf if latest is None else time.monotonic() + latest - now
            return changed

        self._recorded, unused, self._unused = None, self._unused, {}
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
        granted, now = {tenant: got for tenant, (got, _, _) in outcomes.items() if got}, time.monotonic()
        if throttle.rate is not None:
            self._unused = {tenant: (got, usage) for tenant, (got, usage, _) in outcomes.items() if got}
        self._recorded = self._in_use + Counter(granted) if throttle.concurrency else Counter()
        self._rest_until.update({tenant: now + rest for tenant, (_, _, rest) in outcomes.items() if rest})
        return granted

    def book(self, wanted: Mapping[str, int]) -> dict[str, int]:
        # Earlier permits are about to be used, so they must not be given back.
        self._unused, self._booked_at = {}, time.monotonic()
        return self.acquire(wanted, is_ahead=True)

    def admit(self, run: Run, tenant: str) -> None:
        if self._throttle.concurrency:
            self._in_use[tenant] += 1
        count, usage = self._unused.pop(tenant, (0, _UNUSED))
        if count > 1:
            self._unused[tenant] = count - 1, usage

    def leave(self, run: Run, tenant: str) -> None:
        if self._throttle.concurrency:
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

    def _current(
        self, stored: TenantUsages, unused: Mapping[str, tuple[int, Usage]], now: float
    ) -> dict[str, Usage]:
        """With our permits as they are now, and without the dead's, or the tenants that are at rest."""
        throttle, process, usages = self._throttle, self._heartbeat.id, dict[str, Usage]()
        for usage, tenants in stored:
            usages.update(dict.fromkeys(tenants if usage.matters(now) else (), usage))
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


def _grouped(usages: Mapping[str, Usage]) -> TenantUsages:
    groups: dict[int, tuple[Usage, list[str]]] = {}
    for tenant, usage in usages.items():
        if (group := groups.get(id(usage))) is None:
            group = groups[id(usage)] = usage, []
        group[1].append(tenant)
    return list(groups.values())


class TenantBreakers(TenantLimiter):
    """Only a tenant whose jobs have failed has a breaker.

    Claims do not check their versions, so a worker learns within a second that another has opened one.
    """

    def __init__(self, store: Store, app: str, heartbeat: Membership, queue: str, breaker: Breaker) -> None:
        super().__init__(store, app, heartbeat)
        self._queue = queue
        self._breaker = breaker
        self._circuits = tenant_circuits(queue)
        self._limiters: dict[str, BreakerLimiter] = {}
        self._unsettled: dict[str, BreakerLimiter] = {}
        self._clock_offset = 0.0
        """What to add to a time of the store's to get one of ours."""

    @property
    def waits_for_writes(self) -> bool:  # type: ignore[override]
        return any(limiter.runs for limiter in self._unsettled.copy().values())

    def allowance(self, tenant: str, now: float) -> int:
        if (limiter := self._limiters.get(tenant)) is None or not limiter.limits:
            return UNLIMITED
        circuit = limiter.circuit
        until = circuit.until + self._clock_offset if circuit.stage is Stage.OPEN else limiter.rest_until
        return self._refuse_until(until) if until > now else self._breaker.recovery_concurrency

    def acquire(self, wanted: Mapping[str, int], *, is_ahead: bool) -> dict[str, int]:
        granted = dict(wanted)
        for tenant in self._limiters.keys() & wanted:
            if (limiter := self._limiters[tenant]).limits:
                self._unsettled[tenant] = limiter
                granted[tenant] = limiter.acquire(wanted[tenant], 0)
                if not granted[tenant]:
                    del granted[tenant]
        return granted

    def book(self, wanted: Mapping[str, int]) -> dict[str, int]:
        limited = {tenant for tenant in self._limiters.keys() & wanted if self._limiters[tenant].limits}
        return {tenant: count for tenant, count in wanted.items() if tenant not in limited}

    def admit(self, run: Run, tenant: str) -> None:
        if limiter := self._limiters.get(tenant):
            limiter.admit(run)

    def leave(self, run: Run, tenant: str) -> None:
        if limiter := self._limiters.get(tenant):
            limiter.leave(run)

    def judge(self, run: Run, tenant: str, transition: Transition) -> bool:
        """Any thread may call this."""
        if not run.dependency_failed and tenant not in self._limiters:
            return False
        limiter = self._limiter(tenant)
        opens = limiter.judge(run, transition)
        self._unsettled[tenant] = limiter
        return opens

    def settle(self) -> None:
        for tenant in list(self._unsettled):
            limiter = self._unsettled.pop(tenant)
            try:
                limiter.settle()
            finally:
                if not limiter.is_settled:
                    self._unsettled[tenant] = limiter

    def _review(self) -> None:
        stored = self._circuits.read(self._store, self._app)
        for tenant in self._limiters.keys() - stored.keys() - self._unsettled.keys():
            del self._limiters[tenant]
        if not stored and not self._limiters:
            return
        now, lapsed, idle = self._store.info().now, list[Put](), list[BreakerLimiter]()
        self._clock_offset = time.monotonic() - now
        for tenant, entry in stored.items():
            circuit, limiter = entry.value.at(now), self._limiter(tenant)
            limiter.adopt(entry)
            if circuit == Circuit() or entry.age > self._breaker.memory:
                lapsed.append(self._circuits.put(self._app, tenant, None))
            elif circuit.stage is Stage.HALF_OPEN and now > circuit.until + REVIEW_INTERVAL:
                idle.append(limiter)  # nobody has taken a job of the tenant, so it has none that is ready
        for limiter in random.sample(idle, min(len(idle), RECALLS_A_REVIEW)):
            limiter.find_canary()
        if lapsed:
            self._store.put(lapsed)

    def _limiter(self, tenant: str) -> BreakerLimiter:
        return self._limiters.get(tenant) or self._limiters.setdefault(
            tenant,
            BreakerLimiter(self._store, self._app, self._heartbeat, self._queue, self._breaker, tenant),
        )
