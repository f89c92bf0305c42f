"""A handler's own transaction on a server. It takes the write lock only to commit."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import count
from typing import Any, Self

from nexjob_core.errors import STORE_ERRORS, NexJobError
from nexjob_core.store.relational import state_changes
from nexjob_core.store.relational.lent import Guard, LentTransaction
from nexjob_core.store.relational.server.store import ServerStore
from nexjob_core.store.relational.server.transaction import ServerTransaction
from nexjob_core.store.values import Transition


class GuardedCursor:
    """A driver's cursor, which runs statements only inside the transaction."""

    def __init__(self, cursor: Any, guard: Guard, *, is_buffered: bool = False) -> None:
        """`is_buffered` says that `execute` reads all the rows, so that a fetch needs no connection."""
        self._cursor = cursor
        self._guard = guard
        self._is_buffered = is_buffered

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __getattr__(self, name: str) -> Any:
        if name in ("connection", "conn"):
            raise AttributeError(f"A job's cursor has no {name}. Use the one that transaction() gave.")
        found = getattr(self._cursor, name)
        is_harmless = not callable(found) or (self._is_buffered and name.startswith("fetch"))
        return found if is_harmless else partial(self._call, name)

    def close(self) -> None:
        with suppress(NexJobError):  # the transaction has ended, and the connection may be another job's
            self._call("close")

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        texts = (each for each in (*args, *kwargs.values()) if isinstance(each, str | bytes))
        sql = next(texts, "") if method.startswith("execute") else ""
        with self._guard(sql.decode(errors="replace") if isinstance(sql, bytes) else sql):
            return getattr(self._cursor, method)(*args, **kwargs)


class ServerJobTransaction(LentTransaction):
    def __init__(self, store: ServerStore) -> None:
        super().__init__()
        self.store = store
        self._borrowed = store.borrow_for_job()
        self._thread: ThreadPoolExecutor | None = None
        self.number = next(
            number for number in count() if store.open_for_jobs.setdefault(number, self) is self
        )
        """The lowest that no other open one of this store has. A dialect can name the session by it."""
        try:
            self.hand_over(store.new_transaction(self._borrowed.send))
        except BaseException:
            self._give_back(is_clean=False)
            raise

    @property
    def lent(self) -> Any:
        """The dialect's `Connection`."""
        return self._borrowed.connection

    @abstractmethod
    def hand_over(self, transaction: ServerTransaction) -> None:
        """Begins, with the settings that the user's own connections have, and flushes."""

    @abstractmethod
    def take_over(self, transaction: ServerTransaction) -> None:
        """Readies the session for the store's statements. It raises if the transaction is not whole."""

    @abstractmethod
    def reset(self) -> None:
        """Rolls back, and undoes all that the handler set on the session. It may close it instead."""

    @abstractmethod
    def is_servers_trouble(self, error: BaseException) -> bool:
        """Whether it is the driver's error for a server that is down, full or read-only."""

    async def off_the_loop(self, function: Callable[..., Any], *args: Any) -> Any:
        """In a shared pool, statements that wait for this transaction's rows could take every thread."""
        self._thread = self._thread or ThreadPoolExecutor(1, "nexjob: statement")  # it ends when collected
        return await asyncio.wrap_future(self._thread.submit(copy_context().run, function, *args))

    def commit_with(self, transitions: Sequence[Transition]) -> bool:
        transaction = self.store.new_transaction(self._borrowed.send)
        self.take_over(transaction)
        state_changes.lock_for(transaction, transitions)
        if applied := all(state_changes.apply(transaction, transitions)):
            transaction.commit()
            self.store.announce(transaction)
        return applied

    def end(self) -> None:
        is_clean = False
        try:
            with suppress(NexJobError):
                if self.lent.is_open:
                    self.reset()
                    is_clean = True
        finally:
            self._give_back(is_clean=is_clean)

    def is_outage(self, error: BaseException) -> bool:
        return isinstance(error, STORE_ERRORS) or self.is_servers_trouble(error)

    def _give_back(self, *, is_clean: bool) -> None:
        if self.lent is not None and not is_clean:
            self.lent.close()
        self._borrowed.give_back()
        self._thread = None
        del self.store.open_for_jobs[self.number]
