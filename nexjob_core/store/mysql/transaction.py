"""Writes the relational store's statements as MySQL wants them, with their values in the text."""

import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from nexjob_core.store.relational.server import ServerTransaction
from nexjob_core.store.relational.server.connections import in_batches
from nexjob_core.store.relational.server.text import Literals
from nexjob_core.store.relational.statements import Statements
from nexjob_core.store.relational.transaction import Row

STATEMENTS = Statements(
    Path(__file__).with_name("statements.sql"),
    [
        (r"cross join", "straight_join"),
        (r"not indexed|indexed by nexjob_edges_by_child", "force index (primary)"),
        (r"indexed by nexjob_live_in_flight", "force index (nexjob_live_ready)"),
        (r"nexjob_inputs_by_(broker_ref|follows)", "nexjob_inputs_by_origin"),
        (r"indexed by (\w+)", r"force index (\1)"),
        (r"(tenant is null\s+order by) tenant,", r"\1"),  # or it sorts the whole backlog
        # For a list of values, it may scan an index that has all the query's columns. So ask for one more.
        (r"(?<=where log = :log and shard in :shards)", " and size > 0"),
        (r"order_hash is not null(?= and order_hash in)", "attempt >= 0"),
        (r"outcome is not null and noted = 0", "is_ended = 1"),
        (r"^(delete from|update) (\w+)(?=\s+(?:where|set))", r"\1 \2 force index (primary)"),
        (r"^delete from (\w+)", r"delete \1 from \1"),
    ],
)

_STATEMENT_BYTES = 2**17


def _quoted(value: bytes) -> bytes:
    """A quote is doubled, and not escaped, so that no `sql_mode` can make it end the text."""
    return b"_binary'%b'" % value.replace(b"\\", b"\\\\").replace(b"'", b"''")


@lru_cache(maxsize=1024)  # most are times, which many rows share
def _real(number: float) -> bytes:
    return b"%.17e" % max(-sys.float_info.max, min(number, sys.float_info.max))


_LITERALS = Literals({int: b"%d".__mod__, float: _real, bytes: _quoted, str: lambda s: _quoted(s.encode())})


class MySqlTransaction(ServerTransaction):
    statements = STATEMENTS

    def render(self, sql: str, values: Sequence[object]) -> bytes:
        return sql.replace("?", "%b").encode() % tuple(map(_LITERALS.of, values))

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
        head = f"insert into {table} ({columns}) values (".encode()
        for some in in_batches(_LITERALS.of_rows(rows), _STATEMENT_BYTES):
            self.hold_back(b"%b%b)%b" % (head, b"),(".join(some), then.encode()))

    def update(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        key, *others = columns.split(", ")
        # The server passes over all the cases for each row, so a statement has at most about 100 rows.
        for some in in_batches(rows, _STATEMENT_BYTES, lambda row: 5000 + sum(map(sys.getsizeof, row))):
            changes = ", ".join(f"{name} = case {key}{' when ? then ?' * len(some)} end" for name in others)
            values = [each for at in range(1, len(others) + 1) for row in some for each in (row[0], row[at])]
            sql = f"update {table} force index (primary) set {changes} where {key} in ?"
            self.command(sql, [*values, [row[0] for row in some]])

    def upsert(self, table: str, key: str, columns: str, rows: Sequence[Row], *, add: bool = False) -> None:
        changes = ", ".join(f"{name} = {f'{name} + ' * add}values({name})" for name in columns.split(", "))
        self.insert(table, f"{key}, {columns}", rows, f" on duplicate key update {changes}")
