"""The supervised thread that every background service runs on."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from nexjob_core.support.backoff import Backoff
from nexjob_core.support.text import one_line

log = logging.getLogger("nexjob")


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
        self._backoff = Backoff(what, longest_wait)
        # A lock serves as the wake-up signal. An Event costs more than a small job does, and SimpleQueue.get
        # with a short timeout can wait for ever.
        self._unwoken = threading.Lock()
        self._unwoken.acquire()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"nexjob: {what}", daemon=True)

    @property
    def stopping(self) -> bool:
        return self._stopped.is_set()

    @property
    def failure(self) -> tuple[str, float] | None:
        """Why its latest step failed, and since when its steps have."""
        return self._backoff.failure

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
                self._stopped.wait(self._backoff.note(error))
                continue
            self._backoff.clear()
            self._unwoken.acquire(timeout=max(wait, 0))
        try:
            if self._finish is not None:
                self._finish()
        except Exception as error:
            log.warning("%s did not end cleanly: %s", self._what, one_line(error))
