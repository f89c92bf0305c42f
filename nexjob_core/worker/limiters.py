"""Limiters hand out the permits that a job needs in order to start: of a throttle, a breaker or a core."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.shared import CIRCUITS, PROCESSES, THROTTLES, Entry, tenant_circuits
from nexjob_core.maintenance.canaries import recall_canaries
from nexjob_core.policies.breaker import Breaker, Circuit, Stage, Verdict
from nexjob_core.policies.permits import Permits
from nexjob_core.policies.throttle import Throttle, Usage
from nexjob_core.store import ABSENT, State, Store, Transition
from nexjob_core.support.text import storable
from nexjob_core.worker.run import Run
from nexjob_core.worker.slots import core_count

log = logging.getLogger("nexjob")

SHORT_REST = 0.05
LONGEST_ERROR = 200


class Limiter(ABC):
    """For each claim, the dispatching thread calls `acquire`, `admit` for its jobs, and `settle`."""

    allows_ahead = False
    """Whether a job with its permit may wait for a slot."""
    counts_runs = False
    """Whether the fleet waits for its permits to be freed."""

    def __init__(self) -> None:
        self.runs: set[Run] = set()
        """The runs that have a permit: from their claim until their result is written."""
        self.rest_until = 0.0
        """Until this time it will refuse, so asking would only cost queries."""
        self.opens_with_time = False
        """Whether it is waiting for time to pass, as opposed to a permit being freed."""

    @property
    def limits(self) -> bool:
        return True

    @abstractmethod
    def acquire(self, wanted: int, ahead: int) -> int:
        """`ahead` of the wanted permits are for jobs that will not start at once."""

    def admit(self, runs: list[Run]) -> None:
        self.runs.update(runs)

    def leave(self, runs: list[Run]) -> None:
        self.runs.difference_update(runs)

    def settle(self) -> None:  # noqa: B027
        """Gives back the permits that are not in use."""


class CoreLimiter(Limiter):
    allows_ahead = True

    def acquire(self, wanted: int, ahead: int) -> int:
        return min(wanted, core_count() + ahead - sum(not run.has_returned for run in self.runs))


class SharedLimiter(Limiter):
    """A limiter whose permits are in a shared value, so that it applies to the whole fleet."""

    def __init__(self, store: Store, app: str, heartbeat: Membership) -> None:
        super().__init__()
        self._store = store
        self._app = app
        self._heartbeat = heartbeat
        self._recorded: int | None = 0
        """How many permits the shared value gives us, or None after a write whose fate is unknown."""
        self._swept_at = -math.inf

    def _rest(self, refused: bool, opens_in: float) -> None:
        self.opens_with_time = opens_in > 0
        self.rest_until = time.monotonic() + min(opens_in or SHORT_REST, 1) if refused else 0

    def _without_the_dead(self, permits: Permits) -> Permits:
        """Drops the permits of dead processes.

        The permits were read before the heartbeats, so a process that has just started is not taken for dead.
        """
        if permits.in_use.keys() <= {self._heartbeat.id} or time.monotonic() - self._swept_at < 1:
            return permits
        self._swept_at = time.monotonic()
        return permits.among(PROCESSES.read(self._store, self._app))


class ThrottleLimiter(SharedLimiter):
    def __init__(
        self, store: Store, app: str, heartbeat: Membership, throttle: Throttle, horizon: float
    ) -> None:
        super().__init__(store, app, heartbeat)
        self._throttle = throttle
        self._horizon = horizon
        self._unused = 0
        self._after_taking = Usage()
        self.counts_runs = throttle.concurrency is not None
        self.allows_ahead = not self.counts_runs and throttle.can_book_ahead(horizon)
        self.asked_at = 0.0

    def may_grant(self, now: float) -> bool:
        return now >= self.rest_until or self._has_freed

    @property
    def _has_freed(self) -> bool:
        return self.counts_runs and len(self.runs) != self._recorded

    def acquire(self, wanted: int, ahead: int) -> int:
        throttle, in_use, freed = self._throttle, len(self.runs), self._has_freed
        if not self.may_grant(time.monotonic()):
            return 0
        now, granted, self.asked_at = 0.0, 0, time.monotonic()

        def take(usage: Usage) -> Usage:
            nonlocal now, granted
            now, usage = self._store.info().now, replace(usage, permits=self._without_the_dead(usage.permits))
            usage, granted = throttle.take(
                usage, self._heartbeat.id, in_use, wanted, now, self._horizon if ahead else 0
            )
            return usage

        self._recorded = None
        self._after_taking = THROTTLES.update(self._store, self._app, throttle.name, Usage(), take).value
        self._recorded, self._unused = in_use + granted, granted
        self._rest(granted < wanted, throttle.rest(self._after_taking, now))
        if freed and not granted:
            self._store.notify(self._app)
        return granted

    def admit(self, runs: list[Run]) -> None:
        super().admit(runs)
        self._unused -= len(runs)

    def settle(self) -> None:
        throttle, in_use, unused = self._throttle, len(self.runs), self._unused
        if not unused and (throttle.concurrency is None or in_use == self._recorded):
            return

        def give_back(usage: Usage) -> Usage:
            return throttle.give_back(usage, self._heartbeat.id, in_use, unused, self._after_taking)

        self._recorded, self._unused = None, 0
        THROTTLES.update(self._store, self._app, throttle.name, Usage(), give_back)
        self._recorded, self.rest_until = in_use, 0
        if not unused:
            self._store.notify(self._app)


class BreakerLimiter(SharedLimiter):
    def __init__(
        self,
        store: Store,
        app: str,
        heartbeat: Membership,
        queue: str,
        breaker: Breaker,
        tenant: str | None = None,
    ) -> None:
        super().__init__(store, app, heartbeat)
        self._circuits, self._name = (CIRCUITS, queue) if tenant is None else (tenant_circuits(queue), tenant)
        self._title = queue if tenant is None else f"{queue} for tenant {tenant!r}"
        self._is_a_tenants = tenant is not None
        self._breaker = breaker
        self.circuit = Circuit()
        self._verdicts: deque[Verdict] = deque()
        self._failed_in_a_row = 0
        self.counts_runs = True
        self.key = self._circuits.key(self._app, self._name)
        self.version = ABSENT
        """Each claim checks this version, so the circuit need not be read before each one."""

    @property
    def limits(self) -> bool:
        return self.circuit.stage is not Stage.CLOSED

    @property
    def is_settled(self) -> bool:
        return not (self.runs or self._verdicts) and self._recorded == 0

    def refresh(self) -> None:
        self.adopt(self._circuits.get(self._store, self._app, self._name))

    def adopt(self, entry: Entry[Circuit] | None) -> None:
        self.circuit, self.version = (entry.value, entry.version) if entry else (Circuit(), ABSENT)
        self.rest_until = 0

    def acquire(self, wanted: int, ahead: int) -> int:
        in_use = len(self.runs)
        if time.monotonic() < self.rest_until and in_use == self._recorded:
            return 0
        granted, rest = 0, 0.0

        def take(circuit: Circuit, now: float) -> Circuit:
            nonlocal granted, rest
            circuit, permits = circuit.at(now), self._without_the_dead(circuit.permits)
            if (cap := self._breaker.cap(circuit)) is None:
                granted = wanted
                return circuit
            permits, granted = permits.take(cap, self._heartbeat.id, in_use, wanted if cap else 0, now)
            rest = circuit.until - now if circuit.stage is Stage.OPEN else 0
            return replace(circuit, permits=permits)

        self._update(take)
        self._rest(granted < wanted, rest)
        return granted

    def admit(self, runs: list[Run]) -> None:
        if self.limits:
            super().admit(runs)
            for run in runs:
                run.canary = self.circuit.stage is Stage.HALF_OPEN

    def find_canary(self) -> None:
        """Called when the queue has no ready job.

        A job that has already failed as a canary is then tried again.
        """
        if self.circuit.canaries and not self.runs:
            self.refresh()
            circuit = self.circuit.at(self._store.info().now)
            # While a permit is in use, the last canary's verdict is still to come.
            if circuit.stage is Stage.HALF_OPEN and not self._without_the_dead(circuit.permits).in_use:
                latest_first = dict.fromkeys(reversed(self.circuit.canaries))
                any(recall_canaries(self._store, self._app, (id,)) for id in reversed(latest_first))

    def judge(self, run: Run, transition: Transition) -> bool:
        """Notes the attempt's verdict, refunds a canary that failed, and says whether the circuit will open.

        It is called before the slot is freed.
        """
        attempts = {claim.id: claim.attempt for claim in run.claims} if run.canary else {}
        was_put_off = False
        for each in (transition, *run.others) if run.dependency_failed and run.canary else ():
            if each.report and each.report.error and each.attempt < attempts[each.id]:
                was_put_off = True
            elif each.report and each.report.error:
                each.to, each.attempt = State.ENQUEUED, attempts[each.id] - 1
                each.follow_ups, each.hold, each.delay = (), False, self._breaker.canary_delay(self.circuit)
        if run.dependency_failed is not None:
            error = _first_error(transition, *run.others) if run.dependency_failed else ""
            self._verdicts.append(Verdict(run.id, run.dependency_failed, run.canary, was_put_off, error))
            self._failed_in_a_row = self._failed_in_a_row + 1 if run.dependency_failed else 0
        return bool(run.dependency_failed) and self._failed_in_a_row == self._breaker.failures

    def settle(self) -> None:
        # Counted before the verdicts, so that no permit is freed ahead of its verdict.
        in_use = len(self.runs)
        verdicts = [self._verdicts.popleft() for _ in range(len(self._verdicts))]
        news = self.limits or self.circuit.failures or any(verdict.failed for verdict in verdicts)
        if not (verdicts and news) and in_use == self._recorded:
            return

        def record(circuit: Circuit, now: float) -> Circuit:
            for verdict in verdicts:
                circuit = self._breaker.after(circuit, verdict, now)
            return replace(circuit, permits=circuit.permits.with_count(self._heartbeat.id, in_use))

        try:
            self._update(record)
        except Exception:
            self._verdicts.extendleft(reversed(verdicts))
            raise
        self.rest_until = 0

    def _update(self, change: Callable[[Circuit, float], Circuit]) -> None:
        before = self.circuit

        def at_this_time(circuit: Circuit) -> Circuit:
            nonlocal before
            before = circuit
            return change(circuit, self._store.info().now)

        self._recorded = None
        self.circuit, self.version, _ = self._circuits.update(
            self._store, self._app, self._name, Circuit(), at_this_time, delete_default=self._is_a_tenants
        )
        self._recorded = self.circuit.permits.in_use.get(self._heartbeat.id, 0)
        if (stage := self.circuit.stage) is not before.stage:
            level = logging.WARNING if stage is Stage.OPEN else logging.INFO
            length = f" for {self.circuit.wait:g} s" if stage is Stage.OPEN else ""
            log.log(level, "The breaker of %s is %s%s.", self._title, stage, length)
            if stage is Stage.RECOVERING:
                recall_canaries(self._store, self._app, before.canaries)
            self._store.notify(self._app)


def _first_error(*transitions: Transition) -> str:
    for each in transitions:
        if each.report and (error := each.report.error):
            return storable(" ".join(f"{error.type}: {error.message}".split()), LONGEST_ERROR)
    return ""
