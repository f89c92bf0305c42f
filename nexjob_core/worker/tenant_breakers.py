"""A breaker that applies to each tenant apart."""

import random
import time
from collections.abc import Iterable, Iterator, Mapping

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.shared import tenant_circuits
from nexjob_core.policies.breaker import Breaker, Circuit, Stage
from nexjob_core.store import Put, Store, Transition
from nexjob_core.worker.limiters import BreakerLimiter
from nexjob_core.worker.run import Run
from nexjob_core.worker.tenant_limiters import REVIEW_INTERVAL, TenantLimiter

RECALLS_A_REVIEW = 20
"""Looking for one tenant's canary takes several queries, during which nothing is claimed."""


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

    def allowances(self, tenants: Iterable[str], now: float) -> dict[str, int]:
        allowed = {}
        for tenant, limiter in self._limiting(tenants).items():
            circuit = limiter.circuit
            until = circuit.until + self._clock_offset if circuit.stage is Stage.OPEN else limiter.rest_until
            allowed[tenant] = self._refuse_until(until) if until > now else self._breaker.recovery_concurrency
        return allowed

    def acquire(self, wanted: Mapping[str, int], *, is_ahead: bool) -> dict[str, int]:
        granted = dict(wanted)
        for tenant, limiter in self._limiting(wanted).items():
            self._unsettled[tenant] = limiter
            granted[tenant] = limiter.acquire(wanted[tenant], 0)
            if not granted[tenant]:
                del granted[tenant]
        return granted

    def book(self, wanted: Mapping[str, int]) -> dict[str, int]:
        granted = dict(wanted)
        for tenant in self._limiting(wanted):
            del granted[tenant]
        return granted

    def admit(self, runs: list[Run]) -> None:
        for limiter, run in self._with_limiters(runs):
            limiter.admit([run])

    def leave(self, runs: list[Run]) -> None:
        for limiter, run in self._with_limiters(runs):
            limiter.leave([run])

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

    def _limiting(self, tenants: Iterable[str]) -> dict[str, BreakerLimiter]:
        limiters = self._limiters
        return {tenant: limiters[tenant] for tenant in limiters.keys() & tenants if limiters[tenant].limits}

    def _with_limiters(self, runs: list[Run]) -> Iterator[tuple[BreakerLimiter, Run]]:
        limiters = self._limiters
        return ((limiters[tenant], run) for run in runs if (tenant := run.claim.tenant) in limiters)

    def _limiter(self, tenant: str) -> BreakerLimiter:
        return self._limiters.get(tenant) or self._limiters.setdefault(
            tenant,
            BreakerLimiter(self._store, self._app, self._heartbeat, self._queue, self._breaker, tenant),
        )
