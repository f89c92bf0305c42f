"""Tells a slow statement from a connection that has gone silent, as one that a firewall has dropped does."""

import io
import socket
import time
from collections.abc import Callable
from typing import Any

from nexjob_core.errors import NexJobError
from nexjob_core.store.relational.server.connections import ConnectionLost


class PatientReader(io.RawIOBase):
    """Reads a socket for a driver. Each time that the socket times out, it asks whether to go on waiting.

    `is_at_work` puts that question to the server, over a new connection.
    """

    def __init__(self, stream: socket.socket, is_at_work: Callable[[], bool]) -> None:
        self.limit: float | None = 0
        """The seconds of silence after which it gives up without asking."""
        self.grace = 0.0
        """The seconds of silence that it expects, which do not count. It asks nothing during those."""
        self._stream = stream
        self._is_at_work = is_at_work

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began = time.monotonic() + self.grace
        while True:
            try:
                return self._stream.recv_into(buffer)
            except TimeoutError:
                if (waited := time.monotonic() - began) < 0:
                    continue
                if (self.limit is not None and waited >= self.limit) or not self._may_yet_answer():
                    raise

    def _may_yet_answer(self) -> bool:
        try:
            return self._is_at_work()
        except NexJobError as error:  # a server that is full, or that refuses a login, is still there
            return not isinstance(error, ConnectionLost)
