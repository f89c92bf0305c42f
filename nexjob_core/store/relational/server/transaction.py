"""A transaction that holds its statements back until an answer is needed, to save round trips."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from nexjob_core.errors import NexJobError
from nexjob_core.store.clock import Clock, StillClock
from nexjob_core.store.relational.transaction import Answer, Row, Transaction

Send = Callable[[list[Any]], list[list[Row]]]


class ServerTransaction(Transaction):
    def __init__(self, send: Send, clock: Clock, patience: int) -> None:
        super().__init__()
        self._send = send
        self._clock = clock
        self.patience = patience
        """The seconds that it waits for a lock."""
        self._held_back: list[Any] = []
        self._awaited: list[list[Row]] = []
        """For each query that is held back, the list that is to get its rows."""
        self._locks: set[str] = set()
        self._now: Answer | None = None
        self._offset = clock.offset

    @abstractmethod
    def render(self, sql: str, values: Sequence[object]) -> Any:
        """A statement with its values, in the form that the dialect's `Connection.run` takes."""

    @property
    def now(self) -> float:
        if isinstance(self._clock, StillClock):
            return self._offset
        self._now = self._now or self.ask("now")
        return float(self._now()[0][0]) + self._offset

    def assume_now(self, now: float) -> None:
        self._now = lambda: [(now - self._offset,)]

    def begin_read(self) -> None:
        self.change("begin_read", patience=self.patience)
        self._now = self.ask("now")

    def lock(self) -> None:
        self._take("lock")

    def lock_ids(self) -> None:
        assert "lock" not in self._locks or "lock_ids" in self._locks, "This order could deadlock."
        self._take("lock_ids")

    def query(self, sql: str, values: Sequence[object]) -> Answer:
        self.command(sql, values)
        self._awaited.append(rows := list[Row]())
        batch = self._awaited

        def answer() -> list[Row]:
            if batch is self._awaited:
                self.flush()
            return rows

        return answer

    def command(self, sql: str, values: Sequence[object]) -> None:
        self.hold_back(self.render(sql, values))

    def hold_back(self, rendered: Any) -> None:
        self._held_back.append(rendered)

    def flush(self) -> None:
        statements, awaited = self._held_back, self._awaited
        self._held_back, self._awaited = [], []
        for rows, result in zip(awaited, self._send(statements), strict=True):
            rows += result

    def commit(self) -> None:
        self.change("commit")
        self.flush()

    def roll_back(self) -> None:
        self._held_back, self._awaited = [], []
        self.change("rollback")
        with suppress(NexJobError):  # the connection is lost, which rolls back too
            self.flush()

    def _take(self, lock: str) -> None:
        if lock not in self._locks:
            self._locks.add(lock)
            self.change(lock, patience=self.patience)
            self._now = self._now or self.ask("now")
