"""What the dashboard reads from a store. The costly reads are shared by all who look at about one time."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nexjob_core.admin import causes
from nexjob_core.admin.health import Onsets, Reader
from nexjob_core.admin.loads import Load, loads
from nexjob_core.admin.names import Declared
from nexjob_core.admin.overview import Overview, overview
from nexjob_core.admin.tenants import MOST_TENANTS, TenantBreaker, tripped_breakers
from nexjob_core.app import App
from nexjob_core.app.opener import StoreOpener, lazy_store
from nexjob_core.dashboard.notices import Notices
from nexjob_core.errors import ConfigError
from nexjob_core.fleet.shared import APPS
from nexjob_core.store import JobCount, Minute, Store, TenantCount

T = TypeVar("T")

MOST_SHARED = 500
EXAMPLE_KEPT = 20.0
TENANTS_KEPT = 10.0
"""Counting by tenant reads every unfinished job that has one."""


@dataclass
class _Shared:
    value: Any = None
    stale_at: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Readings:
    def __init__(self, name: str, store: Store, declared: Callable[[], Declared]) -> None:
        self.app = name
        self.store = store
        self.declared = declared
        """What is in the app's code, if the dashboard has it."""
        self._shared: dict[Hashable, _Shared] = {}
        self._onsets = Onsets()
        self.notices = Notices(store, name)
        self.legs: list[Any] = []
        """The ways that outbound messages have been seen to go."""

    def shared(self, key: Hashable, read: Callable[[], T], seconds: float = 1.0) -> T:
        if len(self._shared) > MOST_SHARED:
            self.clear()
        entry = self._shared.setdefault(key, _Shared())
        with entry.lock:
            if time.monotonic() >= entry.stale_at:
                entry.value, entry.stale_at = read(), time.monotonic() + seconds
            value: T = entry.value
            return value

    def clear(self) -> None:
        self._shared = {}

    def job_counts(self) -> list[JobCount]:
        return self.shared("job counts", lambda: self.store.job_counts(self.app))

    def by_cause(self) -> list[JobCount]:
        return self.shared("causes", lambda: self.store.job_counts(self.app, by_cause=True))

    def groups(self) -> list[causes.Group]:
        return causes.groups(self.by_cause())

    def example(self, group: causes.Group) -> causes.Example | None:
        return self.shared(
            ("example", group.cause), lambda: causes.example(self.store, self.app, group), EXAMPLE_KEPT
        )

    def loads(self, now: float) -> defaultdict[tuple[str, str], Load]:
        return loads(self.store, self.app, self.job_counts(), now)

    def largest_tenants(self) -> list[TenantCount]:
        return self.shared("tenants", lambda: self.store.tenant_counts(self.app, MOST_TENANTS), TENANTS_KEPT)

    def tenant_breakers(self, now: float) -> dict[str, list[TenantBreaker]]:
        return self.shared("tenant breakers", lambda: tripped_breakers(self.store, self.app, now))

    def minutes(self, count: int) -> list[Minute]:
        """Those of the present minute, and of `count` before it."""
        return self.shared(
            ("minutes", count),
            lambda: self.store.minutes(self.app, self.store.info().now - 60 * count),
            max(count / 60, 1),
        )

    def health(self) -> Reader:
        return Reader(self.store, self.app, self.declared(), self.shared, onsets=self._onsets)

    def overview(self, *, counting: bool = True) -> Overview:
        """Counting reads every unfinished job. Without it, all counts of jobs are zero."""
        declared = dict(self.declared().bindings)
        return overview(self.store, self.app, declared, self.job_counts() if counting else [])


class Stores:
    """The apps on show: those that were given, or all that a store knows of."""

    def __init__(self, target: App | Sequence[App] | str) -> None:
        # Looking must change nothing, so a store that is named by its URL is never migrated.
        self._own = StoreOpener(target, migrate=False) if isinstance(target, str) else None
        given = list(target) if isinstance(target, list | tuple) else [target]
        apps = [each for each in given if isinstance(each, App)]
        if not target or (not self._own and len(apps) < len(given)):
            raise ConfigError("The dashboard takes an App, or a store's URL.")
        self._stores = [lazy_store(self._own.ready)] if self._own else [app.lazy_store for app in apps]
        self._readings = {app.name: _readings_of(app) for app in apps}

    def names(self) -> list[str]:
        return list(APPS.read(self._own.ready(), "") if self._own else self._readings)

    def readings(self, name: str) -> Readings:
        if self._own and name not in self._readings:
            self._readings.setdefault(name, Readings(name, self._stores[0], Declared))
        return self._readings[name]

    def check(self) -> None:
        for store in self._stores:
            store.info()

    def close(self) -> None:
        if self._own:
            self._own.close()


def _readings_of(app: App) -> Readings:
    return Readings(app.name, app.lazy_store, lambda: app.declared)
