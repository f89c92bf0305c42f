"""What the relational store asks of SQL Server."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from nexjob_core.errors import ConfigError
from nexjob_core.store.clock import Clock
from nexjob_core.store.relational import schema
from nexjob_core.store.relational.server.address import parse_address
from nexjob_core.store.relational.server.store import SLOW, ServerStore
from nexjob_core.store.sql import read_migrations
from nexjob_core.store.sqlserver.connection import Session, SqlServerConnection
from nexjob_core.store.sqlserver.lent import SqlServerJobTransaction
from nexjob_core.store.sqlserver.transaction import STATEMENTS, SqlServerTransaction

_ENCRYPTIONS = ("require", "strict", "off")


class SqlServerStore(ServerStore):
    statements, migrations = STATEMENTS, read_migrations(Path(__file__).with_name("migrations"))
    transaction_class = SqlServerTransaction

    def __init__(self, url: str, clock: Clock, password: Callable[[], str] | None = None) -> None:
        address = parse_address(url, "mssql", 1433, ["encryption"])
        if (encryption := address.options.get("encryption", "require")) not in _ENCRYPTIONS:
            raise ConfigError(f"encryption must be one of {', '.join(_ENCRYPTIONS)}.")
        super().__init__(clock)
        self._password = password or (lambda: address.password)
        self._options = {"server": address.host, "port": str(address.port), "database": address.database}
        self._options |= {"user": address.user, "encryption": encryption, "appname": f"nexjob {self.session}"}

    def connect(self) -> SqlServerConnection:
        return SqlServerConnection(self._options | {"password": self._password()}, min(self.patience, 10))

    def upgrade(self) -> None:
        with closing(self.connect()) as connection:  # which rolls back after an error
            transaction = self.new_transaction(lambda statements: connection.run(statements, SLOW))
            transaction.change("begin_write", patience=int(SLOW))
            transaction.change("lock_schema", patience=600)
            for statement in schema.statements_of(schema.missing_sql(transaction, self.migrations)):
                transaction.hold_back(statement)
            transaction.commit()

    def staging_statement(self, prefix: str, value: bytes) -> tuple[str, dict[str, object]]:
        """pymssql would send `bytes` as text."""
        sql, values = super().staging_statement(prefix, value)
        return sql, values | {"prefix": bytearray(prefix.encode()), "value": bytearray(value)}

    def begin(self) -> SqlServerJobTransaction:
        return SqlServerJobTransaction(self, self._end_sessions)

    def evict(self, session: str) -> None:
        self._end_sessions(lambda each: each.program == f"nexjob {session}")

    def _end_sessions(self, is_wanted: Callable[[Session], bool]) -> None:
        with closing(self.connect()) as connection:
            connection.end_sessions(is_wanted)
