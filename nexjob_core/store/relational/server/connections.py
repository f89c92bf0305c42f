"""A connection to a database server, and a capped pool of them."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from nexjob_core.errors import StoreUnavailable
from nexjob_core.store.relational.transaction import Row

IDLE_SECONDS = 10.0
"""A connection that has been spare for this long is closed."""
LONGEST_WAIT = 30.0


class ConnectionLost(StoreUnavailable):
    """The connection is of no more use, and the others to that server may not be either."""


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
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Connection]] = []
        self._is_closed = False

    def take(self) -> Connection:
        if not self._room.acquire(timeout=LONGEST_WAIT):
            raise StoreUnavailable(f"The store is busy: no connection came free in {LONGEST_WAIT:g} s.")
        self.drop_idle(IDLE_SECONDS)
        try:
            with self._lock:
                if self._idle:
                    return self._idle.pop()[1]
            return self._connect()
        except BaseException:
            self._room.release()
            raise

    def give_back(self, connection: Connection) -> None:
        connection.uses += 1
        with self._lock:
            if is_kept := connection.is_open and not self._is_closed:
                self._idle.append((time.monotonic(), connection))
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
