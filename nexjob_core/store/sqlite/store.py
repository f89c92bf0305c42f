"""What the relational store asks of SQLite."""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from nexjob_core.errors import OutdatedSchema
from nexjob_core.store.clock import Clock
from nexjob_core.store.protocol import Listener
from nexjob_core.store.relational import schema
from nexjob_core.store.relational.listener import PollingListener, notify_in_process
from nexjob_core.store.relational.store import RelationalStore
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.sql import read_migrations
from nexjob_core.store.sqlite.database import Database, path_of
from nexjob_core.store.sqlite.lent import SqliteJobTransaction
from nexjob_core.store.sqlite.transaction import STATEMENTS

POLL = 0.05


class SqliteStore(RelationalStore):
    most_writers = 1
    statements, migrations = STATEMENTS, read_migrations(Path(__file__).with_name("migrations"))

    def __init__(self, url: str, clock: Clock) -> None:
        super().__init__(clock)
        self._database = Database(path_of(url), clock)
        self.durable = self.has_log = self._database.path is not None

    def prepare_writer(self, prepare: Callable[[sqlite3.Connection], None]) -> None:
        """Before first use: `prepare` is to set up each connection that a job's transaction may get."""
        self._database.prepare_writer = prepare

    def reading(self, *, is_slow: bool = False) -> AbstractContextManager[Transaction]:
        return self._database.read()

    def writing(self) -> AbstractContextManager[Transaction]:
        return self._database.write()

    def upgrade(self) -> None:
        with self._database.write() as transaction:
            is_released = schema.stored_version(transaction)[0] == 1
            # Such a process could not record the job that it is running, which would then run twice.
            if is_released and (running := transaction.column("earlier_processes")):
                raise OutdatedSchema(
                    f"Processes of an earlier release are using this store: {', '.join(running)}. "
                    "Stop them, and then migrate."
                )
            # `executescript` would commit first, and so give up the lock under which the version was read.
            for statement in schema.statements_of(schema.missing_sql(transaction, self.migrations)):
                transaction.connection.execute(statement)

    def migration_sql(self) -> str:
        missing = super().migration_sql()
        return f"begin immediate;\n\n{missing}\ncommit;\n" if missing else ""

    def begin(self) -> SqliteJobTransaction:
        return SqliteJobTransaction(self._database, self.announce)

    def notify(self, app: str) -> None:
        notify_in_process((self._database.path or self, app))  # so store objects on one file hear each other

    def listen(self, app: str) -> Listener:
        """Any commit to the file counts as a notification."""
        return PollingListener(self._database.data_version, POLL, (self._database.path or self, app))

    def evict(self, session: str) -> None:
        """Only a process itself can give up its lock on the file."""

    def close(self) -> None:
        self._database.close()
