"""The supervised thread that every background service runs on."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from nexjob_core.errors import NexJobError
from nexjob_core.text import one_line

log = logging.getLogger("nexjob")


class Trouble:
    """A run of failures: logs each new cause once, and says how long to wait before trying again."""

    def __init__(self, what: str, longest_wait: float = 1.0) -> None:
        self._what = what
        self._longest_wait = longest_wait
        self._wait = 0.0
        self.cause: str | None = None

    def note(self, error: Exception) -> float:
        if (cause := one_line(error)) != self.cause:
            unexpected = None if isinstance(error, NexJobError) else error
            log.warning("%s failed, and will be tried again: %s", self._what, cause, exc_info=unexpected)
        self.cause = cause
        self._wait = min(max(self._wait * 2, 0.05), self._longest_wait)
        return self._wait

    def clear(self) -> None:
        if self.cause is not None:
            log.info("%s works again.", self._what)
            self.cause, self._wait = None, 0.0


class Loop:
    """Calls `step` until stopped, waiting in between for the seconds that it returns, or until woken.

    No error ends it. `finish` runs on the same thread after the last step.
    """

    def __init__(
        self,
        what: str,
        step: Callable[[], float],
        *,
        finish: Callable[[], None] | None = None,
        longest_wait: float = 1.0,
    ) -> None:
        self._what = what
        self._step = step
        self._finish = finish
        self._trouble = Trouble(what, longest_wait)
        # An Event costs more than a small job does, and SimpleQueue.get can miss a short timeout for good.
        self._unwoken = threading.Lock()
        self._unwoken.acquire()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"nexjob: {what}", daemon=True)

    @property
    def stopping(self) -> bool:
        return self._stopped.is_set()

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if self._unwoken.locked():
            with suppress(RuntimeError):  # another thread was quicker
                self._unwoken.release()

    def stop(self) -> None:
        self._stopped.set()
        self.wake()

    def join(self, timeout: float) -> bool:
        self._thread.join(max(timeout, 0))
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self.stopping:
            try:
                wait = self._step()
            except Exception as error:
                self._stopped.wait(self._trouble.note(error))
                continue
            self._trouble.clear()
            self._unwoken.acquire(timeout=max(wait, 0))
        try:
            if self._finish is not None:
                self._finish()
        except Exception as error:
            log.warning("%s did not end cleanly: %s", self._what, one_line(error))
