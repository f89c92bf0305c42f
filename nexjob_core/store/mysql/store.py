"""What the relational store asks of MySQL."""

from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import pymysql

from nexjob_core.errors import StoreUnavailable
from nexjob_core.store.clock import Clock
from nexjob_core.store.mysql.address import connect_options
from nexjob_core.store.mysql.connection import MySqlConnection
from nexjob_core.store.mysql.lent import MySqlJobTransaction
from nexjob_core.store.mysql.transaction import STATEMENTS, MySqlTransaction
from nexjob_core.store.relational import schema
from nexjob_core.store.relational.server.store import SLOW, ServerStore
from nexjob_core.store.sql import read_migrations

_NAMES_AT_ONCE = 256


class MySqlStore(ServerStore):
    statements, migrations = STATEMENTS, read_migrations(Path(__file__).with_name("migrations"))
    transaction_class = MySqlTransaction

    def __init__(self, url: str, clock: Clock, password: Callable[[], str] | None = None) -> None:
        connect_options(url, has_token=False)  # so that a mistake shows now
        self._url, self._password = url, password
        super().__init__(clock)

    def connect(self) -> MySqlConnection:
        options, needs_tls = connect_options(self._url, has_token=self._password is not None)
        login = {"password": self._password().encode()} if self._password else {}
        return MySqlConnection(options | login, needs_tls, min(self.patience, 10), self._is_at_work)

    def connect_for_job(self) -> MySqlConnection:
        (connection := self.connect()).reset()  # so that its first job has the server's settings too
        return connection

    def upgrade(self) -> None:
        with closing(self.connect()) as connection:  # which also frees the lock
            transaction = self.new_transaction(lambda statements: connection.run(statements, SLOW))
            transaction.change("begin_write", patience=self.patience)  # so that a frozen process is cut off
            if not transaction.value("lock_schema", seconds=60):
                raise StoreUnavailable("MySQL is busy: another process is still migrating the store.")
            for statement in schema.statements_of(schema.missing_sql(transaction, self.migrations)):
                transaction.hold_back(statement.encode())
            transaction.commit()

    def begin(self) -> MySqlJobTransaction:
        return MySqlJobTransaction(self, self._end_sessions)

    def staging_statement(self, prefix: str, value: bytes) -> tuple[str, dict[str, object]]:
        sql, values = super().staging_statement(prefix, value)
        return sql, values | {"value": value.hex()}  # some drivers send bytes as text, or cannot send them

    def evict(self, session: str) -> None:
        """Only jobs' transactions need it. The server ends the store's own by itself."""
        with self.reading() as transaction:
            holders = f"select {', '.join(['is_used_lock(?)'] * _NAMES_AT_ONCE)}"
            found: list[int] = []
            for first in count(0, _NAMES_AT_ONCE):
                names = [f"nexjob {session} {number}" for number in range(first, first + _NAMES_AT_ONCE)]
                if not (sessions := list(filter(None, transaction.query(holders, names)()[0]))):
                    break
                found += sessions
        self._end_sessions(found)

    def _is_at_work(self, session: int, server: int) -> bool:
        """If not, it ends the session, which may be a job's and have locks."""
        with closing(self.connect()) as connection:
            transaction = self.new_transaction(lambda statements: connection.run(statements, 1))
            states = [row[4:6] for row in transaction.rows("sessions") if row[0] == session]
            if not states or connection.identity[1] != server:
                return False
            if is_idle := states[0][0] == "Sleep" and states[0][1] >= 2:  # or its reply may be on the way
                with suppress(pymysql.Error):  # it has ended by itself
                    connection.run([b"kill %d" % session], 1)
            return not is_idle

    def _end_sessions(self, sessions: Iterable[int]) -> None:
        for session in sessions:
            with suppress(pymysql.Error), self.reading() as transaction:  # it has ended by itself
                transaction.command("kill ?", [session])
