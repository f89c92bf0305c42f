"""Runs the relational store's statements, each at once."""

import sqlite3
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from nexjob_core.store.relational.statements import Statements
from nexjob_core.store.relational.transaction import Answer, Row, Transaction, in_powers_of_two, to_json

STATEMENTS = Statements(Path(__file__).with_name("statements.sql"))


class SqliteTransaction(Transaction):
    statements, now = STATEMENTS, 0.0

    def __init__(self, connection: sqlite3.Connection, now: float, *, has_log: bool) -> None:
        super().__init__()
        self.connection, self.now, self.has_log = connection, now, has_log

    def lock(self) -> None:
        """A write has had the file's one lock from its beginning."""

    lock_ids = lock

    def query(self, sql: str, values: Sequence[object]) -> Answer:
        rows = self.connection.execute(*_with_lists(sql, values)).fetchall()
        return lambda: rows

    def command(self, sql: str, values: Sequence[object]) -> None:
        self.connection.execute(*_with_lists(sql, values))

    def insert(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        self._batch(f"insert into {table} ({columns}) values {{}}", rows)

    def update(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        key, *others = columns.split(", ")
        changes = ", ".join(f"{name} = new.{name}" for name in others)
        sql = f"update {table} set {changes} from new where {table}.{key} = new.{key}"
        self._batch(f"with new ({columns}) as (values {{}}) {sql}", rows)

    def upsert(self, table: str, key: str, columns: str, rows: Sequence[Row], *, add: bool = False) -> None:
        changes = ", ".join(f"{name} = {f'{name} + ' * add}excluded.{name}" for name in columns.split(", "))
        self._batch(
            f"insert into {table} ({key}, {columns}) values {{}} on conflict do update set {changes}", rows
        )

    def _batch(self, sql: str, rows: Sequence[Row]) -> None:
        """`executemany` gives up the GIL at every row, and a busy handler would then keep the file locked."""
        for some in in_powers_of_two(rows, 256):
            placeholders = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self.connection.execute(sql.format(placeholders), list(chain.from_iterable(some)))


def _with_lists(sql: str, values: Sequence[object]) -> tuple[str, Sequence[object]]:
    """A list travels as JSON, so that one prepared statement serves every length. JSON cannot carry bytes."""
    if list not in map(type, values):
        return sql, values
    *texts, end = sql.split("?")
    sql, flat = "", list[object]()
    for text, value in zip(texts, values, strict=True):
        if not isinstance(value, list):
            sql, flat = f"{sql}{text}?", [*flat, value]
        elif isinstance(value[0], bytes):
            sql, flat = f"{sql}{text}({','.join('?' * len(value))})", flat + value
        else:
            sql, flat = f"{sql}{text}(select value from json_each(?))", [*flat, to_json(value)]
    return sql + end, flat
