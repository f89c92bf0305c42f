"""Reads and writes the fleet's shared values, each kind through a typed map."""

from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import msgspec

from nexjob_core.errors import Conflict, StoreUnavailable
from nexjob_core.fleet.values import (
    BindingSettings,
    BreakerSettings,
    Fired,
    Flag,
    Gap,
    Hours,
    Identity,
    JobSettings,
    LeaseOwner,
    PausedQueues,
    Process,
    Roster,
    ScheduleSettings,
    Server,
    ThrottleSettings,
    Wiring,
)
from nexjob_core.policies.breaker import Circuit
from nexjob_core.policies.throttle import TenantUsages, Usage
from nexjob_core.store import ABSENT, Put, Store
from nexjob_core.support.backoff import tries

T = TypeVar("T")


class Entry(NamedTuple, Generic[T]):
    value: T
    version: int
    age: float


class SharedMap(Generic[T]):
    """The shared values of one kind, kept under `<app>/<kind>/<name>`."""

    def __init__(self, kind: str, value: type[T]) -> None:
        self._kind = kind
        self._decode = msgspec.json.Decoder(value).decode

    def read(self, store: Store, app: str) -> dict[str, Entry[T]]:
        prefix = self.key(app, "")
        return {
            shared.key.removeprefix(prefix): Entry(self._decode(shared.value), shared.version, shared.age)
            for shared in store.shared_values(prefix)
        }

    def values(self, store: Store, app: str) -> dict[str, T]:
        return {name: entry.value for name, entry in self.read(store, app).items()}

    def get(self, store: Store, app: str, name: str) -> Entry[T] | None:
        key = self.key(app, name)
        found = (shared for shared in store.shared_values(key) if shared.key == key)
        return next((Entry(self._decode(each.value), each.version, each.age) for each in found), None)

    def update(
        self,
        store: Store,
        app: str,
        name: str,
        default: T,
        change: Callable[[T], T],
        *,
        delete_default: bool = False,
        guess: Entry[T] | None = None,
    ) -> Entry[T]:
        """Compares and swaps, and tries again if another process was quicker.

        So `change` may run more than once. A right `guess` at what is stored saves reading it.
        """
        for _ in tries():
            entry, guess = guess or self.get(store, app, name) or Entry(default, ABSENT, 0.0), None
            if (changed := change(entry.value)) == entry.value:
                return entry
            with suppress(Conflict):
                is_deleted = delete_default and changed == default
                store.put([put := self.put(app, name, None if is_deleted else changed, entry.version)])
                return Entry(changed, ABSENT if is_deleted else put.version, 0.0)
        raise StoreUnavailable(f"The store is busy: other processes keep changing {self.key(app, name)}.")

    def put(self, app: str, name: str, value: T | None, expected: int | None = None) -> Put:
        return Put(self.key(app, name), None if value is None else msgspec.json.encode(value), expected)

    def key(self, app: str, name: str) -> str:
        return f"{app}/{self._kind}/{name}"


APPS = SharedMap("app", Flag)
"""The names of the store's apps. They are kept under the app name ""."""
JOBS = SharedMap("job", JobSettings)
BINDINGS = SharedMap("binding", BindingSettings)
WIRINGS = SharedMap("wiring", Wiring)
SCHEDULE_SETTINGS = SharedMap("schedule-settings", ScheduleSettings)
THROTTLE_SETTINGS = SharedMap("throttle-settings", ThrottleSettings)
BREAKER_SETTINGS = SharedMap("breaker-settings", BreakerSettings)
PROCESSES = SharedMap("process", Process)
ANNOUNCED = WIRINGS, SCHEDULE_SETTINGS, THROTTLE_SETTINGS, BREAKER_SETTINGS
ROSTER = SharedMap("roster", Roster)
GAPS = SharedMap("gap", Gap)
PAUSED_BINDINGS = SharedMap("paused-binding", Flag)
PAUSED_SCHEDULES = SharedMap("paused-schedule", Flag)
PAUSED_QUEUES = SharedMap("paused-queues", PausedQueues)
CANCELS = SharedMap("cancel", Flag)
THROTTLES = SharedMap("throttle", Usage)
TENANT_THROTTLES = SharedMap("tenant-throttle", TenantUsages)
INVITATIONS = SharedMap("invitation", Flag)
CIRCUITS = SharedMap("circuit", Circuit)
SCHEDULES = SharedMap("schedule", Fired)
LAST_PASSES = SharedMap("chore", Fired)
LEASES = SharedMap("lease", LeaseOwner)
RECEIVING = SharedMap("receiving", Hours)
IDENTITY = SharedMap("identity", Identity)
SERVER = SharedMap("server", Server)


def tenant_circuits(queue: str) -> SharedMap[Circuit]:
    """By tenant. No queue's name has a tab, so none of these is a prefix of another's."""
    return SharedMap(f"tenant-circuit/{queue}\t", Circuit)
