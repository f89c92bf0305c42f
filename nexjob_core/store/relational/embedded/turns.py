"""Lets the writers of one file take turns."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from nexjob_core.errors import StoreUnavailable

# A file's lock keeps no queue. So a writer that waits for it tries again within LONGEST_PAUSE, and one
# that has written for _LONGEST_STREAK leaves a _GAP for it.
LONGEST_PAUSE = 0.002
_LONGEST_STREAK = 0.1
_GAP = 0.003


class Turns:
    """The lock that a thread takes before it asks for the file's."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.lock = threading.Lock()
        self.is_lent = False
        """Set within a write that is a handler's own transaction."""
        self._thread: int | None = None
        self._no_fork_waits = threading.Event()
        self._no_fork_waits.set()
        self._streak_began = self._last_wrote = self._gap_ends = 0.0

    @contextmanager
    def take(self, timeout: float) -> Iterator[None]:
        # Waiting before the lock lets this process's other threads in, and waiting under it lets other
        # processes in.
        self._wait_out_gap()
        self._no_fork_waits.wait()
        if not self.lock.acquire(timeout=timeout):
            raise StoreUnavailable(f"{self._name} is unavailable: another thread is still writing.")
        try:
            self._thread = threading.get_ident()
            self._wait_out_gap()
            if time.monotonic() - self._last_wrote >= _GAP:
                self._streak_began = time.monotonic()
            yield
        finally:
            self._thread, self._last_wrote, self.is_lent = None, time.monotonic(), False
            if self._last_wrote - self._streak_began >= _LONGEST_STREAK:
                self._gap_ends = self._last_wrote + _GAP
            self.lock.release()

    def take_for_fork(self, timeout: float) -> bool:
        """It gives up at once if the lock's owner may need this thread to go on."""
        deadline = time.monotonic() + timeout
        self._no_fork_waits.clear()  # otherwise a stream of writers could keep the lock from us
        try:
            while self._thread != threading.get_ident() and time.monotonic() < deadline:
                if self.lock.acquire(timeout=0.01):
                    return True
                if self.is_lent and asyncio._get_running_loop() is not None:
                    break
            return False
        finally:
            self._no_fork_waits.set()

    def _wait_out_gap(self) -> None:
        if (left := self._gap_ends - time.monotonic()) > 0:
            time.sleep(left)
