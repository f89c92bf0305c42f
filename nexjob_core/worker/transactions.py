"""Gives handlers their transactions, and commits or rolls back each away from the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import Any

from nexjob_core.errors import STORE_ERRORS, StoreUnavailable
from nexjob_core.store import JobTransaction, SqlStore, Store, Transition, sql_store
from nexjob_core.support.backoff import Backoff

_LOOK = 0.1


class Aborted:
    """Takes the place of a transaction that was rolled back under its handler, so the job cannot succeed."""

    dialect, uses = "", 0

    def __init__(self, reason: Exception) -> None:
        self._reason = reason

    def connection(self, *, asynchronous: bool) -> Any:
        raise self._reason

    orm_connection = connection

    def commit(self, transitions: Sequence[Transition]) -> bool:
        raise self._reason

    def rollback(self) -> None:
        pass

    abort = rollback

    def is_outage(self, error: BaseException) -> bool:
        return False


class Transactions:
    def __init__(self, store: Store, most: int) -> None:
        self._store = store
        self._most = most
        self._room: threading.Semaphore | None = None
        self.lock = threading.Lock()
        self.identity = object()
        """A key for caches, which does not keep the store alive."""
        self._backoff = Backoff("Beginning a job's transaction")
        # Two pools, both apart from asyncio's. Otherwise threads that wait to begin could keep others from
        # ending.
        self._beginning = ThreadPoolExecutor(most, "nexjob: begin")
        self._ending = ThreadPoolExecutor(most, "nexjob: commit")

    def begin(self, feature: str, is_wanted: Callable[[], bool]) -> JobTransaction:
        """Waits through an outage or a lack of connections, for as long as `is_wanted` returns True."""
        store = sql_store(self._store, feature)
        with self.lock:
            most = min(self._most, store.most_writers or self._most)
            room = self._room = self._room or threading.Semaphore(most)
        while not room.acquire(timeout=_LOOK):
            if not is_wanted():
                raise StoreUnavailable("The job was told to stop while it waited for a transaction.")
        try:
            return self._begin(store, is_wanted)
        except BaseException:
            room.release()
            raise

    async def off_the_loop(self, begin: Callable[[], JobTransaction]) -> JobTransaction:
        return await asyncio.wrap_future(self._beginning.submit(begin))

    def end(self, ending: Callable[[], None], *, here: bool = False) -> None:
        """`ending` commits or rolls back a transaction. With `here`, it runs on the caller's thread."""

        def end_and_make_room() -> None:
            try:
                ending()
            finally:
                assert self._room is not None
                self._room.release()

        end_and_make_room() if here else self._ending.submit(end_and_make_room)

    def _begin(self, store: SqlStore, is_wanted: Callable[[], bool]) -> JobTransaction:
        while True:
            try:
                begun = store.begin()
            except STORE_ERRORS as error:
                if not is_wanted():
                    raise
                # In a fresh context, so that the warning is not stored in this job's log.
                time.sleep(Context().run(self._backoff.note, error))
            else:
                Context().run(self._backoff.clear)
                return begun

    def close(self) -> None:
        for threads in (self._beginning, self._ending):
            threads.shutdown(wait=False)
