"""A handler's own transaction on SQL Server."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nexjob_core.errors import NexJobError
from nexjob_core.store.relational.lent import NOT_YOURS, Guard
from nexjob_core.store.relational.server import ServerJobTransaction, ServerStore, ServerTransaction
from nexjob_core.store.relational.server.lent import GuardedCursor
from nexjob_core.store.sqlserver.connection import Session
from nexjob_core.store.sqlserver.errors import FULL, LOST, report_of

_NOT_CODE = re.compile(r"""'[^']*'|"[^"]*"|\[[^]]*]|--[^\n]*|/\*.*?\*/|%\(\w+\)s""", re.DOTALL)
# Statements need no separator, so these are looked for anywhere. Rolling back to a savepoint is allowed.
_LEAVES = re.compile(
    r"(?<![\w@#$])(?:commit|rollback(?!\s+tran(?:saction)?[ \t]+[\w@])|use(?!\s+(?:hint|plan)\b)"
    r"|implicit_transactions)(?![\w@#$])",
    re.IGNORECASE,
)


class SqlServerJobTransaction(ServerJobTransaction):
    dialect = "mssql"

    def __init__(self, store: ServerStore, end_sessions: Callable[[Callable[[Session], bool]], None]) -> None:
        self._end_sessions = end_sessions
        super().__init__(store)

    def hand_over(self, transaction: ServerTransaction) -> None:
        transaction.change("begin_for_job")
        transaction.flush()
        self.lent.driver._conn.query_timeout = 0  # the job's own timeout applies

    def take_over(self, transaction: ServerTransaction) -> None:
        if not transaction.value("is_whole"):
            raise NexJobError("The job returned, but its transaction had ended. Raise instead.")
        transaction.change("session")
        transaction.change("resume_for_store", patience=transaction.patience)

    def reset(self) -> None:
        """The driver cannot reset a session, so only closing it drops all that the handler has set."""
        self.store.new_transaction(lambda sql: self.lent.run(sql, self.store.patience)).roll_back()
        self.lent.close()

    def new_cursor(self, guard: Guard, *args: Any, **kwargs: Any) -> GuardedCursor:
        return GuardedCursor(self.lent.driver.cursor(*args, **kwargs), guard)

    def check(self, sql: str) -> None:
        if found := _LEAVES.search(_NOT_CODE.sub(lambda text: " x " * (text[0][0] in '["'), sql)):
            raise NexJobError(f"A job cannot run {found[0].upper()} in its transaction. {NOT_YOURS}")

    def interrupt(self) -> None:
        if (lent := self.lent) is not None and lent.is_open:
            lent.is_open = False
            with suppress(NexJobError):  # the statement then runs to its end
                self._end_sessions(lambda session: session.id == lent.id)

    def is_servers_trouble(self, error: BaseException) -> bool:
        return report_of(error)[0] in LOST | FULL
