"""Opens connections to the primary that a URL names, and refuses a server that cannot be a store."""

import math
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.store.postgres.connection import Connection
from nexjob_core.store.postgres.queries import QUERIES
from nexjob_core.store.postgres.silence import Wait, Watchdog

OLDEST_VERSION = 15
_DEADLINES_IF_REFUSED = 12

_DEFAULTS = {
    # Of a URL's hosts, libpq then takes the one that accepts writes, and it refuses a standby.
    "target_session_attrs": "read-write",
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
}


class Server:
    """`label` begins the `application_name` of each connection, by which `evict` finds them."""

    def __init__(self, url: str, label: str, password: Callable[[], str] | None = None) -> None:
        self._settings = {**_DEFAULTS, **_parse(url), "client_encoding": "utf8"}
        self._own_name = self._settings.pop("application_name", "")
        self._label = label
        self._password = password
        self._numbers = count(1)
        self.follows_primary = self._settings["target_session_attrs"] == "read-write"
        self.watchdog = Watchdog(self._ask_about)
        self.generation = 0
        """A connection from before the last `distrust` is not to be used again."""

    def connect(self) -> Connection:
        """A connection that is ready for the store's own statements."""
        connection = self.open_watched()
        try:
            _check_fitness(connection)
            # Otherwise psycopg keeps every notification that PgBouncer passes on.
            connection.add_notify_handler(lambda _: None)
            ((isolation, backend),) = connection.execute(QUERIES["session"])
        except BaseException:
            connection.close()
            raise
        # A key's jobs are read after the key is locked, which needs a fresh snapshot for each statement.
        if isolation != "read committed":
            connection.autocommit = False
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        # Behind a pooler, the backend's id differs from the one we were given, and prepared statements may
        # break.
        if backend == connection.info.backend_pid:
            connection.prepared = {}
        return connection

    def open_watched(self) -> Connection:
        connection = self._open()
        self.watchdog.watch(connection.waiting)
        return connection

    def distrust(self) -> None:
        """One connection has gone silent or has lost the primary, so the others probably have too."""
        self.generation += 1

    def is_current(self, connection: Connection) -> bool:
        """Whether the connection may be used again.

        The server reports with each reply if it has become read-only.
        """
        is_read_only = connection.pgconn.parameter_status(b"default_transaction_read_only") == b"on"
        if is_read_only and self.follows_primary and connection.generation == self.generation:
            self.distrust()
        return connection.generation == self.generation

    def end_session(self, wait: Wait) -> None:
        """Has the server end another connection's session, and with it a statement that is running."""
        with suppress(NexJobError, psycopg.Error), self.open_watched() as connection:
            connection.execute(QUERIES["evict"], [wait.name])

    def _open(self) -> Connection:
        name, generation = f"{self._label}.{next(self._numbers)}.", self.generation
        settings = {"connect_timeout": min(math.ceil(self.watchdog.deadline), 10), **self._settings}
        if self._password is not None:
            settings["password"] = self._password()
        full_name = f"{name} {self._own_name}".strip()
        connection = Connection.connect(
            **settings, application_name=full_name, autocommit=True, prepare_threshold=None
        )
        connection.quoted_name = sql.Literal(full_name).as_bytes(connection)
        connection.generation, connection.waiting = generation, Wait(connection.pgconn, name)
        return connection

    def _ask_about(self, wait: Wait) -> bool:
        """Whether to go on waiting for that call. If not, the server is told to end its session and locks."""
        deadline = self.watchdog.deadline
        about = {"pid": wait.pid, "name": wait.name, "deadline": deadline}
        try:
            with self._open() as connection:
                connection.waiting.limit = deadline
                is_at_work = connection.execute(QUERIES["is_at_work"], about).fetchone() is not None
                if is_at_work or not wait.is_longer_than(deadline):
                    wait.since = max(wait.since, time.monotonic())
                    return True
                connection.execute(QUERIES["evict"], [wait.name])
        except Exception as error:
            # A server that is full, or that refuses our login, is alive and may well be at work on the call.
            was_refused = isinstance(error, NexJobError) or "FATAL" in str(error)
            if not wait.is_longer_than(deadline * (_DEADLINES_IF_REFUSED if was_refused else 1)):
                return True
        self.distrust()
        return False


def _check_fitness(connection: Connection) -> None:
    version = connection.info.server_version // 10_000
    if version < OLDEST_VERSION:
        raise ConfigError(f"The store needs PostgreSQL {OLDEST_VERSION} or later, and this is {version}.")
    encoding = connection.info.parameter_status("server_encoding")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise ConfigError(
            f"The database's encoding is {encoding}, which cannot hold every name, log line and error. "
            "Use a database that was created with ENCODING 'UTF8'."
        )


def _parse(url: str) -> dict[str, Any]:
    # libpq's own complaints quote the URL, or the pieces of a password that it took for a host.
    malformed = ConfigError(
        "The store's URL is malformed. Write postgresql://user:password@host:port/database, "
        "with any @, / or % in the password percent-encoded."
    )
    if re.match(r"\w+://(?:[^@?]*@[^?]*@|[^@?]*/[^?]*@)", url):
        raise malformed
    try:
        return dict(conninfo_to_dict(url))
    except psycopg.ProgrammingError:
        raise malformed from None
