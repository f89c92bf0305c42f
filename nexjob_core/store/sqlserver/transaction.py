"""Writes the relational store's statements as SQL Server wants them."""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nexjob_core.store.relational.server import ServerTransaction
from nexjob_core.store.relational.server.connections import in_batches
from nexjob_core.store.relational.statements import Parts, Statements
from nexjob_core.store.relational.transaction import Answer, Row
from nexjob_core.store.sqlserver.errors import check_settings
from nexjob_core.store.sqlserver.parameters import Parameters
from nexjob_core.store.values import State

MARK = "nexjob lock "

# From a `select` to its own `limit`, past any brackets that open and close between them.
_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_LIMITED = rf"\bselect( distinct)?((?:(?!\bselect\b)[^()]|{_BRACKETS})*?)\slimit (:?\w+)"

STATEMENTS = Statements(
    Path(__file__).with_name("statements.sql"),
    [
        (r"limit 1 offset (:\w+)", r"offset \1 rows fetch next 1 rows only"),
        # TOP takes zero, which FETCH refuses. The second pass is for subqueries.
        *[(_LIMITED, r"select\1 top (\3)\2")] * 2,
        # A join hint would fix the order of all the joins, so that a list could not come first.
        (r"cross join", "join"),
        (r"\) -priority", ") 0 - priority"),
        (r"\blength\(", "datalength("),
        (r"outcome is not null and noted = 0", "is_ended = 1"),
        # A write that scanned would wait for rows that a trigger or a caller has yet to commit.
        (r"(?s)^delete from (\w+).*?\swhere ", r"delete \1 from \1 with (forceseek) where "),
        (r"(?s)^update (\w+).*?\s(set .*?)\swhere ", r"update \1 \2 from \1 with (forceseek) where "),
        (r"not indexed", "with (forceseek)"),
        (r"nexjob_live_in_flight", "nexjob_live_ready"),
        (r"indexed by (\w+)", r"with (index(\1))"),
        # Compared with text, the column would be converted, and its index would be of no use.
        *[(re.escape(f"'{state.value}'"), f"0x{state.value.encode().hex()}") for state in State],
    ],
)


def render(sql: str, values: Sequence[Any]) -> str:
    parameters, left = Parameters(), iter(values)
    if sql.startswith(("set ", "if ", "commit ")):  # `sp_executesql` cannot change the session
        return re.sub(r"\?", lambda _: f"{next(left):d}", sql)
    return parameters.call(re.sub(r"\?", lambda _: parameters.value(next(left)), sql))


class SqlServerTransaction(ServerTransaction):
    statements = STATEMENTS
    render = staticmethod(render)
    _settings: Answer | None = None

    def lock_ids(self) -> None:
        """The settings can change while the server runs, so they are checked whenever jobs are stored."""
        super().lock_ids()
        self._settings = self._settings or self.ask("settings")

    def commit(self) -> None:
        if self._settings:
            check_settings(*self._settings()[0])
        super().commit()

    def change(self, name: str, /, **values: Any) -> None:
        if patience := values.get("patience"):
            values |= {"patience_ms": 1000 * patience, "lock": f"nexjob_{name}", "mark": f"{MARK}{patience}"}
        super().change("take_lock" if name.startswith("lock") else name, **values)

    def ask(self, name: str, parts: Parts = (), /, **values: object) -> Answer:
        if "tag" in values:
            values["tag_line"] = f"\n{json.dumps(values['tag'])}"
        return super().ask(name, parts, **values)

    def insert_columns(self, table: str, columns: Mapping[str, Sequence[Any]]) -> None:
        """Tags are stored in ASCII with one on each line, so that a plain search finds exactly one."""
        if "tags" in columns:
            tags = [each and json.dumps(json.loads(each), indent=0) for each in columns["tags"]]
            columns = {**columns, "tags": tags}
        super().insert_columns(table, columns)

    def insert(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        for parameters, given, source in _sources(rows, keys=0):
            sql = f"insert into {table} ({columns}) select {', '.join(given)} from {source}"
            self.hold_back(parameters.call(sql))

    def update(self, table: str, columns: str, rows: Sequence[Row]) -> None:
        self._merge(table, columns, 1, rows, add=False, insert=False)

    def upsert(self, table: str, key: str, columns: str, rows: Sequence[Row], *, add: bool = False) -> None:
        if table == "nexjob_wakeups":  # which is written without the write lock
            self.change("lock_wakeups", patience=self.patience)
        self._merge(table, f"{key}, {columns}", key.count(",") + 1, rows, add=add, insert=True)

    def _merge(self, table: str, names: str, keys: int, rows: Sequence[Row], add: bool, insert: bool) -> None:
        latest = rows if add else list({tuple(row[:keys]): row for row in rows}.values())
        for parameters, given, source in _sources(latest, keys):
            pairs, target = list(zip(names.split(", "), given, strict=True)), f"{table} with (forceseek)"
            match = " and ".join(f"{name} = {value}" for name, value in pairs[:keys])
            changes = ", ".join(f"{name} = {f'{name} + ' * add}{value}" for name, value in pairs[keys:])
            sql = f"update {table} set {changes} from {source} join {target} on {match}"
            if insert:
                sql += f"; insert into {table} ({names}) select {', '.join(given)} from {source} "
                sql += f"where not exists (select 1 from {target} where {match})"
            self.hold_back(parameters.call(sql))


def _sources(rows: Sequence[Row], keys: int) -> Iterator[tuple[Parameters, list[str], str]]:
    for some in in_batches(rows, 2**18, lambda row: sum(map(sys.getsizeof, row))):
        parameters = Parameters()
        yield parameters, *parameters.table(list(zip(*some, strict=True)), keys)
