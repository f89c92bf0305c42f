"""For a driver that takes values in a statement's text, and gives text back as bytes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from nexjob_core.store.relational.transaction import Row


class Literals:
    """Writes values as SQL, with a function for each type. A subclass, such as an enum, gets its base's."""

    def __init__(self, writers: Mapping[type, Callable[[Any], bytes]]) -> None:
        self._writers = {type(None): lambda _: b"null", list: self._bracketed, **writers}

    def of(self, value: object) -> bytes:
        return (self._writers.get(type(value)) or self._writer(type(value)))(value)

    def of_rows(self, rows: Sequence[Row]) -> Iterator[bytes]:
        """Each row's values, with commas between. It works a column at a time, which is faster."""
        return map(b",".join, zip(*map(self._of_column, zip(*rows, strict=True)), strict=True))

    def _of_column(self, column: Sequence[object]) -> list[bytes]:
        if column.count(column[0]) == len(column):
            return [self.of(column[0])] * len(column)
        kind, *others = set(map(type, column))
        return list(map(self.of if others else self._writer(kind), column))

    def _bracketed(self, items: list[object]) -> bytes:
        return b"(%b)" % b",".join(map(self.of, items))

    def _writer(self, kind: type) -> Callable[[Any], bytes]:
        if kind not in self._writers:
            self._writers[kind] = next(self._writers[each] for each in kind.__mro__ if each in self._writers)
        return self._writers[kind]


def decoded(rows: Sequence[Row], are_text: Sequence[bool]) -> list[Row]:
    """`are_text` says which columns to decode."""
    if not rows or not any(are_text):
        return list(rows)
    columns = [
        [each.decode() if type(each) is bytes else each for each in column] if is_text else column
        for is_text, column in zip(are_text, zip(*rows, strict=True), strict=True)
    ]
    return list(zip(*columns, strict=True))
