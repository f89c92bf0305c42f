"""One session of MySQL. PyMySQL has no public call for some of what it needs."""

import io
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import pymysql
from pymysql.constants import CLIENT, COMMAND, FIELD_TYPE

from nexjob_core.errors import ConfigError
from nexjob_core.store.mysql.errors import check_server, translated_errors
from nexjob_core.store.mysql.transaction import STATEMENTS
from nexjob_core.store.relational.server.connections import Connection, ConnectionLost, in_batches
from nexjob_core.store.relational.server.silence import PatientReader
from nexjob_core.store.relational.server.text import decoded
from nexjob_core.store.relational.transaction import BINARY_COLUMNS, Row

_RESET_CONNECTION = 0x1F
_BATCH_BYTES = 2**20
_SECONDS_BETWEEN_CHECKS = 10.0
_STRINGS = range(FIELD_TYPE.TINY_BLOB, FIELD_TYPE.STRING + 1)


class MySqlConnection(Connection):
    def __init__(
        self, options: dict[str, Any], needs_tls: bool, timeout: float, is_at_work: Callable[..., bool]
    ) -> None:
        options = options | dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), timeout)
        flags = CLIENT.MULTI_STATEMENTS | CLIENT.FOUND_ROWS  # a job's ORM needs the count of matched rows
        self.driver = cast(Any, pymysql.connect(**options, client_flag=flags, defer_connect=True))
        self.driver._ssl_required &= needs_tls
        with translated_errors():
            self.driver.connect()
        self._reader = PatientReader(self.driver._sock, lambda: is_at_work(*self.identity))
        # Each read of the socket gives up the GIL, which a busy handler then keeps for milliseconds.
        self.driver._rfile = io.BufferedReader(self._reader, 2**20)
        self._timeout = timeout
        self.identity: tuple[int, int] = self._check_server("session", "identity")[0][0]

    def run(self, statements: Sequence[bytes], timeout: float) -> list[list[Row]]:
        self.set_timeout(timeout)
        if time.monotonic() > self._next_check:
            self._check_server()
        if (size := max(map(len, statements))) > self._largest_packet - 1024:
            self.close()  # a session keeps the limit that it began with
            raise ConfigError(
                f"A value of about {size:,} bytes is too large for MySQL, which has "
                f"max_allowed_packet = {self._largest_packet}. Raise that setting."
            )
        # A wait for a lock ends by itself. Were it granted while we are away asking, all would wait for us.
        self._reader.grace = timeout * 2 / 3 * any(each.endswith(b"for update") for each in statements)
        batches = in_batches(statements, min(_BATCH_BYTES, self._largest_packet // 2))
        try:
            return [rows for batch in batches for rows in self._query(b";".join(batch))]
        except ConnectionLost:
            if self.driver.open:  # a setting may be the cause, and this names it
                self._check_server()
            raise

    def set_timeout(self, seconds: float | None) -> None:
        self._reader.limit, self._reader.grace = seconds, 0
        self.driver._write_timeout = self._timeout if seconds else 120

    def allow_several_statements(self, are_allowed: bool) -> None:
        self._command(COMMAND.COM_SET_OPTION, struct.pack("<H", not are_allowed))

    def reset(self) -> None:
        """Rolls back, and drops the session's variables, temporary tables and locks."""
        self._command(_RESET_CONNECTION, b"")

    def cut_off(self) -> None:
        """Fails the call that another thread is waiting in."""
        self.is_open = False
        with suppress(OSError, AttributeError):  # it is closed already
            socket.socket.shutdown(self.driver._sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self.is_open = False
        with suppress(pymysql.Error):
            self.driver.close()

    def _command(self, command: int, argument: bytes) -> None:
        with translated_errors():
            self.driver._execute_command(command, argument)
            self.driver._read_packet()

    def _query(self, batch: bytes) -> list[list[Row]]:
        self.driver._write_timeout = self._timeout * (1 + len(batch) // 2**20)  # it is for all of the batch
        with translated_errors():
            self.driver.query(batch)
            results = [self.driver._result]
            while results[-1].has_next:
                self.driver.next_result()
                results.append(self.driver._result)
        return [_rows(each) for each in results if each.description]

    def _check_server(self, *first: str) -> list[list[Row]]:
        """Returns the results of the statements `first`, which share its round trip."""
        sql = ";".join(STATEMENTS.texts[name] for name in (*first, "settings"))
        try:
            *results, variables, status = self._query(sql.encode())
            check_server(settings := dict(variables + status))
        except BaseException:
            self.close()
            raise
        self._largest_packet = int(settings["max_allowed_packet"])
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        return results


def _rows(result: Any) -> list[Row]:
    are_text = [kind in _STRINGS and name not in BINARY_COLUMNS for name, kind, *_ in result.description]
    return decoded(result.rows, are_text)
