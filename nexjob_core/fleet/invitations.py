"""How workers tell triggers that a job runs so quickly that its tenants need not take turns.

Only then do its messages go to a log. An invitation lapses, so with no worker they are stored as rows.
"""

import math
import time

from nexjob_core.fleet.shared import INVITATIONS
from nexjob_core.fleet.values import Flag
from nexjob_core.store import Store
from nexjob_core.store.log_protocol import logs_tenants

LASTS = 2.5
RENEW_INTERVAL = 0.5
READ_INTERVAL = 0.1


class Inviter:
    def __init__(self, store: Store, app: str) -> None:
        self._store = store
        self._app = app
        self._names: set[str] = set()
        self._renew_at = math.inf

    def invite_only(self, names: set[str]) -> None:
        is_due = names != self._names or (names and time.monotonic() >= self._renew_at)
        if is_due and logs_tenants(self._store):
            changes = dict.fromkeys(self._names) | dict.fromkeys(names, Flag())
            self._store.put([INVITATIONS.put(self._app, name, flag) for name, flag in changes.items()])
            self._names, self._renew_at = names, time.monotonic() + RENEW_INTERVAL


class Invited:
    def __init__(self, store: Store, app: str) -> None:
        self._store = store
        self._app = app
        self._names: set[str] = set()
        self._read_at = -math.inf

    def names(self) -> set[str]:
        if time.monotonic() - self._read_at >= READ_INTERVAL and logs_tenants(self._store):
            stored = INVITATIONS.read(self._store, self._app)
            self._names = {name for name, entry in stored.items() if entry.age < LASTS}
            self._read_at = time.monotonic()
        return self._names
