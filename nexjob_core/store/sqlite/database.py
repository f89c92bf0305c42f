"""The connections to one SQLite database: one that writes, and as many as are needed that read."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nexjob_core.errors import ConfigError, StoreUnavailable
from nexjob_core.store.clock import Clock
from nexjob_core.store.sqlite import forks
from nexjob_core.store.sqlite.errors import code_of, translated_errors
from nexjob_core.store.sqlite.files import Files
from nexjob_core.store.sqlite.transaction import SqliteTransaction
from nexjob_core.support.backoff import tries

OLDEST_VERSION = (3, 35)
MOST_IDLE_READERS = 8
BUSY_TIMEOUT = 5.0

# SQLite keeps no queue of writers, and its own busy handler soon looks only every 100 ms. So a writer that
# waits tries again within _LONGEST_PAUSE, and one that has written for _LONGEST_STREAK leaves a _GAP for it.
_LONGEST_PAUSE = 0.002
_LONGEST_STREAK = 0.1
_GAP = 0.003

# A checkpoint every 32 MB, not 4, copies the busy pages less often.
LARGEST_LOG = 32 * 1024 * 1024
_SYNCING = "pragma synchronous = full; pragma fullfsync = on;"
_OPEN_THE_LOG = "pragma data_version"  # as any read does
_WRITER_SETTINGS = f"""
    pragma busy_timeout = 0;
    pragma journal_mode = wal;
    {_SYNCING}
    pragma temp_store = memory;
    pragma cache_size = -32768;
    pragma wal_autocheckpoint = 0;
    pragma journal_size_limit = {LARGEST_LOG};
"""


def path_of(url: str) -> Path | None:
    """The file that a URL names, or None for memory://."""
    if url == "memory://":
        return None
    name = url.removeprefix("sqlite:///")
    if name in (url, "", ":memory:") or "?" in name:
        raise ConfigError(
            "A SQLite store is sqlite:///relative.db or sqlite:////absolute.db, with no options, "
            "or memory:// for one that is lost on exit."
        )
    return Path(name).resolve()


class Database:
    def __init__(self, path: Path | None, clock: Clock) -> None:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise ConfigError(
                f"The store needs SQLite 3.35 or later, and Python has {sqlite3.sqlite_version}."
            )
        self.path = path
        self._clock = clock
        self._files = path and Files(path)
        self._readers: list[sqlite3.Connection] = []
        self._watchers: list[sqlite3.Connection] = []
        self._writer: sqlite3.Connection | None = None
        self._streak_began = self._last_wrote = self._gap_ends = 0.0
        self.is_writer_spoilt = False
        """Set within a write whose connection is not to be used again."""
        self.is_writer_lent = False
        """Set within a write that is a handler's own transaction."""
        self.writers_functions: set[str] = set()
        """The SQL functions that jobs' sessions have defined on the connection that writes."""
        self.prepare_writer: Callable[[sqlite3.Connection], None] = lambda _: None
        """Sets each new writer up for the handlers that will borrow it."""
        self.start_afresh()
        if path is not None:
            forks.guard(self)

    @contextmanager
    def read(self) -> Iterator[SqliteTransaction]:
        """A snapshot. In a file, it neither waits for a writer nor blocks one."""
        if self.path is None:
            with self.write() as transaction:
                yield transaction
            return
        with translated_errors(self), self._borrow(self._readers) as reader, reader:
            reader.execute("begin")
            yield self.transaction(reader)

    @contextmanager
    def write(self) -> Iterator[SqliteTransaction]:
        deadline = time.monotonic() + BUSY_TIMEOUT
        with translated_errors(self), self._write_lock():
            with self._begin_writing(deadline) as writer:
                yield self.transaction(writer)
            if self._files and self._files.check_both() > LARGEST_LOG:
                self._checkpoint(writer)

    def data_version(self) -> int:
        """A number that changes with each commit to the file. Each connection counts for itself."""
        with translated_errors(self), self._borrow(self._watchers) as watcher:
            return int(watcher.execute("pragma data_version").fetchall()[0][0])

    def close(self) -> None:
        with self._writer_lock, self._lending:
            self._close_idle()
            self._close_writer()
            self._files = self.path and Files(self.path)

    def suspend(self) -> bool:
        self._has_writer_for_fork = self._wait_for_writer()
        with self._lending:
            self._is_suspended = True
            self._lending.wait_for(lambda: not self._borrowed, BUSY_TIMEOUT)
            self._close_idle()
            if self._has_writer_for_fork:
                self._close_writer()
            return self._has_writer_for_fork and not self._borrowed

    def resume(self) -> None:
        with self._lending:
            self._is_suspended = False
            self._lending.notify_all()
        if self._has_writer_for_fork:
            self._writer_lock.release()

    def start_afresh(self) -> None:
        self._writer_lock = threading.Lock()
        self._writing_thread: int | None = None
        self._no_fork_waits = threading.Event()
        self._no_fork_waits.set()
        self._lending = threading.Condition()
        self._borrowed = 0
        self._is_suspended = self._has_writer_for_fork = False

    def __str__(self) -> str:
        return str(self.path or "memory://")

    def transaction(self, connection: sqlite3.Connection) -> SqliteTransaction:
        # In memory, which is for tests, jobs run in the order in which they were stored.
        return SqliteTransaction(connection, self._clock.now, has_log=self.path is not None)

    @contextmanager
    def _borrow(self, idle: list[sqlite3.Connection]) -> Iterator[sqlite3.Connection]:
        forks.refuse_if_inherited(self.path)
        with self._lending:
            while self._is_suspended:
                self._lending.wait()
            self._borrowed += 1
            connection = idle.pop() if idle else None
        try:
            connection = connection or self._connect()
            yield connection
        finally:
            with self._lending:
                if connection is not None:
                    idle.append(connection) if len(idle) < MOST_IDLE_READERS else connection.close()
                self._borrowed -= 1
                if self._is_suspended:
                    self._lending.notify_all()

    def _wait_for_writer(self) -> bool:
        """Takes the write lock for a fork.

        It gives up at once if the lock's owner may need this thread to go on.
        """
        deadline = time.monotonic() + BUSY_TIMEOUT
        self._no_fork_waits.clear()  # otherwise a stream of writers could keep the lock from us
        try:
            while self._writing_thread != threading.get_ident() and time.monotonic() < deadline:
                if self._writer_lock.acquire(timeout=0.01):
                    return True
                if self.is_writer_lent and asyncio._get_running_loop() is not None:
                    break
            return False
        finally:
            self._no_fork_waits.set()

    def _checkpoint(self, writer: sqlite3.Connection) -> None:
        """Copies the log into the database, while holding the write lock.

        Before 3.51.3, SQLite can lose pages if another connection commits while a checkpoint begins.
        """
        # If it fails, the next commit tries again.
        with suppress(sqlite3.Error), writer, self._borrow(self._readers) as reader:
            writer.execute("begin immediate")
            reader.executescript(f"{_SYNCING} {_OPEN_THE_LOG}; pragma wal_checkpoint(passive)")

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        forks.refuse_if_inherited(self.path)
        # Waiting before the lock lets this process's other threads in, and waiting under it lets other
        # processes in.
        self._wait_out_gap()
        self._no_fork_waits.wait()
        if not self._writer_lock.acquire(timeout=BUSY_TIMEOUT):
            raise StoreUnavailable(f"{self} is unavailable: another thread is still writing.")
        try:
            self._writing_thread = threading.get_ident()
            self._wait_out_gap()
            if time.monotonic() - self._last_wrote >= _GAP:
                self._streak_began = time.monotonic()
            yield
        finally:
            if self.is_writer_spoilt and self.path is not None:
                self._close_writer()
            self._writing_thread, self._last_wrote, self.is_writer_lent = None, time.monotonic(), False
            if self._last_wrote - self._streak_began >= _LONGEST_STREAK:
                self._gap_ends = self._last_wrote + _GAP
            self._writer_lock.release()

    def _wait_out_gap(self) -> None:
        if (left := self._gap_ends - time.monotonic()) > 0:
            time.sleep(left)

    def _begin_writing(self, deadline: float) -> sqlite3.Connection:
        for _ in tries(deadline - time.monotonic(), first_pause=_LONGEST_PAUSE, longest_pause=_LONGEST_PAUSE):
            try:
                self._writer = self._writer or self._open_writer()
                self._writer.execute("begin immediate")
                return self._writer
            except sqlite3.OperationalError as error:
                if code_of(error) != sqlite3.SQLITE_BUSY:
                    raise
        raise StoreUnavailable(f"{self} is unavailable: database is locked.")

    def _open_writer(self) -> sqlite3.Connection:
        writer = self._connect()
        try:
            writer.executescript(_WRITER_SETTINGS + _OPEN_THE_LOG)
            self.prepare_writer(writer)
            if self._files:
                self._files.check_both()
        except BaseException:
            writer.close()
            raise
        return writer

    def _connect(self) -> sqlite3.Connection:
        if self._files:
            self._files.check_database()  # or connecting would make an empty one in its place
        return sqlite3.connect(
            self.path or ":memory:",
            timeout=BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )

    def _close_idle(self) -> None:
        for idle in (self._readers, self._watchers):
            while idle:
                idle.pop().close()

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer, self.is_writer_spoilt, self.writers_functions = None, False, set()
        if self._files:
            self._files.forget_log()
