"""The connections to one SQLite database: one that writes, and as many as are needed that read."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nexjob_core.errors import ConfigError, StoreUnavailable
from nexjob_core.store.clock import Clock
from nexjob_core.store.relational.embedded import forks
from nexjob_core.store.relational.embedded.readers import Readers
from nexjob_core.store.relational.embedded.turns import LONGEST_PAUSE, Turns
from nexjob_core.store.sqlite.errors import code_of, translated_errors
from nexjob_core.store.sqlite.files import Files
from nexjob_core.store.sqlite.transaction import SqliteTransaction
from nexjob_core.support.backoff import tries

OLDEST_VERSION = (3, 35)
BUSY_TIMEOUT = 5.0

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
        self._readers = Readers(self._connect)
        self._writer: sqlite3.Connection | None = None
        self.is_writer_spoilt = False
        """Set within a write whose connection is not to be used again."""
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
        forks.refuse_if_inherited(self.path)
        with translated_errors(self), self._readers.borrow() as reader, reader:
            reader.execute("begin")
            yield self.transaction(reader)

    @contextmanager
    def write(self) -> Iterator[SqliteTransaction]:
        deadline = time.monotonic() + BUSY_TIMEOUT
        forks.refuse_if_inherited(self.path)
        with translated_errors(self), self.turns.take(BUSY_TIMEOUT):
            try:
                with self._begin_writing(deadline) as writer:
                    yield self.transaction(writer)
                if self._files and self._files.check_both() > LARGEST_LOG:
                    self._checkpoint(writer)
            finally:
                if self.is_writer_spoilt and self.path is not None:
                    self._close_writer()

    def data_version(self) -> int:
        """A number that changes with each commit to the file. Each connection counts for itself."""
        forks.refuse_if_inherited(self.path)
        with translated_errors(self), self._readers.borrow("watching") as watcher:
            return int(watcher.execute("pragma data_version").fetchall()[0][0])

    def close(self) -> None:
        with self.turns.lock:
            self._readers.close_idle()
            self._close_writer()
            self._files = self.path and Files(self.path)

    def suspend(self) -> bool:
        self._has_turn_for_fork = self.turns.take_for_fork(BUSY_TIMEOUT)
        has_no_reader = self._readers.suspend(BUSY_TIMEOUT)
        if self._has_turn_for_fork:
            self._close_writer()
        return self._has_turn_for_fork and has_no_reader

    def resume(self) -> None:
        self._readers.resume()
        if self._has_turn_for_fork:
            self.turns.lock.release()

    def start_afresh(self) -> None:
        self.turns, self._has_turn_for_fork = Turns(str(self)), False
        self._readers.start_afresh()

    def __str__(self) -> str:
        return str(self.path or "memory://")

    def transaction(self, connection: sqlite3.Connection) -> SqliteTransaction:
        # In memory, which is for tests, jobs run in the order in which they were stored.
        return SqliteTransaction(connection, self._clock.now, has_log=self.path is not None)

    def _checkpoint(self, writer: sqlite3.Connection) -> None:
        """Copies the log into the database, while holding the write lock.

        Before 3.51.3, SQLite can lose pages if another connection commits while a checkpoint begins.
        """
        # If it fails, the next commit tries again.
        with suppress(sqlite3.Error), writer, self._readers.borrow() as reader:
            writer.execute("begin immediate")
            reader.executescript(f"{_SYNCING} {_OPEN_THE_LOG}; pragma wal_checkpoint(passive)")

    def _begin_writing(self, deadline: float) -> sqlite3.Connection:
        for _ in tries(deadline - time.monotonic(), first_pause=LONGEST_PAUSE, longest_pause=LONGEST_PAUSE):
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

    def _close_writer(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._writer, self.is_writer_spoilt, self.writers_functions = None, False, set()
        if self._files:
            self._files.forget_log()
