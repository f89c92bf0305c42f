"""A synchronous driver's connection, in the form that SQLAlchemy wants of an asynchronous one."""

from collections import deque
from collections.abc import Callable
from typing import Any

from sqlalchemy.util import await_only


class ThreadedConnection:
    def __init__(self, lent: Any) -> None:
        self._lent = lent

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lent, name)

    def cursor(self) -> "_ThreadedCursor":
        return _ThreadedCursor(self._lent)


class _ThreadedCursor:
    """Runs each statement and reads all its rows on a thread, so that the event loop never waits."""

    description, rowcount, lastrowid, arraysize = None, -1, None, 1

    def __init__(self, lent: Any) -> None:
        self._lent = lent
        self._rows: deque[Any] = deque()

    def execute(self, sql: str, *parameters: Any) -> None:
        await_only(self._lent.off_the_loop(self._run, self._lent.execute, sql, *parameters))

    def executemany(self, sql: str, rows: Any) -> None:
        await_only(self._lent.off_the_loop(self._run, self._lent.executemany, sql, rows))

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int = 1) -> list[Any]:
        return [self._rows.popleft() for _ in range(min(size, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def close(self) -> None:
        self._rows.clear()

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this on every asynchronous cursor that has rows left."""

    def _run(self, execute: Callable[..., Any], *arguments: Any) -> None:
        cursor = execute(*arguments)
        self._rows = deque(cursor.fetchall() if cursor.description else ())
        self.description, self.rowcount = cursor.description, cursor.rowcount
        self.lastrowid = cursor.lastrowid


def with_buffered_streams(context: Any) -> Any:
    """A subclass of a dialect's execution context, in which `stream` gets an ordinary cursor."""
    return type(context.__name__, (context,), {"create_server_side_cursor": context.create_default_cursor})
