"""A handler's own transaction, which commits with its job's success."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.errors import DeadlockDetected, InvalidSqlStatementName, SerializationFailure
from psycopg.pq import ConnStatus, TransactionStatus

from nexjob_core.errors import STORE_ERRORS, ConfigError, NexJobError, StoreUnavailable
from nexjob_core.store.clock import Clock
from nexjob_core.store.postgres.connection import Row, Watched
from nexjob_core.store.postgres.connections import Connections
from nexjob_core.store.postgres.errors import translated_errors
from nexjob_core.store.postgres.queries import QUERIES
from nexjob_core.store.postgres.server import Server
from nexjob_core.store.postgres.silence import Wait
from nexjob_core.store.postgres.writes import Write
from nexjob_core.store.values import Transition
from nexjob_core.support.backoff import tries

T = TypeVar("T")

# A full disk, a server that is out of memory or is shutting down, and a fault of its own I/O.
_OUTAGE_CODES = ("53", "57P", "58")
_LEASE_REVOKED, _REFUSED = "NJ003", "NJ004"
_NOT_YOURS = "A job's transaction commits with its success, and rolls back if it raises. Do neither yourself."


class _Lent(Watched):
    """A second object over our connection, so that what the handler sets on it ends with the job."""

    on_use: Callable[[], None]

    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        self.on_use()
        return super().wait(gen, *args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __del__(self, *_: object) -> None:
        pass

    def commit(self) -> None:
        raise NexJobError(_NOT_YOURS)

    rollback = close = commit


class _AsyncLent(psycopg.AsyncConnection[Any]):
    waiting: Wait
    on_use: Callable[[], None]

    async def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        self.on_use()
        return await super().wait(self.waiting.timing(gen), *args, **kwargs)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    def __del__(self, *_: object) -> None:
        pass

    async def commit(self) -> None:
        raise NexJobError(_NOT_YOURS)

    rollback = close = commit


class _Ended:
    def __getattr__(self, name: str) -> Any:
        raise NexJobError("This transaction has ended with its job.")


class PostgresTransaction:
    dialect, uses = "postgresql", 0

    def __init__(
        self,
        server: Server,
        connections: Connections,
        clock: Clock,
        on_written: Callable[[Write, Row], object],
    ) -> None:
        self._server = server
        self._connections = connections
        self._clock = clock
        self._on_written = on_written
        self._lent: list[_Lent | _AsyncLent] = []
        self._has_ended = False
        self._connection = connections.take()
        try:
            with translated_errors():
                (read_only,) = self._connection.script(QUERIES["begin_for_handler"])
            if read_only == b"on":
                server.distrust()
                raise StoreUnavailable("PostgreSQL is unavailable: the server is read-only.")
        except BaseException:
            connections.give_back(self._connection)
            raise

    def connection(self, *, asynchronous: bool) -> Any:
        lent = self.orm_connection(asynchronous=asynchronous)
        lent.on_use = self._count_use
        return lent

    def orm_connection(self, *, asynchronous: bool) -> Any:
        lent = (_AsyncLent if asynchronous else _Lent)(self._connection.pgconn)
        lent.prepare_threshold = None  # its statements' names would clash with ours
        lent.waiting, lent.on_use = self._connection.waiting, lambda: None
        self._lent.append(lent)
        return lent

    def commit(self, transitions: Sequence[Transition]) -> bool:
        try:
            self._take_back()
            self._check_handlers_work()
            with translated_errors():
                return self._commit_with(transitions)
        except psycopg.Error as error:
            if self.is_outage(error):
                raise StoreUnavailable(f"PostgreSQL is unavailable: {error}") from None
            raise
        finally:
            self.rollback()

    def rollback(self) -> None:
        self._take_back()
        if self._has_ended:
            return
        connection, is_clean = self._connection, False
        try:
            with suppress(psycopg.Error):
                if connection.pgconn.transaction_status != TransactionStatus.ACTIVE:
                    has_prepared, _ = connection.script(self._named("roll_back"))
                    is_clean = has_prepared == b"f"
        finally:
            self._give_back(is_clean=is_clean)

    def abort(self) -> None:
        """The handler's thread may be inside libpq, so the connection is ended from the outside."""
        self._take_back()
        self._connection.waiting.cut_off()
        self._server.end_session(self._connection.waiting)
        # The pool is given a closed connection, and the real one is freed when the handler lets go of it.
        self._connection.pgconn = pq.PGconn.connect_start(b"malformed")
        self._connections.give_back(self._connection)

    def is_outage(self, error: BaseException) -> bool:
        if self._connection.pgconn.status != ConnStatus.OK or issubclass(type(error), STORE_ERRORS):
            return True
        return isinstance(error, psycopg.Error) and (error.sqlstate or "").startswith(_OUTAGE_CODES)

    def _count_use(self) -> None:
        self.uses += 1

    def _check_handlers_work(self) -> None:
        pgconn = self._connection.pgconn
        if pgconn.status != ConnStatus.OK:
            raise StoreUnavailable("PostgreSQL is unavailable: the transaction has lost its connection.")
        if pgconn.transaction_status != TransactionStatus.INTRANS:
            raise NexJobError("The job returned, but its transaction had failed or ended. Raise instead.")
        if self._connection.script(self._named("before_result")) != [b"read committed", b"off"]:
            raise ConfigError(
                "A job's transaction must stay READ WRITE, at the isolation level READ COMMITTED."
            )

    def _commit_with(self, transitions: Sequence[Transition]) -> bool:
        """The result goes in one round trip with the commit.

        So a process that freezes has no lock of ours.
        """
        connection, lost = self._connection, set[int]()
        for _ in tries():
            write = Write(transitions, lost=lost)
            try:
                (written,), _, ((has_prepared, _),) = connection.calls(
                    write.call(self._clock.offset, is_jobs_own=True),
                    (b"commit", ()),
                    (QUERIES["end_session_locks"], ()),
                )
            except (SerializationFailure, DeadlockDetected):
                if connection.pgconn.transaction_status != TransactionStatus.INERROR:
                    raise
            except InvalidSqlStatementName:  # a handler has run DEALLOCATE ALL
                connection.prepared = None
            except psycopg.Error as error:
                if error.sqlstate == _REFUSED:
                    return False
                if error.sqlstate != _LEASE_REVOKED:
                    raise
                lost = {transition.claim_token for transition in transitions}
            else:
                self._give_back(is_clean=not has_prepared)
                self._on_written(write, written)
                return True
            connection.script(b"rollback to nexjob_result")
        raise StoreUnavailable("PostgreSQL is busy: other transactions keep changing the same jobs.")

    def _give_back(self, *, is_clean: bool) -> None:
        """A connection that is not as it was before the handler is closed."""
        self._has_ended = True
        if not is_clean:
            self._connection.close()
        self._connections.give_back(self._connection)

    def _named(self, query: str) -> bytes:
        return QUERIES[query].replace(b"<name>", self._connection.quoted_name)

    def _take_back(self) -> None:
        """A handler that kept the connection must not write into the next job's transaction."""
        while self._lent:
            self._lent.pop().pgconn = cast(Any, _Ended())
