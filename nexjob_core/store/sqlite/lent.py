"""A handler's own transaction on SQLite. It has the file's one write lock from its beginning."""

import re
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self
from weakref import WeakSet

from nexjob_core.errors import NexJobError
from nexjob_core.store.relational import state_changes
from nexjob_core.store.relational.lent import Guard, Lent, LentTransaction
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.sqlite.database import Database
from nexjob_core.store.sqlite.errors import PASSING, code_of
from nexjob_core.store.values import Transition

# The effect of these statements stays with the connection after its transaction.
_LASTING = re.compile(r"\b(?:pragma|attach|temp|temporary)\b", re.IGNORECASE)


class _RolledBack(Exception):
    pass


class _Cursor(sqlite3.Cursor):
    """Its statements run only inside the transaction. One that outlasted it would commit by itself."""

    guard: Guard

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        with self.guard(sql):
            return super().execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Self:
        with self.guard(sql):
            return super().executemany(sql, rows)

    def executescript(self, script: str, /) -> Self:
        raise NexJobError("executescript would commit the job's transaction. Use execute.")


class _OrmLent(Lent):
    create_function: Callable[..., None]


class SqliteJobTransaction(LentTransaction):
    dialect = "sqlite"

    def __init__(self, database: Database, on_commit: Callable[[Transaction], None]) -> None:
        super().__init__()
        self._database = database
        self._on_commit = on_commit
        self._opened = ExitStack()
        self._cursors: WeakSet[sqlite3.Cursor] = WeakSet()
        self._connection = self._opened.enter_context(database.write()).connection
        self._is_writers = database.turns.is_lent = True

    def orm_connection(self, *, asynchronous: bool) -> Any:
        lent = _OrmLent(self, self.guard)
        lent.create_function = self._create_function
        return lent

    def new_cursor(self, guard: Guard, *_: Any, **__: Any) -> sqlite3.Cursor:
        self._cursors.add(cursor := self._connection.cursor(_Cursor))
        cursor.guard = guard
        return cursor

    def check(self, sql: str) -> None:
        if not (self._is_writers and self._connection.in_transaction):
            raise NexJobError("This transaction has ended.")
        self._database.is_writer_spoilt |= bool(_LASTING.search(sql))

    def commit_with(self, transitions: Sequence[Transition]) -> bool:
        self._close_cursors()
        transaction = self._database.transaction(self._connection)
        if applied := all(state_changes.apply(transaction, transitions)):
            self._is_writers = False
            self._opened.close()
            self._on_commit(transaction)
        return applied

    def interrupt(self) -> None:
        if self._is_writers:  # after the commit, the connection may be running another thread's statement
            self._connection.interrupt()

    def end(self) -> None:
        with suppress(_RolledBack), self._opened:
            self._close_cursors()
            raise _RolledBack

    def is_outage(self, error: BaseException) -> bool:
        """A call of the store that finds the file locked is no outage: this transaction has the lock."""
        return isinstance(error, sqlite3.Error) and code_of(error) in PASSING

    def _create_function(self, name: str, *args: Any, **kwargs: Any) -> None:
        """SQLAlchemy defines the same few for each job. Doing so again would expire every statement."""
        with self.guard(""):
            if name not in self._database.writers_functions:
                self._connection.create_function(name, *args, **kwargs)
                self._database.writers_functions.add(name)

    def _close_cursors(self) -> None:
        """One with unread rows would keep its snapshot, and the connection could not write again."""
        while self._cursors:
            with suppress(sqlite3.Error, KeyError):
                self._cursors.pop().close()
