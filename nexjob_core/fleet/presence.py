"""Whether each job, queue, binding, schedule, throttle and breaker is still in an app's code.

A heartbeat says what its process declares. The roster remembers which kinds of process last declared each
thing. Once none declares it, the thing has been removed if such processes are running again. If they are not,
it has only stopped, which is an outage. In doubt it counts as stopped, so that no outage is hidden.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from enum import StrEnum

from msgspec.structs import replace

from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import BREAKER_SETTINGS, CIRCUITS, ROSTER, THROTTLE_SETTINGS
from nexjob_core.fleet.values import Kind, Listing, Process, Role, Roster
from nexjob_core.policies.breaker import Circuit
from nexjob_core.store import ABSENT, Store

LONGEST_ROLLOUT = 3600.0
"""Processes that look alike, and differ for longer than this, are not two versions of one deployment."""
FORGOTTEN_AFTER = 7 * 86400.0


class Presence(StrEnum):
    DECLARED = "declared"
    """A live process that would run it declares it."""
    STOPPED = "stopped"
    """No process that would declare it is alive."""
    REMOVED = "removed"
    """The processes that declared it have been replaced by ones that do not."""


class Census:
    """What an app's live processes declare at one moment. It takes two reads of shared values."""

    def __init__(self, store: Store, app: str, live: Collection[Process] | None = None) -> None:
        self._store, self._app = store, app
        # The roster is read first, so that `record` cannot overwrite what a process that joins has written.
        stored = ROSTER.get(store, app, "")
        self._roster, self.version = (stored.value, stored.version) if stored else ({}, ABSENT)
        self._declarers: defaultdict[tuple[Kind, str], set[Role | None]] = defaultdict(set)
        self._versions: set[tuple[Role, frozenset[tuple[Kind, str]]]] = set()
        for process in live_processes(store, app).values() if live is None else live:
            things = frozenset(self._declared_by(process))
            for thing in things:
                self._declarers[thing].add(process.role)
            if process.role is not None:
                self._versions.add((process.role, things))

    def of(self, kind: Kind, name: str) -> Presence:
        if (kind, name) in self._declarers:
            return Presence.DECLARED
        listing = self._listing(kind, name)
        is_replaced = listing.roles and all(self._is_lacked(kind, name, role) for role in listing.roles)
        return Presence.REMOVED if is_replaced or listing.removed_at is not None else Presence.STOPPED

    def is_removed(self, kind: Kind, name: str) -> bool:
        return self.of(kind, name) is Presence.REMOVED

    def removed(self) -> Iterator[tuple[Kind, str, float | None]]:
        """Each removed thing, and since when. That is None until a process has recorded it."""
        for kind in Kind:
            for name, listing in sorted(self._roster.get(kind, {}).items()):
                if self.is_removed(kind, name):
                    yield kind, name, listing.removed_at

    def circuits(self) -> dict[str, Circuit]:
        """By queue, without those that removed breakers have left behind."""
        stored = CIRCUITS.values(self._store, self._app)
        return {queue: each for queue, each in stored.items() if not self.is_removed(Kind.BREAKER, queue)}

    def record(self, now: float) -> None:
        """Brings the roster up to date, or raises Conflict."""
        listed = ((kind, name) for kind, names in self._roster.items() for name in names)
        roster: Roster = {}
        for kind, name in {*listed, *self._declarers}:
            roster.setdefault(kind, {})[name] = self._reviewed(kind, name, now)
        if roster != self._roster:
            self._store.put([ROSTER.put(self._app, "", roster, self.version)])

    def roster_without(self, kind: Kind, name: str) -> Roster:
        others = {other: listing for other, listing in self._roster.get(kind, {}).items() if other != name}
        return self._roster | {kind: others}

    def _reviewed(self, kind: Kind, name: str, now: float) -> Listing:
        old = self._listing(kind, name)
        if (kind, name) not in self._declarers:
            is_new = old.removed_at is None and self.is_removed(kind, name)
            return Listing(removed_at=now) if is_new else replace(old, stopped_at=old.stopped_at or now)
        roles = frozenset(role for role in self._declarers[kind, name] if role is not None)
        if not any(self._is_lacked(kind, name, role) for role in roles):
            return Listing(roles)
        since = now if old.disputed_at is None else old.disputed_at
        return Listing(roles if now - since < LONGEST_ROLLOUT else frozenset(), disputed_at=since)

    def _listing(self, kind: Kind, name: str) -> Listing:
        return self._roster.get(kind, {}).get(name) or Listing()

    def _is_lacked(self, kind: Kind, name: str, declarer: Role) -> bool:
        """Whether a live process could stand in for the declarer, and does not declare the thing."""
        return any(
            role.stands_in_for(declarer, kind) and (kind, name) not in things
            for role, things in self._versions
        )

    def _declared_by(self, process: Process) -> Iterator[tuple[Kind, str]]:
        yield from ((Kind.BINDING, state.name) for state in process.bindings)
        yield from ((kind, name) for kind, names in process.declares.items() for name in names)
        if (worker := process.worker) is None:
            return
        yield from ((Kind.JOB, name) for name in worker.jobs)
        yield from ((Kind.SCHEDULE, name) for name in process.schedules)
        if process.role is None:  # release 0.1.0 does not say which of these it has, so it may have any
            yield from ((Kind.THROTTLE, name) for name in THROTTLE_SETTINGS.read(self._store, self._app))
            yield from ((Kind.BREAKER, name) for name in BREAKER_SETTINGS.read(self._store, self._app))
