"""A connection to a database server, and a capped pool of them."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nexjob_core.errors import StoreUnavailable
from nexjob_core.store.relational.transaction import Row

T = TypeVar("T")

IDLE_SECONDS = 10.0
"""A connection that has been spare for this long is closed."""
LAST_IDLE_SECONDS = 60.0
"""The one that was used last is kept for longer, so that a heartbeat need not find room at a full server."""
LONGEST_WAIT = 30.0


class ConnectionLost(StoreUnavailable):
    """The connection is of no more use, and the others to that server may not be either."""


class NoConnectionLeft(StoreUnavailable):
    """The server takes no more connections. Those that are open still work."""


def in_batches(items: Iterable[T], most_bytes: int, size: Callable[[Any], int] = len) -> Iterator[list[T]]:
    """An item that is larger than `most_bytes` has a batch to itself."""
    batch, total = list[T](), 0
    for item in items:
        if (total := total + size(item)) > most_bytes and batch:
            yield batch
            batch, total = [], size(item)
        batch.append(item)
    if batch:
        yield batch


class Connection(ABC):
    """Making one connects, and refuses a server that could lose a commit."""

    is_open = True
    uses = 0
    """How often the pool has taken it back."""

    @abstractmethod
    def run(self, statements: Sequence[Any], timeout: float) -> list[list[Row]]:
        """Runs what `ServerTransaction.render` made, in as few round trips as it can, and stops at an error.

        It returns the rows of each statement that gives rows. It raises ConnectionLost if the server is
        silent for `timeout` seconds, and the product's other errors where one fits.
        """

    @abstractmethod
    def close(self) -> None:
        """It also clears `is_open`, and never fails."""


class Pool:
    def __init__(self, connect: Callable[[], Connection], most: int) -> None:
        self._connect = connect
        self._room = threading.Semaphore(most)
        self._lock = threading.Condition()
        self._idle: list[tuple[float, Connection]] = []
        self._in_use = 0
        self._is_closed = False

    def take(self) -> Connection:
        if not self._room.acquire(timeout=LONGEST_WAIT):
            raise StoreUnavailable(f"The store is busy: no connection came free in {LONGEST_WAIT:g} s.")
        try:
            self.drop_idle(LAST_IDLE_SECONDS)
            connection = self._spare() or self._connect_or_share()
        except BaseException:
            self._room.release()
            raise
        self.drop_idle(IDLE_SECONDS)
        return connection

    def give_back(self, connection: Connection) -> None:
        connection.uses += 1
        with self._lock:
            self._in_use -= 1
            if is_kept := connection.is_open and not self._is_closed:
                self._idle.append((time.monotonic(), connection))
            self._lock.notify()
        if not is_kept:
            connection.close()
        self._room.release()

    def drop_idle(self, seconds: float = 0) -> None:
        before, dropped = time.monotonic() - seconds, []
        with self._lock:
            while self._idle and self._idle[0][0] <= before:
                dropped.append(self._idle.pop(0)[1])
        for connection in dropped:
            connection.close()

    def close(self) -> None:
        """From now on, each caller gets a connection for that one use."""
        self._is_closed = True
        self.drop_idle()

    def _spare(self, wait: float = 0) -> Connection | None:
        with self._lock:
            if wait:
                self._lock.wait_for(lambda: self._idle or not self._in_use, wait)
            if not self._idle:
                return None
            self._in_use += 1
            return self._idle.pop()[1]

    def _connect_or_share(self) -> Connection:
        """If the server is full, callers take turns with the connections that are open."""
        give_up_at = time.monotonic() + LONGEST_WAIT
        while True:
            try:
                connection = self._connect()
            except NoConnectionLeft:
                if spare := self._spare(wait=1):
                    return spare
                if not self._in_use or time.monotonic() > give_up_at:
                    raise
            else:
                with self._lock:
                    self._in_use += 1
                return connection
