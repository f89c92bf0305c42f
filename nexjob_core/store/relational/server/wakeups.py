"""Wakes workers through a counter that they poll, since these servers have no notifications."""

import time
from contextlib import suppress

from nexjob_core.errors import NexJobError
from nexjob_core.store.relational.store import RelationalStore

POLL = 0.025


def send(store: RelationalStore, apps: list[str]) -> None:
    """It takes no lock of the store's. Its one round trip leaves a frozen process holding no other."""
    with store.writing() as transaction:
        transaction.upsert("nexjob_wakeups", "app", "times", [(app, 1) for app in sorted(apps)], add=True)
    time.sleep(POLL / 2)  # each is a commit, and more would not be heard


class PollingListener:
    def __init__(self, store: RelationalStore, app: str) -> None:
        self._store = store
        self._app = app
        self._times: object = None
        with suppress(NexJobError):  # `wait` reports the trouble
            self._has_changed()

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            time.sleep(max(0.0, min(POLL, deadline - time.monotonic())))
            if self._has_changed():
                return True
            if time.monotonic() >= deadline:
                return False

    def close(self) -> None:
        pass

    def _has_changed(self) -> bool:
        with self._store.reading() as transaction:
            times = transaction.ask("wakeups", app=self._app)  # it is answered with the commit
        before, self._times = self._times, times()
        return self._times != before
