"""One session of SQL Server."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pymssql

from nexjob_core.errors import ConfigError, StoreRefused, StoreUnavailable
from nexjob_core.store.relational.server.connections import Connection, in_batches
from nexjob_core.store.relational.server.text import decoded
from nexjob_core.store.relational.transaction import BINARY_COLUMNS, Row
from nexjob_core.store.sqlserver.errors import LockIsHeld, check_settings, translated_errors
from nexjob_core.store.sqlserver.transaction import MARK, STATEMENTS, render

# XACT_ABORT alone would go on to the commit after a statement that fails to compile.
BATCH = "begin try\n{};\nend try begin catch if @@trancount > 0 rollback transaction; throw; end catch"
_LARGEST_BATCH = 65_000 * 4096 // 2  # the server takes 65,536 packets of UTF-16


class Session(NamedTuple):
    id: int
    program: str
    context: bytes | None
    silent_for: int

    def is_frozen_with_a_lock(self) -> bool:
        before, _, patience = (self.context or b"").rstrip(b"\0").partition(MARK.encode())
        return not before and patience.isdigit() and self.silent_for >= int(patience)


class SqlServerConnection(Connection):
    def __init__(self, options: dict[str, Any], timeout: int) -> None:
        with translated_errors():
            self.driver: Any = pymssql.connect(
                **options, login_timeout=timeout, autocommit=True, conn_properties=STATEMENTS.texts["session"]
            )
        self._timeout = timeout
        try:
            ((self.id,),), (settings,) = self.run(["select @@spid", STATEMENTS.texts["settings"]], timeout)
            check_settings(*settings)
        except BaseException:
            self.close()
            raise

    def run(self, statements: Sequence[str], timeout: float) -> list[list[Row]]:
        if (size := max(map(len, statements))) > _LARGEST_BATCH:
            raise ConfigError(f"A value of about {size // 2:,} bytes is too large for SQL Server.")
        try:
            with translated_errors():
                self.driver._conn.query_timeout = math.ceil(timeout)
                return [rows for batch in in_batches(statements, 2**22) for rows in self._send(batch)]
        except LockIsHeld as error:
            # The server never ends an idle transaction, so that falls to whoever has waited for it.
            try:
                self.end_sessions(Session.is_frozen_with_a_lock)
            except StoreRefused as refusal:
                raise StoreUnavailable(f"{error} {refusal}") from None
            raise

    def end_sessions(self, is_wanted: Callable[[Session], bool]) -> None:
        """It chooses among the store's sessions in this database. No transaction may be open."""
        queries = [STATEMENTS.texts[name] for name in ("may_end_sessions", "sessions", "requests")]
        ((may_end,),), rows, *requests = self.run(queries, self._timeout)
        if not may_end:
            raise StoreRefused(
                "To cut off a frozen process, the store's login needs VIEW SERVER STATE and ALTER ANY "
                "CONNECTION, or on Azure SQL Database, VIEW DATABASE STATE and KILL DATABASE CONNECTION."
            )
        marks = dict[int, bytes](*requests)
        sessions = [Session(id, program, marks.get(id, mark), silence) for id, program, mark, silence in rows]
        for session in filter(is_wanted, sessions):
            with suppress(pymssql.Error):  # it has ended by itself
                self.run([render(STATEMENTS.get("end_session", ()).sql, [session.id] * 2)], self._timeout)

    def close(self) -> None:
        self.is_open = False
        with suppress(pymssql.Error):
            self.driver.close()

    def _send(self, batch: list[str]) -> Iterator[list[Row]]:
        """An error shows only once the results before it have been read."""
        (cursor := self.driver.cursor()).execute(BATCH.format(";\n".join(batch)))
        while True:
            if description := cursor.description:
                texts = [
                    kind == pymssql.BINARY and name not in BINARY_COLUMNS for name, kind, *_ in description
                ]
                yield decoded(cursor.fetchall(), texts)
            if not cursor.nextset():
                return
