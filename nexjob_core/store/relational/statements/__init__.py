"""The store's SQL, in the files beside this one. It is what every database accepts, with these additions.

| Phrase | Meaning |
|---|---|
| `:name` | A value. After `in`, it is a list |
| `limit :n`, `limit 1 offset :n` | As in SQLite. It always follows an `order by` |
| `indexed by name` | Read the table through that index. It comes after the table's alias |
| `not indexed` | Read the table through its primary key |
| `cross join … on` | An inner join that must read its left side first |

A dialect rewrites the phrases that its database lacks. It also has a file of statements of its own, which
adds those in `OWN` and may replace any other.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nexjob_core.store.sql import named_blocks

OWN = ("has_schema", "stage", "with_tag")

_FOLDER = Path(__file__).parent
_SHARED = {name: sql for path in _FOLDER.glob("*.sql") for name, sql in named_blocks(path).items()}
INVARIANTS = list(named_blocks(_FOLDER / "verify.sql"))

Parts = tuple[tuple[str, str], ...]
"""The SQL that goes in the place of each `{name}` of a statement."""


class Statement(NamedTuple):
    """SQL with a `?` for each value, and the names of those values."""

    sql: str
    names: tuple[str, ...]


class Statements:
    """`phrases` are regular expressions, each with its replacement."""

    def __init__(self, own: Path, phrases: Sequence[tuple[str, str]] = ()) -> None:
        blocks = _SHARED | named_blocks(own)
        self.texts = {name: re.sub(r"--.*\n?", "", sql).strip() for name, sql in blocks.items()}
        if missing := set(OWN) - self.texts.keys():
            raise LookupError(f"{own} lacks the statements {sorted(missing)}.")
        self._phrases = phrases
        self.get = lru_cache(maxsize=1024)(self._translate)

    def _translate(self, name: str, parts: Parts) -> Statement:
        sql = self.texts[name].format_map(dict(parts))
        for phrase, replacement in self._phrases:
            sql = re.sub(phrase, replacement, sql)
        return Statement(re.sub(r":\w+", "?", sql), tuple(re.findall(r":(\w+)", sql)))
