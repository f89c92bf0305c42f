"""The stretches of a log that a binding could not read. They add up until an operator acknowledges them."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from nexjob_core.errors import ConfigError, Conflict
from nexjob_core.fleet.audit import is_unseen
from nexjob_core.fleet.shared import GAPS, Entry
from nexjob_core.fleet.values import Gap
from nexjob_core.store import ABSENT, Put, Store
from nexjob_core.support.text import counted, storable

LONGEST_TEXT = 8000


def read_gaps(store: Store, app: str, now: float) -> dict[str, Gap]:
    return {binding: _dated(entry, now) for binding, entry in GAPS.read(store, app).items()}


def adding_gaps(store: Store, app: str, binding: str, sentences: Sequence[str], lost: int) -> Put:
    """The write that adds these. It conflicts with another process's, so that neither is lost."""
    entry, now = GAPS.get(store, app, binding), store.info().now
    old = _dated(entry, now) if entry else Gap("", count=0, since=now)
    text = storable(" ".join([old.text, *sentences]).strip(), LONGEST_TEXT)
    total = Gap(text, old.count + len(sentences), old.lost + lost, old.since)
    return GAPS.put(app, binding, total, entry.version if entry else ABSENT)


def acknowledge_gaps(store: Store, app: str, binding: str, saw_at: float | None) -> Gap:
    """Removes and returns them, unless one has come since the operator looked."""
    now, entry = store.info().now, GAPS.get(store, app, binding)
    if entry is not None and not is_unseen(now - entry.age, saw_at):
        with suppress(Conflict):
            store.put([GAPS.put(app, binding, None, entry.version)])
            return entry.value
    raise ConfigError(f"The gaps of {binding} have changed since you looked. Read them again first.")


def gaps_text(gap: Gap) -> str:
    return counted(gap.count, "gap") + (f", of at least {counted(gap.lost, 'message')}" if gap.lost else "")


def _dated(entry: Entry[Gap], now: float) -> Gap:
    return entry.value if entry.value.since is not None else replace(entry.value, since=now - entry.age)
