"""Who is acting, and the record that each of their actions leaves in the audit trail."""

import getpass
import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec.structs import replace

from nexjob_core.errors import Conflict, NexJobError
from nexjob_core.fleet.audit import AUDIT, RECEIPTS, AuditRecord, Receipt, new_id, prune_receipts, time_of
from nexjob_core.store import ABSENT, Put, Store
from nexjob_core.support import validation
from nexjob_core.support.text import one_line, storable

log = logging.getLogger("nexjob")

LONGEST_TEXT = 2000
SIGN_OF_LIFE = 10.0
"""How often an action that is finding nothing to take writes its record all the same."""


class Repeated(NexJobError):
    """The actor's token has been used, so nothing was done."""


class Actor(NamedTuple):
    who: str
    via: str
    origin: str
    token: str | None = None
    """With one, only one action goes through, however often and to whichever process it is sent."""

    @property
    def saw_at(self) -> float | None:
        """When the actor was shown what they are acting on. What has happened since is left alone."""
        return None if self.token is None else time_of(self.token)

    @classmethod
    def of_this_process(cls, via: str) -> "Actor":
        try:
            login = getpass.getuser()
        except (KeyError, OSError):  # a container's user often has no name
            login = f"uid {os.getuid()}"
        who = os.environ.get("NEXJOB_OPERATOR") or os.environ.get("SUDO_USER") or login
        return cls(who, via, f"{login}@{socket.gethostname()}")

    def named(self, by: str | None) -> "Actor":
        return self if by is None else self._replace(who=validation.label(by, "by"))


class Recording:
    """The record of an action that is under way."""

    def __init__(self, store: Store, app: str, record: AuditRecord, *also: Put) -> None:
        self._store, self._app, self._record = store, app, record
        self.note = ""
        """What else to say of the outcome. It must hold nothing from a message."""
        self.jobs: Sequence[int] = ()
        """The ids of the first jobs that it was given, for the log."""
        self.write(*also)

    def took(self, jobs: int) -> None:
        """Adds to the count. It is stored at once, so that it outlasts the process."""
        if jobs or time.monotonic() - self._written_at > SIGN_OF_LIFE:
            self.write(taken=(self._record.taken or 0) + jobs)

    def write(self, *also: Put, **changes: Any) -> None:
        self._record = replace(self._record, note=self.note, **changes)
        self._store.put([AUDIT.put(self._app, self._record.id, self._record), *also])
        self._written_at = time.monotonic()

    def __str__(self) -> str:
        record = self._record
        target = "".join(f" {name}={text}" for name, text in record.target.items())
        taken = "" if record.taken is None else f"took {record.taken:,}"
        ids = f"first ids {','.join(map(str, self.jobs))}" if self.jobs else ""
        outcome = "; ".join(filter(None, [record.outcome, taken, record.note, ids]))
        who = f"{record.who} ({record.via}, {record.origin})"
        return f"{who} ran `{record.action}{target}` in {self._app}: {outcome}"


@contextmanager
def recorded(
    store: Store, app: str, actor: Actor, action: str, target: Mapping[str, str], *, takes_jobs: bool = False
) -> Iterator[Recording]:
    """Writes the record before the block runs, so that no action can go without one, and again after it."""
    now, shown = store.info().now, {name: _one_line(text) for name, text in target.items()}
    who, via, origin = map(_one_line, (actor.who, actor.via, actor.origin))
    record = AuditRecord(new_id(now), now, who, via, origin, action, shown, taken=0 if takes_jobs else None)
    recording, outcome = _begin(store, app, record, actor.token), "done"
    try:
        yield recording
    except BaseException as error:
        # Only its type is kept. Its text could quote a message or a password.
        outcome = "failed" if isinstance(error, Exception) else "interrupted"
        recording.note = ", ".join(filter(None, [type(error).__name__, recording.note]))
        raise
    finally:
        try:
            recording.write(outcome=outcome)
        except NexJobError as error:  # raising would hide what became of the action itself
            log.warning("The audit trail lacks the end of `%s` (%s): %s", action, outcome, one_line(error))
        log.info("%s", recording)


def _begin(store: Store, app: str, record: AuditRecord, token: str | None) -> Recording:
    if token is None:
        return Recording(store, app, record)
    prune_receipts(store, app, record.at)
    try:
        return Recording(store, app, record, RECEIPTS.put(app, token, Receipt(), ABSENT))
    except Conflict:
        raise Repeated("That action has already been taken.") from None


def _one_line(text: str) -> str:
    return storable(text if text.isprintable() else repr(text)[1:-1], LONGEST_TEXT)
