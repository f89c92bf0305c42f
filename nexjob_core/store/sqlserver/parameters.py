"""Passes values to `sp_executesql`, so that the server compiles each statement once.

Text goes as the hex of its UTF-8. In a quoted literal, the server would drop a backslash that ends a line.
"""

import sys
from collections.abc import Sequence
from typing import Any

from nexjob_core.store.relational.transaction import to_json


class Parameters:
    """Those of one statement. Each method takes values, and returns the SQL that stands for them."""

    def __init__(self) -> None:
        self._literals: dict[str, str] = {}

    def value(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            if len(value) == 1:
                return f"({self.value(value[0])})"
            (item,), source = self.table([value], keys=1)
            return f"(select {item} from {source})"
        if isinstance(value := _plain(value), bytes):
            return self._add(f"varbinary({8000 if len(value) <= 8000 else 'max'})", f"0x{value.hex()}")
        if isinstance(value, float):
            return self._add("float", f"{value:.16e}")
        return "null" if value is None else self._add("bigint", f"{value:d}")

    def table(self, columns: Sequence[Sequence[Any]], keys: int = 0) -> tuple[list[str], str]:
        """An expression for each column, and the source of their rows. The first `keys` can be looked up.

        Any number of rows takes two parameters: all their bytes end to end, and JSON with their numbers and
        the places of their bytes. So neither the limit of 2,100 parameters applies, nor that of 1,000 rows.
        """
        name, joined, starts = f"@p{len(self._literals)}", bytearray(), dict[bytes, int]()
        expressions, fields = list[str](), list[tuple[str, list[Any]]]()
        for column in (list(map(_plain, each)) for each in columns):
            kinds, field = set(map(type, column)) - {type(None)}, f"f{len(fields)}"
            if bytes in kinds:
                for item in column:
                    if item is not None and item not in starts:
                        starts[item] = len(joined) + 1
                        joined += item
                part = f"substring({name}, {field}, f{len(fields) + 1})"
                expressions.append(f"cast({part} as varbinary(8000))" if len(expressions) < keys else part)
                fields += [("int", list(map(starts.get, column))), ("int", [len(it or b"") for it in column])]
            else:
                expressions.append(field if kinds else "null")
                fields.append(("float" if float in kinds else "bigint", column))
        self._add("varbinary(max)", f"0x{joined.hex()}")
        rows = to_json(list(zip(*(column for _, column in fields), strict=True)))
        shape = ", ".join(f"f{at} {kind} '$[{at}]'" for at, (kind, _) in enumerate(fields))
        return expressions, f"openjson({self._add('nvarchar(max)', f'N{rows!r}')}) with ({shape}) given"

    def call(self, sql: str) -> str:
        texts = [sql.replace("'", "''"), *filter(None, [", ".join(self._literals)])]
        return "exec sp_executesql " + ", ".join([*(f"N'{it}'" for it in texts), *self._literals.values()])

    def _add(self, kind: str, literal: str) -> str:
        self._literals[f"{(name := f'@p{len(self._literals)}')} {kind}"] = literal
        return name


def _plain(value: Any) -> Any:
    if isinstance(value, float):  # SQL Server has no infinity
        return max(-sys.float_info.max, min(float(value), sys.float_info.max))
    return value.encode() if isinstance(value, str) else int(value) if isinstance(value, int) else value
