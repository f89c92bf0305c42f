"""What a binding tells the log and the fleet about itself."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from nexjob_core.brokers.source import SourceStatus
from nexjob_core.errors import BrokerBusy
from nexjob_core.fleet.values import NOTABLE_LAG, BindingState, Phase
from nexjob_core.intake.binding import Binding
from nexjob_core.support.backoff import Backoff
from nexjob_core.support.descriptors import descriptor_shortage
from nexjob_core.support.text import one_line, storable

log = logging.getLogger("nexjob")

REMARK_SECONDS = 600.0
PATIENCE = 120.0
"""After this many seconds of starting, or of being throttled, a binding counts as failing."""
_LEVELS = {Phase.FAILING: logging.WARNING, Phase.STARTING: logging.DEBUG}


class Reporter:
    def __init__(self, binding: Binding, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._store_backoff = Backoff(f"Storing for {binding.name}")
        self._source_backoff = Backoff(f"Receiving for {binding.name}", longest_wait=10)
        self._remark: tuple[str | None, float] = (None, 0.0)
        """A note to show beside the phase `receiving`, and the time until which to show it."""
        self._waiting_since: float | None = None
        self.state = BindingState(binding.name, binding.settings, reason="Its process is starting.")
        self.failing_since: float | None = None
        """When the broker's side began to fail. An outage of the store does not count."""
        self.step_began: float | None = None
        self._entered_at = self._reason_given_at = time.monotonic()
        self._behind_since: float | None = None

    def timed_state(self) -> BindingState:
        """Other threads call this, so the times go on rising while the binding's own thread hangs."""
        state, entered_at, given_at = self.state, self._entered_at, self._reason_given_at
        began, behind_since, now = self.step_began, self._behind_since, time.monotonic()
        return replace(
            state,
            seconds_in_phase=now - entered_at,
            seconds_in_step=now - (began or now),
            seconds_with_reason=now - given_at,
            seconds_behind=None if behind_since is None else now - behind_since,
        )

    def store_failed(self, error: Exception) -> float:
        """Returns how long to wait, as `source_failed` does."""
        self.note_lag(None)  # the broker is not asked meanwhile, and the last figure is soon far too low
        self._enter(Phase.FAILING, one_line(error), logged=True)
        return self._store_backoff.note(error)

    def source_failed(self, error: Exception) -> float:
        self.failing_since = self.failing_since or time.monotonic()
        self._enter(Phase.FAILING, descriptor_shortage() or one_line(error), logged=True)
        return self._source_backoff.note(error)

    def spares_deliveries(self, seconds: float) -> None:
        why = (
            f"The same messages keep coming back, so it waits {seconds:.0f} s to avoid their delivery limit."
        )
        self._enter(Phase.FAILING, f"{self.state.reason} {why}")

    def throttled(self, busy: BrokerBusy) -> float:
        """Returns how long to wait."""
        self._waits(
            Phase.RECEIVING if self.state.phase is Phase.RECEIVING else Phase.STARTING, one_line(busy)
        )
        return busy.seconds

    def starting(self, reason: str) -> None:
        if self.state.phase is not Phase.FAILING:  # one that fails again and again keeps its cause on show
            self._waits(Phase.STARTING, reason)

    def resting(self, phase: Phase, reason: str, *, caught_up: bool) -> None:
        self._store_backoff.clear()
        self.failing_since = self._waiting_since = None
        self._enter(phase, reason, caught_up=caught_up)

    def receiving(self, status: SourceStatus) -> None:
        self._store_backoff.clear()
        if status.remark is not None:
            self.remark(storable(status.remark, 1000))
        if status.problem is not None:
            self.failing_since = self.failing_since or time.monotonic()
            self._enter(Phase.FAILING, storable(status.problem, 1000))
        elif status.ready:
            self._source_backoff.clear()
            self.failing_since = self._waiting_since = None
            remark, until = self._remark
            self._enter(
                Phase.RECEIVING, remark if time.monotonic() < until else None, caught_up=status.caught_up
            )
        elif self._source_backoff.cause is None:  # one that fails again and again stays "failing"
            self._waits(Phase.STARTING, storable(status.waiting_for or "It waits for the broker.", 1000))

    def remark(self, text: str) -> None:
        if time.monotonic() >= self._remark[1]:
            log.warning("%s: %s", self.state.name, text)
        self._remark = text, time.monotonic() + REMARK_SECONDS

    def note_lag(self, lag: int | None, *, is_open: bool = True) -> None:
        if lag is not None:
            self._behind_since = (self._behind_since or time.monotonic()) if lag > NOTABLE_LAG else None
        self.state = replace(self.state, lag=lag, is_open=is_open)

    def routed(self, jobs: Iterable[str]) -> None:
        self.state = replace(self.state, routed=dict(Counter(jobs) + Counter(self.state.routed)))

    def took(self, stored: int, skipped: int) -> None:
        self.state = replace(
            self.state, stored=self.state.stored + stored, skipped=self.state.skipped + skipped
        )

    def _waits(self, phase: Phase, reason: str) -> None:
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        if now - self._waiting_since >= PATIENCE:
            phase, self.failing_since = Phase.FAILING, self.failing_since or now
        self._enter(phase, descriptor_shortage() or reason)

    def _enter(
        self, phase: Phase, reason: str | None, *, caught_up: bool = False, logged: bool = False
    ) -> None:
        changed = (phase, reason) != (self.state.phase, self.state.reason)
        if changed:
            self._reason_given_at = time.monotonic()
        if phase is not self.state.phase:
            self._entered_at = time.monotonic()
        self.state = replace(self.state, phase=phase, reason=reason, caught_up=caught_up)
        if changed:
            self._on_change()
        if changed and not logged:
            level = _LEVELS.get(phase, logging.INFO)
            log.log(level, "%s is %s%s", self.state.name, phase, f": {reason}" if reason else ".")
