"""The connections to one SQLite database: one that writes, and as many as are needed that read."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue

from nexjob_core.errors import ConfigError, SchemaError, StoreUnavailable
from nexjob_core.store.clock import Clock
from nexjob_core.store.sqlite.transaction import Transaction

BUSY_TIMEOUT = 5.0

# SQLite keeps no queue of writers, and its own busy handler soon looks only every 100 ms. So a writer that
# waits looks every _RETRY, and one that has written for a _TURN without a break leaves a _GAP for it.
_RETRY = 0.001
_TURN = 0.1
_GAP = 0.003

# A checkpoint every 32 MB, not 4, copies the busy pages less often.
_WRITER_SETTINGS = """
    pragma busy_timeout = 0;
    pragma journal_mode = wal;
    pragma synchronous = full;
    pragma fullfsync = on;
    pragma temp_store = memory;
    pragma cache_size = -32768;
    pragma wal_autocheckpoint = 8000;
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
        self.path = path
        self._clock = clock
        self._readers: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        self._writer: sqlite3.Connection | None = None
        self._writer_lock = threading.Lock()
        self._turn_began = self._last_wrote = self._gap_ends = 0.0

    def connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self.path or ":memory:",
            timeout=BUSY_TIMEOUT,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        """A snapshot, which in a file neither waits for a writer nor holds one up."""
        if self.path is None:
            with self.write() as transaction:
                yield transaction
            return
        with self.explaining_errors():
            try:
                reader = self._readers.get_nowait()
            except Empty:
                reader = self.connect()
            try:
                with reader:
                    reader.execute("begin")
                    yield self.transaction(reader)
            finally:
                self._readers.put(reader)

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        deadline = time.monotonic() + BUSY_TIMEOUT
        with self.explaining_errors(), self._turn(), self._begin_writing(deadline) as writer:
            yield self.transaction(writer)

    def close(self) -> None:
        with self._writer_lock:
            while not self._readers.empty():
                self._readers.get().close()
            if self._writer is not None:
                self._writer.close()
                self._writer = None

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if str(error).startswith("no such table: nexjob_"):
                raise SchemaError(f"{self} has no NexJob schema. Run: nexjob migrate") from error
            match _code(error):
                case sqlite3.SQLITE_CANTOPEN | sqlite3.SQLITE_READONLY:
                    raise ConfigError(
                        f"Cannot use {self}: {error}. Its folder must exist, and both must be writable."
                    ) from error
                case sqlite3.SQLITE_NOTADB:
                    raise ConfigError(f"{self} is not a SQLite database. Name another file.") from error
                case (
                    sqlite3.SQLITE_BUSY
                    | sqlite3.SQLITE_PROTOCOL
                    | sqlite3.SQLITE_FULL
                    | sqlite3.SQLITE_IOERR
                    | sqlite3.SQLITE_CORRUPT
                ):
                    raise StoreUnavailable(f"{self} is unavailable: {error}.") from error
            raise

    def __str__(self) -> str:
        return str(self.path or "memory://")

    def transaction(self, connection: sqlite3.Connection) -> Transaction:
        return Transaction(connection, self._clock.now)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._wait_out_gap()  # before the lock for other threads' sake, and under it for other processes'
        if not self._writer_lock.acquire(timeout=BUSY_TIMEOUT):
            raise StoreUnavailable(f"{self} is unavailable: another thread is still writing.")
        try:
            self._wait_out_gap()
            if time.monotonic() - self._last_wrote >= _GAP:
                self._turn_began = time.monotonic()
            yield
        finally:
            self._last_wrote = time.monotonic()
            if self._last_wrote - self._turn_began >= _TURN:
                self._gap_ends = self._last_wrote + _GAP
            self._writer_lock.release()

    def _wait_out_gap(self) -> None:
        if (left := self._gap_ends - time.monotonic()) > 0:
            time.sleep(left)

    def _begin_writing(self, deadline: float) -> sqlite3.Connection:
        while True:
            try:
                self._writer = self._writer or self._open_writer()
                self._writer.execute("begin immediate")
                return self._writer
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                    raise
                time.sleep(_RETRY)

    def _open_writer(self) -> sqlite3.Connection:
        writer = self.connect()
        try:
            writer.executescript(_WRITER_SETTINGS)
        except sqlite3.Error:
            writer.close()
            raise
        return writer


def _code(error: sqlite3.Error) -> int:
    """The primary result code. An error that the Python module raises by itself has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
