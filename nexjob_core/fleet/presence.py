"""Whether each job, queue, binding, schedule, throttle and breaker is still in an app's code.

A heartbeat says what its process declares. The roster remembers which kinds of process last declared each
thing. Once none declares it, the thing has been removed if such processes are running again. If they are not,
it has only stopped, which is an outage. In doubt it counts as stopped, so that no outage is hidden.

Processes that look alike may run side by side and differ. That is a rolling deploy, or two deployments with
one target. It counts as a deploy only if they share a job, and the last process that declares the thing shuts
down in good order within `LONGEST_ROLLOUT`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from enum import StrEnum

from msgspec.structs import replace

from nexjob_core.fleet.shared import BREAKER_SETTINGS, CIRCUITS, PROCESSES, ROSTER, THROTTLE_SETTINGS, Entry
from nexjob_core.fleet.values import SENDER_PREFIX, Kind, Listing, Process, Role, Roster
from nexjob_core.policies.breaker import Circuit
from nexjob_core.store import ABSENT, Store

LONGEST_ROLLOUT = 3600.0
"""Processes that look alike, and differ for longer than this, are not two versions of one deployment."""
FORGOTTEN_AFTER = 7 * 86400.0

Thing = tuple[Kind, str]


class Presence(StrEnum):
    DECLARED = "declared"
    """A live process that would run it declares it."""
    STOPPED = "stopped"
    """No process that would declare it is alive."""
    REMOVED = "removed"
    """The processes that declared it have been replaced by ones that do not."""


class Census:
    """What an app's live processes declare at one moment. It takes two reads of shared values."""

    def __init__(self, store: Store, app: str, beats: Mapping[str, Entry[Process]] | None = None) -> None:
        self._store, self._app = store, app
        # The roster is read first, so that `record` cannot overwrite what a process that joins has written.
        stored = ROSTER.get(store, app, "")
        self._roster, self.version = (stored.value, stored.version) if stored else ({}, ABSENT)
        self._declarers: defaultdict[Thing, set[Role | None]] = defaultdict(set)
        self._versions: set[tuple[Role, frozenset[Thing]]] = set()
        self._silent_for: dict[Thing, float] = {}
        for process, _, age in (PROCESSES.read(store, app) if beats is None else beats).values():
            things = frozenset(self._declared_by(process))
            if age > process.timeout:
                self._silent_for |= {each: min(age, self._silent_for.get(each, age)) for each in things}
                continue
            for thing in things:
                self._declarers[thing].add(process.role)
            if process.role is not None:
                self._versions.add((process.role, things))

    def of(self, kind: Kind, name: str) -> Presence:
        if (kind, name) in self._declarers:
            return Presence.DECLARED
        listing = self._listing(kind, name)
        is_removed = listing.removed_at is not None or self._is_replaced((kind, name), listing)
        return Presence.REMOVED if is_removed else Presence.STOPPED

    def is_removed(self, kind: Kind, name: str) -> bool:
        return self.of(kind, name) is Presence.REMOVED

    def removed(self) -> Iterator[tuple[Kind, str, float | None]]:
        """Each removed thing, and since when. That is None until a process has recorded it."""
        for kind in Kind:
            for name, listing in sorted(self._roster.get(kind, {}).items()):
                if self.is_removed(kind, name):
                    yield kind, name, listing.removed_at

    def stopped_at(self, kind: Kind, name: str, now: float) -> float | None:
        """When the last process that declared it shut down or fell silent."""
        if (at := self._listing(kind, name).stopped_at) is not None:
            return at
        return now - self._silent_for[kind, name] if (kind, name) in self._silent_for else None

    def circuits(self) -> dict[str, Circuit]:
        """By queue, without those that removed breakers have left behind."""
        stored = CIRCUITS.values(self._store, self._app)
        return {queue: each for queue, each in stored.items() if not self.is_removed(Kind.BREAKER, queue)}

    def record(self, now: float, leaver: Process | None = None) -> None:
        """Brings the roster up to date, or raises Conflict. `leaver` has just shut down in good order."""
        given_up = set(self._declared_by(leaver)) if leaver else set()
        listed = ((kind, name) for kind, names in self._roster.items() for name in names)
        roster: Roster = {}
        for kind, name in {*listed, *self._declarers}:
            roster.setdefault(kind, {})[name] = self._reviewed((kind, name), now, (kind, name) in given_up)
        if roster != self._roster:
            self._store.put([ROSTER.put(self._app, "", roster, self.version)])

    def roster_without(self, kind: Kind, name: str) -> Roster:
        others = {other: listing for other, listing in self._roster.get(kind, {}).items() if other != name}
        return self._roster | {kind: others}

    def _reviewed(self, thing: Thing, now: float, is_given_up: bool) -> Listing:
        old = self._listing(*thing)
        if thing in self._declarers:
            return self._still_declared(thing, old, now)
        if is_given_up and old.roles:
            old = replace(old, disputed_at=None)
        if old.removed_at is None and self._is_replaced(thing, old):
            return Listing(removed_at=now)
        return replace(old, stopped_at=self.stopped_at(*thing, now) or now, agreed_at=None)

    def _still_declared(self, thing: Thing, old: Listing, now: float) -> Listing:
        roles = frozenset(role for role in self._declarers[thing] if role is not None)
        lacking = [things for role in roles for things in self._lacking(thing, role)]
        was_apart = old.disputed_at is not None and not old.roles
        if lacking:
            since = now if old.disputed_at is None else old.disputed_at
            is_apart = was_apart or now - since >= LONGEST_ROLLOUT or self._share_no_job(thing, lacking)
            return Listing(frozenset() if is_apart else roles, disputed_at=since)
        agreed_at = old.agreed_at or now
        if was_apart and now - agreed_at < LONGEST_ROLLOUT:  # the other deployment may only be restarting
            return Listing(disputed_at=old.disputed_at, agreed_at=agreed_at)
        return Listing(roles)

    def _listing(self, kind: Kind, name: str) -> Listing:
        return self._roster.get(kind, {}).get(name) or Listing()

    def _is_replaced(self, thing: Thing, listing: Listing) -> bool:
        """A dispute that is still open means that its last process died beside the others."""
        is_settled = bool(listing.roles) and listing.disputed_at is None
        return is_settled and all(self._lacking(thing, role) for role in listing.roles)

    def _lacking(self, thing: Thing, declarer: Role) -> list[frozenset[Thing]]:
        """What is declared by each live process that could stand in for the declarer, and lacks the thing."""
        return [
            things
            for role, things in self._versions
            if role.stands_in_for(declarer, thing[0]) and thing not in things
        ]

    def _share_no_job(self, thing: Thing, lacking: list[frozenset[Thing]]) -> bool:
        ours = set[str]().union(*(_jobs(things) for _, things in self._versions if thing in things))
        return bool(ours) and any(theirs and theirs.isdisjoint(ours) for theirs in map(_jobs, lacking))

    def _declared_by(self, process: Process) -> Iterator[Thing]:
        yield from ((Kind.BINDING, state.name) for state in process.bindings)
        yield from ((kind, name) for kind, names in process.declares.items() for name in names)
        if (worker := process.worker) is None:
            return
        yield from ((Kind.JOB, name) for name in worker.jobs)
        yield from ((Kind.SCHEDULE, name) for name in process.schedules)
        if process.role is None:  # release 0.1.0 does not say which of these it has, so it may have any
            yield from ((Kind.THROTTLE, name) for name in THROTTLE_SETTINGS.read(self._store, self._app))
            yield from ((Kind.BREAKER, name) for name in BREAKER_SETTINGS.read(self._store, self._app))


def _jobs(things: Collection[Thing]) -> set[str]:
    return {name for kind, name in things if kind is Kind.JOB and not name.startswith(SENDER_PREFIX)}
