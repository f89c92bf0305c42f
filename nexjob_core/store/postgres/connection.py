"""One connection, with a fast path for the statements that run all the time."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import psycopg
from psycopg import abc, adapt, generators
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg_pool import ConnectionPool

from nexjob_core.store.postgres.queries import QUERIES, Call
from nexjob_core.store.postgres.silence import Wait

T = TypeVar("T")
Row = tuple[Any, ...]

_DONE = (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)
_SLOW_TO_SEND = 256 * 1024


class Watched(psycopg.Connection[Row]):
    """A connection that tells the watchdog how long it has been waiting."""

    waiting: Wait

    def wait(self, gen: abc.PQGen[T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self.waiting.timing(gen), *args, **kwargs)


class Connection(Watched):
    generation = 0
    quoted_name = b""
    """Its `application_name`, as a SQL literal."""
    pool: "ConnectionPool[Connection] | None" = None
    """The pool to give it back to, while it is in use."""
    prepared: dict[bytes, bytes] | None = None
    """Its prepared statements, each with its name, or None if it must have none."""

    def call(self, call: Call) -> list[Row]:
        """Runs a statement through libpq.

        Bytes go in binary form, and any other argument as text. psycopg's `execute` costs five times as much.
        It also gives up the GIL several times, and a busy handler may keep the GIL each time.
        """
        blocking, send, request, size = self._request(*call)
        return self._rows(self._run(blocking, send, *request, is_large=size > _SLOW_TO_SEND))

    def calls(self, *calls: Call) -> list[list[Row]]:
        """Runs several in one round trip and one transaction. An error skips those after it."""
        pgconn, requests = self.pgconn, [self._request(*call) for call in calls]

        # The annotation is quoted, or Python would build it again for each call.
        def exchange() -> "abc.PQGen[list[PGresult]]":
            yield from generators.send(pgconn)
            results: list[PGresult] = []
            while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
                if pgconn.status != ConnStatus.OK:
                    raise psycopg.OperationalError(pgconn.get_error_message())
                results += yield from generators.fetch_many(pgconn)
            return results[:-1]

        pgconn.enter_pipeline_mode()
        for _, send, request, _ in requests:
            send(*request)
        pgconn.pipeline_sync()
        results = self.wait(exchange())
        pgconn.exit_pipeline_mode()
        return [self._rows(_checked(result)) for result in results]

    def script(self, statements: bytes) -> list[bytes | None]:
        """Runs statements that take no arguments, in one round trip. Returns the last one's first row."""
        result = self._run(self.pgconn.exec_, self.pgconn.send_query, statements)
        return [result.get_value(0, column) for column in range(result.nfields if result.ntuples else 0)]

    def search(
        self, statement: bytes, arguments: Sequence[object] | Mapping[str, object] | None
    ) -> list[Row]:
        """Runs a statement that names our tables without their schema."""
        with self.pipeline():  # one transaction, even behind PgBouncer
            self.execute(QUERIES["before_search"])
            return self.execute(statement, arguments, binary=True).fetchall()

    @cached_property
    def _loader(self) -> abc.Transformer:
        return adapt.Transformer(self.adapters)

    def _request(
        self, statement: bytes, arguments: Sequence[object]
    ) -> tuple[Callable[..., PGresult], Callable[..., None], tuple[object, ...], int]:
        """libpq's functions to run a statement and to only send it, their arguments, and their size."""
        pgconn = self.pgconn
        if not self.autocommit and pgconn.transaction_status == TransactionStatus.IDLE:
            self.script(QUERIES["begin"])
        formats = [isinstance(each, bytes) for each in arguments]
        values: list[Any] = [
            each if each is None or isinstance(each, bytes) else str(each).encode() for each in arguments
        ]
        size = sum(map(len, filter(None, values)))
        if self.prepared is None:
            request = (statement, values, None, formats, Format.BINARY)
            return pgconn.exec_params, pgconn.send_query_params, request, size
        if (name := self.prepared.get(statement)) is None:
            name = b"nexjob_%d" % len(self.prepared)
            self._run(pgconn.prepare, pgconn.send_prepare, name, statement)
            self.prepared[statement] = name
        return pgconn.exec_prepared, pgconn.send_query_prepared, (name, values, formats, Format.BINARY), size

    def _rows(self, result: PGresult) -> list[Row]:
        # PgBouncer may pass on other clients' notifications, and libpq would keep them all.
        while self.pgconn.notifies():
            pass
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)  # or an idle connection would keep the bodies
        return rows

    def _run(
        self,
        blocking: Callable[..., PGresult],
        send: Callable[..., None],
        *arguments: object,
        is_large: bool = False,
    ) -> PGresult:
        # A blocking call cannot be interrupted by Ctrl-C, nor show the watchdog that a long upload is moving.
        if is_large or threading.current_thread() is threading.main_thread():
            send(*arguments)
            result: PGresult = self.wait(generators.execute(self.pgconn))[-1]
        else:
            self.waiting.since = time.monotonic()
            try:
                result = blocking(*arguments)
            finally:
                self.waiting.since = math.inf
        return _checked(result)


def _checked(result: PGresult) -> PGresult:
    if result.status in _DONE:
        return result
    error = error_from_result(result)
    # With no code, it is libpq's own: the connection has broken.
    raise error if error.sqlstate else psycopg.OperationalError(result.get_error_message())
