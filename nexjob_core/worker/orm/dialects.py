"""SQLAlchemy's own dialects, changed to run on a connection whose transaction is not theirs to end."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.dialects.mssql.pymssql import MSDialect_pymssql
from sqlalchemy.dialects.mysql.pymysql import MySQLDialect_pymysql
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg, PGDialectAsync_psycopg
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite
from sqlalchemy.engine.default import DefaultDialect

from nexjob_core.errors import ConfigError
from nexjob_core.store import JobTransaction
from nexjob_core.worker.orm.savepoint import Savepoint, Syntax
from nexjob_core.worker.orm.threaded import ThreadedConnection, with_buffered_streams

CLASSES = {"postgresql": "Postgres", "sqlite": "Sqlite", "mysql": "MySql", "mssql": "SqlServer"}
"""By `JobTransaction.dialect`. Each has a twin for `asession`, whose name starts with Async."""
SAVEPOINT = "nexjob_savepoint"
"""The key of a connection's `Savepoint` in its `info`."""


def savepoint_of(connection: Any) -> Savepoint:
    savepoint: Savepoint = connection.info[SAVEPOINT]
    return savepoint


class InJob(DefaultDialect):
    savepoint_syntax = Syntax()

    def borrow(self, transaction: JobTransaction, parameters: dict[str, Any]) -> Any:
        """Takes the place of `connect`."""
        return transaction.orm_connection(asynchronous=False)

    def do_begin(self, dbapi_connection: Any) -> None:
        savepoint_of(dbapi_connection).begin(dbapi_connection)

    def do_commit(self, dbapi_connection: Any) -> None:
        savepoint_of(dbapi_connection).release(dbapi_connection)

    def do_rollback(self, dbapi_connection: Any) -> None:
        # An engine's first connection also rolls back, with no `begin` and on a stand-in that has no `info`.
        with suppress(NotImplementedError):
            savepoint_of(dbapi_connection).roll_back(dbapi_connection)

    def do_rollback_to_savepoint(self, connection: Connection, name: str) -> None:
        roll_back: Callable[[Connection, str], None] = super().do_rollback_to_savepoint
        savepoint_of(connection).undo(lambda: roll_back(connection, name))

    def do_close(self, dbapi_connection: Any) -> None:
        pass

    do_terminate = do_close

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        raise ConfigError(f"A job's transaction has already begun, so its session cannot be at {level}.")


class OnThreads(InJob):
    """Makes a synchronous driver's dialect asynchronous. No other driver can take over its connection."""

    is_async = True
    supports_server_side_cursors = True  # `stream` insists on one

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.execution_ctx_cls = with_buffered_streams(self.execution_ctx_cls)

    def borrow(self, transaction: JobTransaction, parameters: dict[str, Any]) -> Any:
        return ThreadedConnection(super().borrow(transaction, parameters))


class Postgres(InJob, PGDialect_psycopg):
    supports_statement_cache = True  # SQLAlchemy wants each class to say so itself

    def borrow(self, transaction: JobTransaction, parameters: dict[str, Any]) -> Any:
        from psycopg.adapt import AdaptersMap

        lent = transaction.orm_connection(asynchronous=self.is_async)
        # As psycopg's `connect` does. The context has hstore, and the engine's functions for JSON.
        lent._adapters = AdaptersMap(parameters["context"].adapters)
        return lent


class AsyncPostgres(Postgres, PGDialectAsync_psycopg):
    supports_statement_cache = True

    def borrow(self, transaction: JobTransaction, parameters: dict[str, Any]) -> Any:
        lent = super().borrow(transaction, parameters)

        async def connect() -> Any:
            return lent

        return self.loaded_dbapi.connect(async_creator_fn=connect)


class Sqlite(InJob, SQLiteDialect_pysqlite):
    supports_statement_cache = True


class AsyncSqlite(OnThreads, Sqlite):
    supports_statement_cache = True


class MySql(InJob, MySQLDialect_pymysql):
    supports_statement_cache = True
    supports_server_side_cursors = False  # PyMySQL drops the unread rows of one at the next statement

    def on_connect(self) -> Any:
        """The transaction has set the character set."""

    def _detect_charset(self, connection: Connection) -> str:
        return "utf8mb4"


class AsyncMySql(OnThreads, MySql):
    supports_statement_cache = True


class SqlServer(InJob, MSDialect_pymssql):
    supports_statement_cache = True
    savepoint_syntax = Syntax("save transaction", "rollback transaction", None)

    def _get_server_version_info(self, connection: Connection) -> Any:
        """SQLAlchemy's own way fails on Babelfish, which the store is tested on."""
        version = connection.exec_driver_sql("select cast(serverproperty('ProductVersion') as varchar(32))")
        return tuple(map(int, version.scalar_one().split(".")))

    def get_isolation_level(self, dbapi_connection: Any) -> Any:
        """SQLAlchemy's query for this may fail, and an error can end the job's transaction."""
        return "READ COMMITTED"

    def _setup_supports_comments(self, connection: Connection) -> None:
        """So may its query for this."""


class AsyncSqlServer(OnThreads, SqlServer):
    supports_statement_cache = True
