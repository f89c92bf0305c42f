"""Lends connections that only read, as many as are asked for."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

MOST_IDLE = 8


class _Closable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class Readers(Generic[C]):
    def __init__(self, connect: Callable[[], C]) -> None:
        self._connect = connect
        self._idle: defaultdict[str, list[C]] = defaultdict(list)
        self.start_afresh()

    @contextmanager
    def borrow(self, purpose: str = "") -> Iterator[C]:
        """A connection is only ever used for one purpose."""
        with self._lending:
            while self._is_suspended:
                self._lending.wait()
            self._borrowed += 1
            connection = idle.pop() if (idle := self._idle[purpose]) else None
        try:
            connection = connection or self._connect()
            yield connection
        finally:
            with self._lending:
                if connection is not None:
                    idle.append(connection) if len(idle) < MOST_IDLE else connection.close()
                self._borrowed -= 1
                if self._is_suspended:
                    self._lending.notify_all()

    def close_idle(self) -> None:
        with self._lending:
            for idle in self._idle.values():
                while idle:
                    idle.pop().close()

    def suspend(self, timeout: float) -> bool:
        """Closes them all and lends no more. Returns False if one is still in use."""
        with self._lending:
            self._is_suspended = True
            self._lending.wait_for(lambda: not self._borrowed, timeout)
            self.close_idle()
            return not self._borrowed

    def resume(self) -> None:
        with self._lending:
            self._is_suspended = False
            self._lending.notify_all()

    def start_afresh(self) -> None:
        """In a forked child, which lacks the threads that had or awaited the lock."""
        self._lending = threading.Condition()
        self._borrowed, self._is_suspended = 0, False
