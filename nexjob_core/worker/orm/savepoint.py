"""What a session takes for its transaction: a savepoint in the job's."""

import re
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from nexjob_core.errors import NexJobError
from nexjob_core.store import JobTransaction

_ENDS_TRANSACTION = re.compile(
    r"\A\s*(?:commit|end|abort|rollback(?!.*\bto\b|\s+tran\w*\s+(?!and\b)[\w\[]))\b|;\s*commit[\s;]*\Z",
    re.IGNORECASE | re.DOTALL,
)
# A `select` that reads no table is there to call a function, which may write.
_WRITES_NOTHING = re.compile(
    r"""\s*(?:select\b.*\bfrom\s+(?:\(|[\w."`\[\]]++(?!\())|(?:save|savepoint|release|rollback|set|show)\b)""",
    re.IGNORECASE | re.DOTALL,
)


class Syntax(NamedTuple):
    """A database's statements for a savepoint. Each is followed by its name."""

    begin: str = "savepoint"
    roll_back: str = "rollback to savepoint"
    release: str | None = "release savepoint"


class Savepoint:
    def __init__(self, transaction: JobTransaction) -> None:
        self.transaction = transaction
        self.syntax = Syntax()
        self.has_writes = False
        self.is_last = False
        """Set once the handler has returned. The job's commit releases it, which saves a round trip."""
        self.is_closed = False
        """Set once the session has ended. The job's own commit or rollback is all that is still needed."""
        self.loss: BaseException | None = None
        """Why the transaction may not hold what the handler thinks it does. The attempt cannot succeed."""
        self._uses_at_begin: int | None = None
        """How often `transaction()` had been used when the savepoint was set. None while there is none."""

    def begin(self, connection: Any) -> None:
        self._run(connection, self.syntax.begin)
        self._uses_at_begin = self.transaction.uses

    def release(self, connection: Any) -> None:
        if self.syntax.release and not self.is_last:
            self._run(connection, self.syntax.release)
        self._uses_at_begin, self.has_writes = None, False

    def roll_back(self, connection: Any) -> None:
        if self._uses_at_begin is None:
            return
        if self._uses_at_begin != self.transaction.uses:
            self.lose(
                NexJobError(
                    "The session's rollback also undid statements that were run on transaction(). "
                    "Call session.commit() after those, or roll back only a session.begin_nested()."
                )
            )
        self.undo(lambda: self._run(connection, self.syntax.roll_back))
        self.undo(lambda: self.release(connection))

    def undo(self, roll_back: Callable[[], None]) -> None:
        """An error here would hide the one that caused the rollback, which may show that it was an outage."""
        try:
            if not self.is_closed:
                roll_back()
        except Exception as error:
            self.lose(error)

    def lose(self, reason: BaseException) -> None:
        self.loss = self.loss or reason

    def check(self, statement: str) -> None:
        if _ENDS_TRANSACTION.search(statement):
            raise NexJobError("That would end the job's transaction. Use session.commit() or rollback().")

    def note(self, statement: str) -> None:
        self.has_writes = self.has_writes or not _WRITES_NOTHING.match(statement)

    def _run(self, connection: Any, statement: str) -> None:
        if not self.is_closed:
            with closing(connection.cursor()) as cursor:
                cursor.execute(f"{statement} nexjob_session")
