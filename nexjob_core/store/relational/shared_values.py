"""Reads and writes shared values."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from nexjob_core.store.relational.transaction import Row, Transaction, in_powers_of_two
from nexjob_core.store.rules import check_versions, expectations
from nexjob_core.store.values import LARGEST_ID, Put, SharedValue

_AT_ONCE = 512
_LAST_CHARACTER = chr(sys.maxunicode)


def starting_with(transaction: Transaction, prefix: str, limit: int | None, start: str) -> list[SharedValue]:
    most = LARGEST_ID if limit is None else limit
    rows = transaction.rows("shared_values", first=prefix + start, past=_past(prefix), limit=most)
    return _with_ages(transaction, rows)


def within_bytes(transaction: Transaction, prefix: str, limit: int, max_bytes: int) -> list[SharedValue]:
    sizes = dict(transaction.rows("sizes_of_shared_values", first=prefix, past=_past(prefix), limit=limit))
    names = list(sizes)[: bisect_left(list(accumulate(sizes.values())), max_bytes) + 1]
    return _with_ages(transaction, transaction.rows("named_shared_values", names=names))


def checker(transaction: Transaction, expected: Mapping[str, int]) -> Callable[[], None]:
    """Asks for the versions now. What it returns raises Conflict if one is not as expected."""
    answers = [transaction.ask("versions", names=some) for some in in_powers_of_two(list(expected), _AT_ONCE)]
    return lambda: check_versions(expected, dict(row for answer in answers for row in answer()))


def put(transaction: Transaction, puts: Sequence[Put]) -> None:
    checker(transaction, expectations(puts))()
    written = [(put.key, put.value, put.version, transaction.now) for put in puts if put.value is not None]
    transaction.upsert("nexjob_shared_values", "name", "value, version, written_at", written)
    for names in in_powers_of_two([put.key for put in puts if put.value is None], _AT_ONCE):
        transaction.change("delete_shared_values", names=names)


def _past(prefix: str) -> str:
    """The first text that sorts after all those with this prefix."""
    if not (stem := prefix.rstrip(_LAST_CHARACTER)):
        return _LAST_CHARACTER * 256
    following = ord(stem[-1]) + 1
    return stem[:-1] + chr(0xE000 if following == 0xD800 else following)  # surrogates are not characters


def _with_ages(transaction: Transaction, rows: list[Row]) -> list[SharedValue]:
    now = transaction.now
    return [SharedValue(key, value, version, max(0.0, now - at)) for key, value, version, at in rows]
