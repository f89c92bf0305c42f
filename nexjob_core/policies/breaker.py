"""A circuit breaker: stops a queue while what its jobs depend on is down."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from nexjob_core.errors import ConfigError
from nexjob_core.policies.permits import Permits
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds

CANARIES_KEPT = 100


class Stage(StrEnum):
    CLOSED = "closed"
    OPEN = "open"
    HALF_OPEN = "half-open"
    RECOVERING = "recovering"


class Circuit(Struct, frozen=True):
    stage: Stage = Stage.CLOSED
    failures: int = 0
    """In a row."""
    until: float = 0.0
    """When an open or a recovering stage ends."""
    wait: float = 0.0
    """The length of the latest open stage."""
    canaries: tuple[int, ...] = ()
    """The jobs that have failed as canaries since it opened."""
    permits: Permits = Permits()
    opened_at: float | None = None
    """Since when it has not been closed."""
    error: str = ""
    """The error that last opened it, on one line, until a canary succeeds."""

    def at(self, now: float) -> "Circuit":
        if self.stage is Stage.OPEN and now >= self.until:
            return replace(self, stage=Stage.HALF_OPEN)
        if self.stage is Stage.RECOVERING and now >= self.until:
            return Circuit(failures=self.failures)
        return self


class Verdict(Struct, frozen=True, gc=False):
    """What one attempt says of the dependency."""

    job_id: int
    failed: bool
    canary: bool
    was_put_off: bool = False
    """Whether it waits for as long as the dependency asked, and so must not be recalled."""
    error: str = ""


@dataclass(frozen=True, kw_only=True)
class Breaker:
    """Opens after `failures` in a row, for `open_for`; then one job, the canary, is let through.

    If the canary fails, the wait doubles, up to `max_open_for`. If it succeeds, jobs run
    `recovery_concurrency` at a time for `recover_for`. `when` says which exceptions count. With
    `per_tenant`, each tenant has a circuit of its own.
    """

    failures: int = 5
    open_for: Duration = 60
    max_open_for: Duration = 900
    recover_for: Duration = 120
    recovery_concurrency: int = 2
    when: Callable[[BaseException], bool] | None = None
    per_tenant: bool = False

    def __post_init__(self) -> None:
        validation.whole(self.failures, "failures", 1)
        validation.whole(self.recovery_concurrency, "recovery_concurrency", 1)
        seconds(self.recover_for, "recover_for")
        seconds(self.max_open_for, "max_open_for")
        seconds(self.open_for, "open_for", above_zero=True)
        validation.instance(self.per_tenant, bool, "per_tenant")
        if self.when is not None and (isinstance(self.when, type) or not callable(self.when)):
            raise ConfigError("when must be a function of the exception, such as transient_http_error.")

    @property
    def memory(self) -> float:
        """A tenant's circuit that has not changed for this many seconds is forgotten."""
        return 3600 + sum(seconds(each, "") for each in (self.open_for, self.max_open_for, self.recover_for))

    def cap(self, circuit: Circuit) -> int | None:
        """How many jobs may run at once; None for any number."""
        caps = {Stage.OPEN: 0, Stage.HALF_OPEN: 1, Stage.RECOVERING: self.recovery_concurrency}
        return caps.get(circuit.stage)

    def after(self, circuit: Circuit, verdict: Verdict, now: float) -> Circuit:
        circuit = circuit.at(now)
        if circuit.stage in (Stage.CLOSED, Stage.RECOVERING):
            failures = circuit.failures + 1 if verdict.failed else 0
            if failures < self.failures:
                return replace(circuit, failures=failures)
            return _opened(circuit, seconds(self.open_for, "open_for"), (), verdict, now)
        if circuit.stage is Stage.OPEN or not verdict.canary:
            return circuit  # it was under way before the circuit opened
        if verdict.failed:
            canaries = circuit.canaries if verdict.was_put_off else (*circuit.canaries, verdict.job_id)
            return _opened(circuit, self._doubled(circuit), canaries[-CANARIES_KEPT:], verdict, now)
        until = now + seconds(self.recover_for, "recover_for")
        return Circuit(Stage.RECOVERING, until=until, opened_at=circuit.opened_at)

    def canary_delay(self, circuit: Circuit) -> float:
        """Each canary that fails is put off for longer, so a few broken jobs cannot keep the circuit open."""
        return self._doubled(circuit) * (len(circuit.canaries) + 2)

    def _doubled(self, circuit: Circuit) -> float:
        return max(min(circuit.wait * 2, seconds(self.max_open_for, "max_open_for")), circuit.wait)


def _opened(
    circuit: Circuit, wait: float, canaries: tuple[int, ...], verdict: Verdict, now: float
) -> Circuit:
    return Circuit(
        Stage.OPEN,
        until=now + wait,
        wait=wait,
        canaries=canaries,
        permits=circuit.permits,
        opened_at=now if circuit.opened_at is None else circuit.opened_at,
        error=verdict.error,
    )
