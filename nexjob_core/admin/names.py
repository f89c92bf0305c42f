"""Refuses a name that neither the app's code nor its store knows, since that is a slip of the finger."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

from nexjob_core.errors import ConfigError
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import (
    BINDINGS,
    BREAKER_SETTINGS,
    CIRCUITS,
    GAPS,
    JOBS,
    PAUSED_QUEUES,
    ROSTER,
    SCHEDULE_SETTINGS,
    THROTTLE_SETTINGS,
    WIRINGS,
)
from nexjob_core.fleet.values import BindingSettings, Kind, ScheduleSettings
from nexjob_core.policies.breaker import Breaker
from nexjob_core.store import FINAL, LIVE, Store
from nexjob_core.support import validation
from nexjob_core.support.text import did_you_mean


class UnknownName(ConfigError):
    """The app has no job, queue, binding or schedule of that name."""


@dataclass(frozen=True)
class Declared:
    """What the app's code declares. It is empty in a process that has none of the code."""

    jobs: Collection[str] = ()
    queues: Collection[str] = ()
    bindings: Mapping[str, BindingSettings] = field(default_factory=dict)
    schedules: Mapping[str, ScheduleSettings] = field(default_factory=dict)
    breakers: Mapping[str, Breaker] = field(default_factory=dict)
    throttles: Collection[str] = ()

    def names(self, kind: Kind) -> Collection[str]:
        return {
            Kind.JOB: self.jobs,
            Kind.QUEUE: self.queues,
            Kind.BINDING: self.bindings,
            Kind.SCHEDULE: self.schedules,
            Kind.THROTTLE: self.throttles,
            Kind.BREAKER: self.breakers,
        }[kind]


@dataclass(frozen=True)
class Names:
    """Each kind of name is looked for in the cheapest place first. Counting unfinished jobs comes last."""

    store: Store
    app: str
    declared: Declared

    def job(self, name: str) -> str:
        return self._known("job", name, self._jobs())

    def queue(self, name: str) -> str:
        """Its stored name."""
        stored = validation.queue_name(self.app, validation.label(name, "A queue's name"))
        return self._known("queue", stored, self._queues())

    def binding(self, name: str) -> str:
        return self._known("binding", name, self.bindings())

    def schedule(self, name: str) -> ScheduleSettings:
        known = SCHEDULE_SETTINGS.values(self.store, self.app) | dict(self.declared.schedules)
        self.refuse_removed(Kind.SCHEDULE, self._known("schedule", name, iter([known])))
        return known[name]

    def of(self, kind: Kind, name: str) -> str:
        """Its stored name."""
        store, app = self.store, self.app
        if kind in (Kind.QUEUE, Kind.BREAKER):
            name = validation.queue_name(app, validation.label(name, "A queue's name"))
        listed = [roster.get(kind, {}) for roster in ROSTER.values(store, app).values()]
        stored: dict[Kind, Iterable[Collection[str]]] = {
            Kind.JOB: self._jobs(),
            Kind.QUEUE: self._queues(),
            Kind.BINDING: self.bindings(),
            Kind.SCHEDULE: [SCHEDULE_SETTINGS.read(store, app)],
            Kind.THROTTLE: [THROTTLE_SETTINGS.read(store, app)],
            Kind.BREAKER: [BREAKER_SETTINGS.read(store, app), CIRCUITS.read(store, app)],
        }
        return self._known(kind, name, chain([self.declared.names(kind), *listed], stored[kind]))

    def refuse_removed(self, kind: Kind, name: str) -> None:
        """An action on what has left the code would only mislead."""
        if Census(self.store, self.app).is_removed(kind, name):
            raise ConfigError(
                f"The {kind} {name} has been removed: the live processes of {self.app} no longer declare it. "
                "Deploy it again, or take it off the lists with: nexjob forget"
            )

    def bindings(self) -> Iterator[Collection[str]]:
        yield self.declared.bindings
        yield BINDINGS.read(self.store, self.app)
        yield GAPS.read(self.store, self.app)  # they outlast a binding that has been forgotten
        yield {each.name for live in live_processes(self.store, self.app).values() for each in live.bindings}

    def _jobs(self) -> Iterator[Collection[str]]:
        store, app = self.store, self.app
        yield self.declared.jobs
        yield JOBS.read(store, app)
        bindings = *self.declared.bindings.values(), *BINDINGS.values(store, app).values()
        yield {job for binding in bindings for job in binding.jobs}
        yield {each.name for each in store.job_counts(app, FINAL)}
        yield {each.job.name for each in SCHEDULE_SETTINGS.values(store, app).values()}
        yield {each.name for each in store.job_counts(app, LIVE)}

    def _queues(self) -> Iterator[Collection[str]]:
        store, app = self.store, self.app
        yield {*self.declared.queues, validation.queue_name(app, None)}
        yield {job.queue for job in JOBS.values(store, app).values()}
        yield {queue for paused in PAUSED_QUEUES.values(store, app).values() for queue in paused.queues}
        yield {each.queue for each in store.job_counts(app, FINAL)}
        yield {wiring.queue for wiring in WIRINGS.values(store, app).values() if wiring.queue}
        yield {*BREAKER_SETTINGS.read(store, app), *CIRCUITS.read(store, app)}
        yield {each.queue for each in store.job_counts(app, LIVE)}

    def _known(self, kind: str, name: str, places: Iterator[Collection[str]]) -> str:
        validation.label(name, f"A {kind}'s name")
        known: set[str] = set()
        for names in places:
            if name in names:
                return name
            known.update(names)
        raise UnknownName(f"{self.app} has no {kind} {name!r}. {did_you_mean(name, known)}")
