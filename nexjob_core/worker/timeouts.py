"""Times each handler, and reports those that do not stop when they are told to."""

import logging
import math
import sys
import time
import traceback
from collections.abc import Callable

from nexjob_core.support.loop import Loop
from nexjob_core.telemetry.logs import job_attributes
from nexjob_core.worker.run import Run
from nexjob_core.worker.run_context import Stop

log = logging.getLogger("nexjob")

GRACE = 1.0
"""How long a handler has to stop before it counts as stuck."""


class Timeouts:
    def __init__(self, interrupt: Callable[[Run, Stop], None], on_stuck: Callable[[Run], None]) -> None:
        self._interrupt = interrupt
        self._on_stuck = on_stuck
        self._deadlines: dict[Run, float] = {}
        """When each run is to be timed out or, if it has been told to stop, to count as stuck."""
        self.stuck: set[Run] = set()
        self.loop = Loop("Timing jobs", self._look)

    def allow(self, run: Run, seconds: float) -> None:
        self._deadlines[run] = time.monotonic() + seconds
        self.loop.wake()

    def forget(self, run: Run) -> None:
        """Called when the handler has returned."""
        if self._deadlines:
            self._deadlines.pop(run, None)
            self.stuck.discard(run)

    def _look(self) -> float:
        now = time.monotonic()
        for run in [run for run, deadline in self._deadlines.copy().items() if deadline <= now]:
            if run.has_returned:
                self.forget(run)
            elif run.stop is None:
                self._interrupt(run, Stop.TIMEOUT)
            else:
                self._report(run)
        return min(min(self._deadlines.copy().values(), default=math.inf) - now, 60)

    def _report(self, run: Run) -> None:
        self._deadlines[run] = math.inf
        self.stuck.add(run)
        if run.has_returned:  # it returned just now, so `forget` may have run before it was added
            return self.forget(run)
        frame = sys._current_frames().get(run.thread or 0)
        log.warning(
            "Job %d (%s) %s, and has not stopped. Until it returns, it takes up a slot and holds up its "
            "order key. Have it check current_job().cancelled, or give it process=True.%s",
            run.id,
            run.name,
            f"is past its timeout of {run.job.timeout:g} s"
            if run.stop is Stop.TIMEOUT
            else "was told to stop",
            f" It is at:\n{''.join(traceback.format_stack(frame, 8)).rstrip()}" if frame else "",
            extra=job_attributes(run.claim, run.traceparent),
        )
        return self._on_stuck(run)
