"""Gives each transaction a connection from a pool."""

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from nexjob_core.store.clock import Clock
from nexjob_core.store.notifier import Notifier
from nexjob_core.store.protocol import Listener
from nexjob_core.store.relational.listener import PollingListener
from nexjob_core.store.relational.server import wakeups
from nexjob_core.store.relational.server.connections import IDLE_SECONDS, Connection, ConnectionLost, Pool
from nexjob_core.store.relational.server.transaction import Send, ServerTransaction
from nexjob_core.store.relational.store import RelationalStore
from nexjob_core.store.relational.transaction import Row, Transaction
from nexjob_core.store.reserve import wants_reserve

MOST_CONNECTIONS = 10
SLOW = 3600.0
"""How long a search or a migration may keep the server silent."""


class Borrowed:
    """A pool's connection, taken when the first statements are sent."""

    def __init__(self, pool: Pool, timeout: float, on_loss: Callable[[], None]) -> None:
        self.connection: Connection | None = None
        self.may_retry = True
        """Whether sending the first statements twice would do no harm."""
        self._pool, self._timeout, self._on_loss = pool, timeout, on_loss

    def send(self, statements: list[Any]) -> list[list[Row]]:
        is_first = self.connection is None
        connection = self.connection = self.connection or self._pool.take()
        try:
            return connection.run(statements, self._timeout)
        except ConnectionLost:
            connection.close()
            self._on_loss()
            # The server may have restarted while the connection was idle.
            if not (is_first and self.may_retry and connection.uses):
                raise
        self.give_back()
        self.may_retry = False
        return self.send(statements)

    def give_back(self) -> None:
        if self.connection is not None:
            self._pool.give_back(self.connection)
            self.connection = None


class ServerStore(RelationalStore):
    transaction_class: type[ServerTransaction]

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._pool = Pool(self.connect, MOST_CONNECTIONS)
        self._reserved = Pool(self.connect, 1)
        self._for_jobs = Pool(self.connect_for_job, sys.maxsize)  # max_transactions caps these
        self.open_for_jobs: dict[int, object] = {}
        """The transactions that handlers have, by number."""
        self._notifier = Notifier(lambda apps: wakeups.send(self, apps))

    @abstractmethod
    def connect(self) -> Connection: ...

    def connect_for_job(self) -> Connection:
        """One that is only lent to handlers."""
        return self.connect()

    @property
    def patience(self) -> int:
        """For how many seconds a frozen process may hold a lock. It is well within a heartbeat's timeout."""
        return math.ceil(2 * self.deadline)

    def reading(self, *, is_slow: bool = False) -> AbstractContextManager[Transaction]:
        return self._transaction(is_read=True, is_slow=is_slow)

    def writing(self) -> AbstractContextManager[Transaction]:
        return self._transaction(is_read=False, is_slow=False)

    def up_since(self, transaction: Transaction) -> float:
        return float(transaction.value("up_since"))

    def notify(self, app: str) -> None:
        self._notifier.notify(app)

    def listen(self, app: str) -> Listener:
        return PollingListener(lambda: wakeups.count(self, app), wakeups.POLL)

    def close(self) -> None:
        for pool in (self._pool, self._reserved, self._for_jobs):
            pool.close()

    def new_transaction(self, send: Send) -> ServerTransaction:
        return self.transaction_class(send, self.clock, self.patience)

    def borrow_for_job(self) -> Borrowed:
        return self._borrow(self._for_jobs, is_slow=False)

    def _borrow(self, pool: Pool, *, is_slow: bool) -> Borrowed:
        # A wait for a lock ends by itself, a little after `patience`.
        return Borrowed(pool, SLOW if is_slow else 1.5 * self.patience + 5, self._distrust)

    def _distrust(self) -> None:
        """One connection is lost, so the others probably are too."""
        for pool in (self._pool, self._reserved, self._for_jobs):
            pool.drop_idle()

    @contextmanager
    def _transaction(self, *, is_read: bool, is_slow: bool) -> Iterator[Transaction]:
        if wants_reserve.get():  # the heartbeat comes by even when no job asks for a transaction any more
            self._for_jobs.drop_idle(IDLE_SECONDS)
        borrowed = self._borrow(self._reserved if wants_reserve.get() else self._pool, is_slow=is_slow)
        transaction = self.new_transaction(borrowed.send)
        try:
            transaction.begin_read() if is_read else transaction.change("begin_write", patience=self.patience)
            yield transaction
            borrowed.may_retry &= is_read
            transaction.commit()
        except BaseException as error:
            if (connection := borrowed.connection) and connection.is_open:
                # A signal may have cut a round trip short, and left its reply unread.
                transaction.roll_back() if isinstance(error, Exception) else connection.close()
            raise
        finally:
            borrowed.give_back()
