"""The statements of the .sql files, and those that call the schema's functions."""

from collections.abc import Sequence
from functools import cache
from itertools import count, islice
from pathlib import Path

from nexjob_core.store.sql import named_blocks

Call = tuple[bytes, Sequence[object]]
"""A statement, and the values of its `$1`, `$2` and so on."""


def function_call(name: str, *arguments: object) -> Call:
    """A list is the fields of a composite type."""
    shape = tuple([len(each) if type(each) is list else None for each in arguments])
    values: list[object] = []
    for each in arguments:
        values += each if isinstance(each, list) else [each]
    return _calling(name, shape), values


@cache
def _calling(name: str, shape: tuple[int | None, ...]) -> bytes:
    places = map("${}".format, count(1))
    arguments = [
        next(places) if size is None else f"row({', '.join(islice(places, size))})" for size in shape
    ]
    return f"select * from nexjob_store.{name}({', '.join(arguments)})".encode()


def _statements(file: str, direction: str = "") -> dict[str, bytes]:
    """Each `{name}` is replaced by the block of that name."""
    blocks: dict[str, str] = {}
    for name, block in named_blocks(Path(__file__).with_name(file)).items():
        blocks[name] = block.format(direction=direction, **blocks)
    return {f"{name} {direction}".strip(): block.encode() for name, block in blocks.items()}


QUERIES = _statements("queries.sql")
INVARIANTS = _statements("verify.sql")
SEARCHES = _statements("search.sql") | _statements("search.sql", "desc")
