"""Writes the relational store's statements as MySQL wants them, with their values in the text."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nexjob_core.store.mysql.errors import check_durability
from nexjob_core.store.relational.server import ServerTransaction
from nexjob_core.store.relational.statements import Statements
from nexjob_core.store.relational.transaction import Row
from nexjob_core.store.values import State

STATEMENTS = Statements(
    Path(__file__).with_name("statements.sql"),
    [
        (r"cross join", "straight_join"),
        (r"not indexed|indexed by nexjob_edges_by_child", "force index (primary)"),
        (r"indexed by nexjob_live_in_flight", "force index (nexjob_live_ready)"),
        (r"indexed by (\w+)", r"force index (\1)"),
        (r"outcome is not null and noted = 0", "is_ended = 1"),
        (r"^(delete from|update) (\w+)(?=\s+(?:where|set))", r"\1 \2 force index (primary)"),
        (r"^delete from (\w+)", r"delete \1 from \1"),
    ],
)

_STATEMENT_BYTES = 2**20
_UPDATED_AT_ONCE = 100


def _quoted(value: bytes) -> bytes:
    """A quote is doubled, and not escaped, so that no `sql_mode` can make it end the text."""
    return b"_binary'" + value.replace(b"\\", b"\\\\").replace(b"'", b"''") + b"'"


_LITERALS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"null",
    int: b"%d".__mod__,
    bool: b"%d".__mod__,
    float: lambda number: b"%.17e" % max(-sys.float_info.max, min(number, sys.float_info.max)),
    bytes: _quoted,
    str: lambda text: _quoted(text.encode()),
    list: lambda items: b"(%b)" % b",".join(map(literal, items)),
}
_LITERALS[State] = _LITERALS[str]


def literal(value: object) -> bytes:
    """A subclass, such as an enum, is written as its base is."""
    write = _LITERALS.get(type(value)) or next(
        _LITERALS[each] for each in type(value).__mro__ if each in _LITERALS
    )
    return write(value)


class MySqlTransaction(ServerTransaction):
    statements = STATEMENTS

    def render(self, sql: str, values: Sequence[object]) -> bytes:
        return sql.replace("?", "%b").encode() % tuple(map(literal, values))

    def lock_ids(self) -> None:
        """The settings can change while the server runs, so they are checked whenever jobs are stored."""
        super().lock_ids()
        check_durability(*self.rows("durability")[0])

    def forbid(self, name: str, /, **values: object) -> None:
        """A row of nulls fails this insert, and with it the statements that are sent after it."""
        sql, bound = self.bind(name, (), values)
        if [] not in bound:
            self.command(f"insert into nexjob_wakeups (app, times) {sql}", bound)

    def change(self, name: str, /, **values: Any) -> None:
        if name != "delete_shared_values":
            return super().change(name, **values)
        for each in values["names"]:  # given several, MySQL may scan, and wait for a caller's staged call
            super().change(name, names=[each])
        return None

    def insert(self, table: str, columns: str, rows: Sequence[Row], then: str = "") -> None:
        head, tail, size = f"insert into {table} ({columns}) values ".encode(), then.encode(), 0
        waiting: list[bytes] = []
        for row in zip(*map(_literals, zip(*rows, strict=True)), strict=True):
            text = b"(%b)" % b",".join(row)
            if waiting and size + len(text) > _STATEMENT_BYTES:
                self.hold_back(head + b",".join(waiting) + tail)
                waiting, size = [], 0
            waiting.append(text)
            size += len(text)
        if waiting:
            self.hold_back(head + b",".join(waiting) + tail)

    def update(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        key, *others = columns.split(", ")
        for start in range(0, len(rows), _UPDATED_AT_ONCE):
            some = rows[start : start + _UPDATED_AT_ONCE]
            changes = ", ".join(f"{name} = case {key}{' when ? then ?' * len(some)} end" for name in others)
            values = [each for at in range(1, len(others) + 1) for row in some for each in (row[0], row[at])]
            sql = f"update {table} force index (primary) set {changes} where {key} in ?"
            self.command(sql, [*values, [row[0] for row in some]])

    def upsert(self, table: str, key: str, columns: str, rows: Sequence[Row], *, add: bool = False) -> None:
        changes = ", ".join(f"{name} = {f'{name} + ' * add}values({name})" for name in columns.split(", "))
        self.insert(table, f"{key}, {columns}", rows, f" on duplicate key update {changes}")


def _literals(column: Sequence[object]) -> Sequence[bytes]:
    if column.count(column[0]) == len(column):
        return [literal(column[0])] * len(column)
    (kind, *others) = set(map(type, column))
    return list(map(literal if others else _LITERALS.get(kind, literal), column))
