"""A handler's own transaction on MySQL."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import pymysql

from nexjob_core.errors import NexJobError
from nexjob_core.store.mysql.errors import FULL, LOST, code_of
from nexjob_core.store.relational.lent import Guard
from nexjob_core.store.relational.server import (
    ServerJobTransaction,
    ServerStore,
    ServerTransaction,
)
from nexjob_core.store.relational.server.lent import GuardedCursor
from nexjob_core.store.values import Transition

_NO_SAVEPOINT = 1305
# MySQL commits before most statements that are not about rows, so only those known to be harmless may run.
# USE and SET ROLE commit nothing, but a reset would not undo them.
_STAYS_INSIDE = re.compile(
    r"""(?:\s|\(|/\*(?!M?!).*?\*/|(?:--\s|\#)[^\n]*)*+
    (?:$|(?:select|insert|update|delete|replace|with|values|table|call|do|show|explain|desc|describe|savepoint
        |release|rollback\s+(?:work\s+)?to|(?:create|drop)\s+temporary
        |set(?!\s+(?:password|role|default|statement)\b|.*\bautocommit\b))\b)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


class MySqlJobTransaction(ServerJobTransaction):
    dialect = "mysql"

    def __init__(self, store: ServerStore, end_sessions: Callable[[list[int]], None]) -> None:
        self._end_sessions = end_sessions
        super().__init__(store)

    def hand_over(self, transaction: ServerTransaction) -> None:
        transaction.change("begin_for_job", name=f"nexjob {self.store.session} {self.number}")
        transaction.flush()
        self.lent.allow_several_statements(False)  # or SQL that was injected could add one of its own
        self.lent.set_timeout(None)

    def take_over(self, transaction: ServerTransaction) -> None:
        self.lent.set_timeout(transaction.patience)
        self.lent.allow_several_statements(True)
        transaction.change("resume_for_store", patience=transaction.patience)
        transaction.change("session")

    def commit_with(self, transitions: Sequence[Transition]) -> bool:
        try:
            return super().commit_with(transitions)
        except pymysql.Error as error:
            if code_of(error) == _NO_SAVEPOINT:
                raise NexJobError("The job returned, but its transaction had ended. Raise instead.") from None
            raise

    def reset(self) -> None:
        self.lent.set_timeout(self.store.patience)
        self.lent.reset()
        self.lent.allow_several_statements(True)

    def new_cursor(self, guard: Guard, *args: Any, **kwargs: Any) -> GuardedCursor:
        cursor = self.lent.driver.cursor(*args, **kwargs)
        return GuardedCursor(cursor, guard, is_buffered=not isinstance(cursor, pymysql.cursors.SSCursor))

    def check(self, sql: str) -> None:
        if not _STAYS_INSIDE.match(sql):
            raise NexJobError(
                f"{sql.strip()[:40]!r} could commit the job's transaction early, or outlast it. "
                "Run that on a connection of your own."
            )

    def interrupt(self) -> None:
        if (lent := self.lent) is not None and lent.is_open:
            lent.cut_off()
            with suppress(NexJobError):
                self._end_sessions([lent.driver.thread_id()])

    def is_servers_trouble(self, error: BaseException) -> bool:
        return code_of(error) in LOST | FULL
