"""A handler's own transaction, which commits with its job's success."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Self

from nexjob_core.errors import NexJobError
from nexjob_core.store.values import Transition

Guard = Callable[[str], AbstractContextManager[None]]
"""Takes a statement, which may run only inside the block. It raises if the transaction has ended."""

NOT_YOURS = "A job's transaction commits with its success, and rolls back if it raises. Do neither yourself."


class Lent:
    """The part of a driver's connection that cannot end the transaction or change our own statements."""

    def __init__(self, transaction: "LentTransaction", guard: Guard) -> None:
        self._transaction = transaction
        self._guard = guard
        self.off_the_loop = transaction.off_the_loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def cursor(self, *args: Any, **kwargs: Any) -> Any:
        with self._guard(""):
            return self._transaction.new_cursor(self._guard, *args, **kwargs)

    def execute(self, sql: str, *parameters: Any) -> Any:
        (cursor := self.cursor()).execute(sql, *parameters)
        return cursor

    def executemany(self, sql: str, rows: Iterable[Any]) -> Any:
        (cursor := self.cursor()).executemany(sql, rows)
        return cursor

    def commit(self) -> None:
        raise NexJobError(NOT_YOURS)

    rollback = close = commit


class AsyncLent:
    def __init__(self, lent: Lent) -> None:
        self._lent = lent

    async def execute(self, sql: str, *parameters: Any) -> Any:
        return await self._lent.off_the_loop(self._lent.execute, sql, *parameters)

    async def executemany(self, sql: str, rows: Iterable[Any]) -> Any:
        return await self._lent.off_the_loop(self._lent.executemany, sql, rows)


class LentTransaction(ABC):
    dialect: str
    uses = 0

    def __init__(self) -> None:
        self._in_use = threading.RLock()
        self._is_open = True

    @abstractmethod
    def new_cursor(self, guard: Guard, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def check(self, sql: str) -> None:
        """Raises if the handler may not run this statement."""

    @abstractmethod
    def commit_with(self, transitions: Sequence[Transition]) -> bool:
        """Commits, unless a transition is refused."""

    @abstractmethod
    def interrupt(self) -> None:
        """Stops the statement that another thread is running."""

    @abstractmethod
    def end(self) -> None:
        """Rolls back what is not committed, and gives the connection back. It is called once."""

    @abstractmethod
    def is_outage(self, error: BaseException) -> bool: ...

    async def off_the_loop(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs a coroutine's statement."""
        return await asyncio.to_thread(function, *args)

    def connection(self, *, asynchronous: bool) -> Any:
        lent = Lent(self, self._counted)
        return AsyncLent(lent) if asynchronous else lent

    def orm_connection(self, *, asynchronous: bool) -> Any:
        """It is always synchronous, as the drivers are."""
        return Lent(self, self.guard)

    def commit(self, transitions: Sequence[Transition]) -> bool:
        try:
            # A statement that the handler gave up on, as by `asyncio.wait_for`, still runs on its thread.
            if not self._in_use.acquire(timeout=1):
                raise NexJobError("The job returned while one of its statements was still running.")
            try:
                with self.guard(""):
                    return self.commit_with(transitions)
            finally:
                self._in_use.release()
        finally:
            self.rollback()

    def rollback(self) -> None:
        was_open, self._is_open = self._is_open, False
        # A coroutine that was cancelled has left its statement running on a thread.
        while not self._in_use.acquire(timeout=0.05):
            if was_open:
                self.interrupt()
        try:
            if was_open:
                self.end()
        finally:
            self._in_use.release()

    abort = rollback

    @contextmanager
    def guard(self, sql: str) -> Iterator[None]:
        with self._in_use:
            if not self._is_open:
                raise NexJobError("This transaction has ended.")
            self.check(sql)
            yield

    def _counted(self, sql: str) -> AbstractContextManager[None]:
        self.uses += 1
        return self.guard(sql)
