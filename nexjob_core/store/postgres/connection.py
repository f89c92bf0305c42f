"""One connection, and a short way through it for the statements that run all the time."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import psycopg
from psycopg import abc, adapt, generators
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from nexjob_core.store.postgres.queries import FREQUENT, QUERIES, SEARCHES

Row = tuple[Any, ...]

_DONE = (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)


class Connection(psycopg.Connection[Row]):
    prepared: set[str] | None = None
    """The names of its prepared statements, or None if it must have none."""

    def call(self, name: str, arguments: Sequence[object]) -> list[Row]:
        """Runs a statement of frequent.sql. Bytes go in binary form, and any other argument as text.

        `execute` costs five times as much, and gives up the GIL several times, for a busy handler to keep.
        """
        pgconn = self.pgconn
        if not self.autocommit and pgconn.transaction_status == TransactionStatus.IDLE:
            self._run(pgconn.exec_, pgconn.send_query, QUERIES["begin"])
        formats = [isinstance(each, bytes) for each in arguments]
        values: list[Any] = [
            each if each is None or isinstance(each, bytes) else str(each).encode() for each in arguments
        ]
        if self.prepared is None:
            sent = (FREQUENT[name], values, None, formats, Format.BINARY)
            result = self._run(pgconn.exec_params, pgconn.send_query_params, *sent)
        else:
            statement = f"nexjob_{name}".encode()
            if name not in self.prepared:
                self._run(pgconn.prepare, pgconn.send_prepare, statement, FREQUENT[name])
                self.prepared.add(name)
            result = self._run(
                pgconn.exec_prepared, pgconn.send_query_prepared, statement, values, formats, Format.BINARY
            )
        while pgconn.notifies():  # PgBouncer passes some astray, and libpq would hoard them
            pass
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)  # or an idle connection would keep the bodies
        return rows

    def search(self, name: str, arguments: Sequence[object] | Mapping[str, object]) -> list[Row]:
        """Runs a statement of search.sql."""
        with self.pipeline():  # one transaction, even behind PgBouncer
            self.execute(QUERIES["before_search"])
            return self.execute(SEARCHES[name], arguments, binary=True).fetchall()

    @cached_property
    def _loader(self) -> abc.Transformer:
        return adapt.Transformer(self.adapters)

    def _run(
        self, blocking: Callable[..., PGresult], send: Callable[..., None], *arguments: object
    ) -> PGresult:
        if threading.current_thread() is threading.main_thread():  # which must stay able to heed Ctrl-C
            send(*arguments)
            result: PGresult = self.wait(generators.execute(self.pgconn))[0]
        else:
            result = blocking(*arguments)
        if result.status in _DONE:
            return result
        error = error_from_result(result)
        # With no code, it is libpq's own: the connection has broken.
        raise error if error.sqlstate else psycopg.OperationalError(result.get_error_message())
