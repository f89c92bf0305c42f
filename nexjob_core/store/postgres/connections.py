"""A capped pool of connections: psycopg's own, made to tell its callers why it cannot connect."""

import logging
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from psycopg import errors
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from nexjob_core.errors import StoreUnavailable
from nexjob_core.store.postgres.connection import Connection
from nexjob_core.store.postgres.errors import translated_errors
from nexjob_core.store.postgres.server import Server
from nexjob_core.store.postgres.silence import has_input

IDLE_SECONDS = 10.0
"""A pool that has had a connection to spare for this long closes one."""
LONGEST_WAIT = 30.0
_LOOK = 0.05
_REST = 0.5
"""After the server has refused a connection, a pool that still has one waits this long before asking again.
"""
_NAME = "nexjob"

# The pool logs every use at INFO, and every failure to connect, which our callers report themselves.
_log = logging.getLogger("psycopg.pool")
_log.setLevel(_log.level or logging.WARNING)
_log.addFilter(lambda record: not any(a == _NAME or isinstance(a, Connection) for a in record.args or ()))


class _Failure(NamedTuple):
    began: float
    error: Exception


class _Stack(deque[Connection]):
    def popleft(self) -> Connection:
        return self.pop()


class _Pool(ConnectionPool[Connection]):
    pid = 0

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.pid = os.getpid()
        # psycopg would use its connections in turn. The one that was used last answers an eighth sooner,
        # since its server process is still in the processor's caches.
        self._pool = _Stack()

    def __del__(self) -> None:
        # It would wait for its threads, which a forked child lacks and an exiting interpreter has stopped.
        if self.pid == os.getpid() and not sys.is_finalizing():
            super().__del__()


class Connections:
    """Opens nothing until it is used. Once closed, it gives each caller a connection for that one use."""

    def __init__(self, server: Server, most: int) -> None:
        self._server = server
        self._most = most
        self._pool: _Pool | None = None
        self._lock = threading.Lock()
        self._open: list[Connection] = []
        self._failure = _Failure(-math.inf, StoreUnavailable())
        self._closed = False

    @contextmanager
    def using(self, connection: Connection) -> Iterator[Connection]:
        """Commits the work of a connection that `take` gave, and gives it back."""
        try:
            with translated_errors():
                try:
                    yield connection
                    if not connection.autocommit:
                        connection.commit()
                except errors.ReadOnlySqlTransaction:
                    self._server.distrust()
                    raise
        except BaseException:
            connection.close()
            raise
        finally:
            self.give_back(connection)

    def take(self) -> Connection:
        """If no new connection can be had, it waits for one that is in use, or else raises the reason."""
        began = time.monotonic()
        while pool := self._pool or self._start():
            with suppress(PoolTimeout, PoolClosed):
                connection = pool.getconn(_LOOK)
                connection.pool = pool
                # An idle connection has something to read only if the server has closed it.
                if self._server.is_current(connection) and not has_input(connection.pgconn):
                    return connection
                connection.close()
                self.give_back(connection)
                continue
            failure, is_late = self._failure, time.monotonic() - began > LONGEST_WAIT
            if failure.began >= began and (is_late or not self._has_any()):
                with translated_errors():
                    raise failure.error.with_traceback(None)
            if is_late:
                raise StoreUnavailable(f"PostgreSQL is busy: no connection came free in {LONGEST_WAIT:g} s.")
        with translated_errors():
            return self._server.connect()

    def give_back(self, connection: Connection) -> None:
        if connection.pool is None or connection.pgconn.transaction_status != TransactionStatus.IDLE:
            connection.close()
        if (pool := connection.pool) is not None:
            connection.pool = None
            pool.putconn(connection)

    def close(self) -> None:
        with self._lock:
            pool, self._pool, self._closed = self._pool, None, True
        if pool is not None:
            pool.close(timeout=1)

    def connect(self, *_: object, **__: object) -> Connection:
        """The pool's own thread calls this."""
        began = time.monotonic()
        if began - self._failure.began < _REST and self._has_any():
            raise self._failure.error.with_traceback(None)
        try:
            connection = self._server.connect()
        except Exception as error:
            self._failure = _Failure(began, error)
            raise
        self._open = [*(each for each in self._open if not each.closed), connection]
        return connection

    def _has_any(self) -> bool:
        return not all(each.closed for each in self._open)

    def _start(self) -> _Pool | None:
        maker: Any = self  # all that the pool asks of its `connection_class` is `connect`
        with self._lock:
            if self._pool is None and not self._closed:
                self._pool = _Pool(
                    connection_class=maker,
                    name=_NAME,
                    min_size=0,
                    max_size=self._most,
                    max_idle=IDLE_SECONDS,
                    reconnect_timeout=0,
                    num_workers=1,
                    open=True,
                )
            return self._pool
