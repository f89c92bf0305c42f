"""What the rules ask of a database. A dialect says how it is done."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from nexjob_core.errors import Conflict
from nexjob_core.store.relational.statements import Parts, Statements

T = TypeVar("T")

Row = Any
Answer = Callable[[], list[Row]]
"""Gives the rows of a query, and waits for them if they have not come yet."""

BINARY_COLUMNS = frozenset(
    {"body", "envelope", "message_key", "progress", "digest", "value", "entries", "order_hashes", "reports"}
)
"""These are bytes. Any other column that a dialect stores as bytes must be returned as text."""


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def in_powers_of_two(items: Sequence[T], most: int) -> Iterator[Sequence[T]]:
    """Cuts a batch into parts of a few sizes only, so that the database has few statements to prepare."""
    done = 0
    while left := len(items) - done:
        size = min(1 << left.bit_length() - 1, most)
        yield items[done : done + size]
        done += size


class Transaction(ABC):
    """An open transaction. A dialect may hold statements back, and send them together in their order.

    A statement may use `:now`. One that is given an empty list is not run, since it would match no row.
    """

    statements: Statements
    has_log = True
    """Whether it appends messages to a log."""
    may_start_again = False
    """Whether its caller handles `LongBacklog`."""

    def __init__(self) -> None:
        self.apps_to_notify: set[str] = set()

    # What a dialect writes

    @property
    @abstractmethod
    def now(self) -> float:
        """The store's time when the transaction began, or when it got its first lock."""

    @abstractmethod
    def lock(self) -> None:
        """Takes the write lock. From then on, the transaction reads all that others have committed."""

    @abstractmethod
    def lock_ids(self) -> None:
        """Takes the lock under which ids are drawn. A transaction that needs both takes this one first.

        It lets a trigger write its messages' bodies while workers go on recording results.
        """

    @abstractmethod
    def query(self, sql: str, values: Sequence[object]) -> Answer:
        """`sql` has a `?` for each value. A value that is a list stands for its items, in brackets."""

    @abstractmethod
    def command(self, sql: str, values: Sequence[object]) -> None:
        """As `query`, for a statement that gives no rows."""

    @abstractmethod
    def insert(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        """`columns` are separated by commas. There may be no rows, or very many."""

    @abstractmethod
    def update(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        """The first column is the table's key. Each row gives the other columns their new values."""

    @abstractmethod
    def upsert(self, table: str, key: str, columns: str, rows: Sequence[Row], *, add: bool = False) -> None:
        """Inserts rows of the key's columns and then the others.

        Where the key is already there, the other columns are replaced, or with `add` are added to.
        """

    # What a dialect may replace, to save a round trip

    def forbid(self, name: str, /, **values: object) -> None:
        """If the query gives a row, this or a later call raises Conflict. Such a row is two nulls."""
        if self.rows(name, **values):
            raise Conflict("The store has changed since it was read.")

    def assume_now(self, now: float) -> None:  # noqa: B027
        """Offers a good estimate of the store's time."""

    # What the rules call

    def ask(self, name: str, parts: Parts = (), /, **values: object) -> Answer:
        """Queries that are asked before any answer is needed share one round trip."""
        sql, bound = self.bind(name, parts, values)
        return list if [] in bound else self.query(sql, bound)

    def rows(self, name: str, parts: Parts = (), /, **values: object) -> list[Row]:
        return self.ask(name, parts, **values)()

    def value(self, name: str, parts: Parts = (), /, **values: object) -> Any:
        """The first column of the first row, or None if there is no row."""
        rows = self.rows(name, parts, **values)
        return rows[0][0] if rows else None

    def column(self, name: str, /, **values: object) -> list[Any]:
        return [row[0] for row in self.rows(name, **values)]

    def each(self, name: str, cases: Sequence[Mapping[str, object]], /, **values: object) -> list[Row]:
        """Runs a query once for each case's values, and gives all the rows in no order."""
        answers = []
        for some in in_powers_of_two(cases, 64):
            queries = [self.bind(name, (), {**values, **case}) for case in some]
            sql = " union all ".join(f"select * from ({sql}) case{n}" for n, (sql, _) in enumerate(queries))
            answers.append(self.query(sql, [value for _, bound in queries for value in bound]))
        return [row for answer in answers for row in answer()]

    def change(self, name: str, /, **values: object) -> None:
        sql, bound = self.bind(name, (), values)
        if [] not in bound:
            self.command(sql, bound)

    def insert_columns(self, table: str, columns: Mapping[str, Sequence[object]]) -> None:
        """Leaves out the columns that are null in every row, which most are."""
        used = {name: values for name, values in columns.items() if values.count(None) < len(values)}
        self.insert(table, ", ".join(used), list(zip(*used.values(), strict=True)))

    def bind(self, name: str, parts: Parts, values: Mapping[str, object]) -> tuple[str, list[object]]:
        sql, names = self.statements.get(name, parts)
        return sql, [self.now if name == "now" else values[name] for name in names]
