"""One session of MySQL. PyMySQL has no public call for some of what it needs."""

import socket
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import pymysql
from pymysql.constants import CLIENT, COMMAND, FIELD_TYPE

from nexjob_core.errors import ConfigError
from nexjob_core.store.mysql.errors import check_durability, check_server, translated_errors
from nexjob_core.store.mysql.transaction import STATEMENTS
from nexjob_core.store.relational.server import Connection
from nexjob_core.store.relational.transaction import BINARY_COLUMNS, Row

_RESET_CONNECTION = 0x1F
_BATCH_BYTES = 2**22
_STRINGS = range(FIELD_TYPE.TINY_BLOB, FIELD_TYPE.STRING + 1)


class MySqlConnection(Connection):
    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        options = options | dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), timeout)
        flags = CLIENT.MULTI_STATEMENTS | CLIENT.FOUND_ROWS  # a job's ORM needs the count of matched rows
        with translated_errors():
            self.driver = cast(Any, pymysql.connect(**options, client_flag=flags))
        # Each read of the socket gives up the GIL, which a busy handler then keeps for milliseconds.
        self.driver._rfile = self.driver._sock.makefile("rb", 2**20)
        self._largest_packet = _BATCH_BYTES
        try:
            checks = [STATEMENTS.texts[name].encode() for name in ("session", "variables", "durability")]
            variables, (durability,) = self.run(checks, timeout)
            check_server(dict(variables))
            check_durability(*durability)
            self._largest_packet = int(dict(variables)["max_allowed_packet"]) - 1024
        except BaseException:
            self.close()
            raise

    def run(self, statements: Sequence[bytes], timeout: float) -> list[list[Row]]:
        self.set_timeout(timeout)
        results = []
        with translated_errors():
            for batch in list(self._batches(statements)):
                self.driver.query(batch)
                while True:
                    if (result := self.driver._result).description:
                        results.append(_with_text(result.description, result.rows))
                    if not result.has_next:
                        break
                    self.driver.next_result()
        return results

    def set_timeout(self, seconds: float | None) -> None:
        self.driver._read_timeout = self.driver._write_timeout = seconds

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

    def _batches(self, statements: Sequence[bytes]) -> Iterator[bytes]:
        batch, size = list[bytes](), 0
        for statement in statements:
            if len(statement) > self._largest_packet:
                raise ConfigError(
                    f"A value of about {len(statement):,} bytes is too large for MySQL's max_allowed_packet. "
                    "Raise that setting."
                )
            if batch and size + len(statement) > min(_BATCH_BYTES, self._largest_packet):
                yield b";".join(batch)
                batch, size = [], 0
            batch.append(statement)
            size += len(statement) + 1
        yield b";".join(batch)


def _with_text(description: Sequence[Any], rows: Sequence[Row]) -> list[Row]:
    texts = [kind in _STRINGS and name not in BINARY_COLUMNS for name, kind, *_ in description]
    if not rows or not any(texts):
        return list(rows)
    columns = [
        [each.decode() if type(each) is bytes else each for each in column] if is_text else column
        for is_text, column in zip(texts, zip(*rows, strict=True), strict=True)
    ]
    return list(zip(*columns, strict=True))
