"""Wakes workers on a database that has no notifications."""

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from nexjob_core.errors import NexJobError

_listeners: set["PollingListener"] = set()


def notify_in_process(channel: Hashable) -> None:
    for listener in _listeners.copy():
        if listener.channel == channel:
            listener.notified.set()


class PollingListener:
    """It hears of a change in what `read_version` gives, and at once of `notify_in_process`."""

    def __init__(self, read_version: Callable[[], object], interval: float, channel: Hashable = None) -> None:
        self.channel = channel
        self.notified = threading.Event()
        self._read_version = read_version
        self._interval = interval
        self._version: object = None
        with suppress(NexJobError):  # `wait` reports the trouble
            self._has_changed()
        _listeners.add(self)

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self.notified.wait(min(self._interval, deadline - time.monotonic())):
            if self._has_changed():
                return True
            if time.monotonic() >= deadline:
                return False
        self.notified.clear()
        return True

    def close(self) -> None:
        _listeners.discard(self)

    def _has_changed(self) -> bool:
        before, self._version = self._version, self._read_version()
        return self._version != before
