"""The audit trail as it is stored: one shared value for each action of an operator.

A record's id begins with its time, counted down. So in order of key the newest comes first, and a page, or
all that is past its retention, is one range of keys. An action's token begins in the same way.
"""

import re
import secrets
import time
from collections.abc import Iterator
from typing import Literal

import msgspec

from nexjob_core.fleet.shared import SharedMap
from nexjob_core.store import Put, Store

SILENCE = 300.0
"""A running action that has not written its record for this long has lost its process."""
TOKEN_LIFE = 86400.0
"""An older token is refused, so its receipt is no longer needed."""

_END_OF_TIME = 10**16 - 1


class AuditRecord(msgspec.Struct, frozen=True):
    id: str
    at: float
    who: str
    via: str
    origin: str
    """The login and host of the process, or the address of the dashboard's client."""
    action: str
    """Named as its command is."""
    target: dict[str, str]
    outcome: Literal["running", "done", "failed", "interrupted"] = "running"
    taken: int | None = None
    """How many jobs, if it acts on jobs. Unless it is done, it may have taken one page more."""
    note: str = ""


class Receipt(msgspec.Struct, frozen=True):
    """Shows that a token has been used. Once its action has ended, it has what the operator was told."""

    said: str = ""
    tone: str = "busy"


AUDIT = SharedMap("audit", AuditRecord)
RECEIPTS = SharedMap("receipt", Receipt)
_decode = msgspec.json.Decoder(AuditRecord).decode


def new_id(at: float) -> str:
    # The store's clock may give two actions the same time, and a Harness's stands still.
    return f"{_countdown(at)}{2**64 - 1 - time.time_ns():016x}{secrets.token_hex(2)}"


def new_token(at: float) -> str:
    """For one offer of an action, such as a button. `at` is when the operator was shown it."""
    return _countdown(at) + secrets.token_hex(8)


def time_of(token: str) -> float | None:
    """None if that is no token."""
    return (_END_OF_TIME - int(token[:16])) / 1e6 if re.fullmatch(r"[0-9]{16}[0-9a-f]{16}", token) else None


def is_unseen(changed_at: float | None, saw_at: float | None) -> bool:
    """Whether a change came after the operator looked. With no page, there is no such time."""
    return changed_at is not None and saw_at is not None and changed_at > saw_at


def records(
    store: Store, app: str, *, size: int, start: str = "", until: float | None = None
) -> Iterator[AuditRecord]:
    """Newest first, from the record whose id is `start`. It reads `size` of them at a time."""
    start = start if until is None else max(start, _countdown(until))
    while True:
        page = store.shared_values(AUDIT.key(app, ""), size + 1, start)
        for shared in page[:size]:
            record = _decode(shared.value)
            is_lost = record.outcome == "running" and shared.age > SILENCE
            yield msgspec.structs.replace(record, outcome="interrupted") if is_lost else record
        if len(page) <= size:
            return
        start = page[size].key.removeprefix(AUDIT.key(app, ""))


def prune_records(store: Store, app: str, before: float, limit: int) -> int:
    """Deletes up to `limit` records from before that time, and says how many."""
    return _prune(store, AUDIT.key(app, ""), before, limit)


def prune_receipts(store: Store, app: str, now: float) -> None:
    """Each action that leaves a receipt calls this, so they cannot pile up."""
    _prune(store, RECEIPTS.key(app, ""), now - 2 * TOKEN_LIFE, 100)


def _prune(store: Store, prefix: str, before: float, limit: int) -> int:
    if old := store.shared_values(prefix, limit, _countdown(before)):
        store.put([Put(shared.key, None) for shared in old])
    return len(old)


def _countdown(at: float) -> str:
    return f"{_END_OF_TIME - min(max(int(at * 1e6), 0), _END_OF_TIME):016}"
