"""Reads what the store knows of an app's health. It writes nothing, and scans no history."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from nexjob_core.admin import causes
from nexjob_core.admin.names import Declared
from nexjob_core.admin.overview import Overview, overview
from nexjob_core.admin.tenants import TenantBreaker, tripped_breakers
from nexjob_core.errors import NexJobError
from nexjob_core.fleet.gaps import read_gaps
from nexjob_core.fleet.shared import (
    BINDINGS,
    CIRCUITS,
    PAUSED_BINDINGS,
    PAUSED_QUEUES,
    PAUSED_SCHEDULES,
    PROCESSES,
    ROSTER,
    SCHEDULE_SETTINGS,
    SCHEDULES,
    THROTTLE_SETTINGS,
    Entry,
)
from nexjob_core.fleet.values import Gap, Kind, Process
from nexjob_core.jobs.outbound import sender_name
from nexjob_core.policies.breaker import Circuit
from nexjob_core.policies.cron import Cron
from nexjob_core.store import LIVE, JobCount, JobRow, State, Store, Where
from nexjob_core.store.snapshots import Snapshot, oldest_snapshot
from nexjob_core.support.text import one_line

T = TypeVar("T")

STALL = 300.0
"""A queue has stalled once a job has been due for this long, and none has ended in that time."""
EXPLAINED = 3
"""For how many alerts of a kind a job is looked up, to tell the error and the time. Each takes a query."""
LOOK_UPS_KEPT = 10.0


class Cache(Protocol):
    def __call__(self, key: Hashable, read: Callable[[], T], seconds: float = 1.0, /) -> T: ...


def _uncached(key: Hashable, read: Callable[[], T], seconds: float = 1.0, /) -> T:
    return read()


class FirstError(NamedTuple):
    text: str
    at: float


class Failures(NamedTuple):
    groups: list[causes.Group]
    unsent: dict[str, int]
    """For each connector's sender, how many messages have met an error and wait to be sent again."""
    errors: dict[str, FirstError]
    """By the cause of a group, or the name of a sender."""


class ScheduleEvidence(NamedTuple):
    name: str
    due: float | None
    """Its first occurrence that has not fired, if it has one."""
    has_worker: bool
    paused_at: float | None


@dataclass
class Evidence:
    now: float
    overview: Overview
    beats: dict[str, Entry[Process]] = field(default_factory=dict)
    stopped_at: dict[tuple[Kind, str], float] = field(default_factory=dict)
    """Since when no live process has declared each thing, where one was left to note it."""
    bindings_started: set[str] = field(default_factory=set)
    """Those that a trigger has run at some time."""
    bindings_paused_at: dict[str, float] = field(default_factory=dict)
    queues_paused_at: float | None = None
    """When a queue was last paused or resumed."""
    gaps: dict[str, Gap] = field(default_factory=dict)
    circuits: dict[str, Circuit] = field(default_factory=dict)
    tenant_breakers: dict[str, list[TenantBreaker]] = field(default_factory=dict)
    schedules: list[ScheduleEvidence] = field(default_factory=list)
    only_scheduled: set[tuple[str, str]] = field(default_factory=set)
    """Of the job types that no worker runs, those whose unfinished jobs are all scheduled."""
    oldest_unserved: dict[tuple[str, str], JobRow] = field(default_factory=dict)
    stalled: dict[str, JobRow] = field(default_factory=dict)
    """For each queue that has stalled although a worker serves it, a job that has long been due."""
    first_holder: JobRow | None = None
    failures: Failures = field(default_factory=lambda: Failures([], {}, {}))
    snapshot: Snapshot | None = None
    unread: dict[str, str] = field(default_factory=dict)
    """What could not be read, and why."""


@dataclass(frozen=True)
class Reader:
    store: Store
    app: str
    declared: Declared
    cache: Cache = _uncached
    """Lets callers who look at about one time share the costly reads."""
    explains: bool = True
    """Whether to look up the errors' texts, which a metric has no use for."""

    def gather(self, job_counts: list[JobCount] | None = None, found: Overview | None = None) -> Evidence:
        """A caller that has counted the unfinished jobs, or has made the overview from them, passes those."""
        store, app = self.store, self.app
        job_counts = store.job_counts(app, LIVE) if job_counts is None else job_counts
        found = found or overview(store, app, dict(self.declared.bindings), job_counts)
        evidence = Evidence(now := store.info().now, found, PROCESSES.read(store, app))
        pause = PAUSED_QUEUES.get(store, app, "")
        evidence.queues_paused_at = now - pause.age if pause else None
        evidence.bindings_paused_at = {n: now - e.age for n, e in PAUSED_BINDINGS.read(store, app).items()}
        evidence.bindings_started = set(BINDINGS.read(store, app))
        evidence.stopped_at = {
            (kind, name): listing.stopped_at
            for roster in ROSTER.values(store, app).values()
            for kind, listings in roster.items()
            for name, listing in listings.items()
            if listing.stopped_at is not None
        }
        evidence.circuits = CIRCUITS.values(store, app)
        parts: dict[str, Callable[[Evidence], None]] = {
            "the gaps": self._gaps,
            "the tenants' breakers": self._tenants,
            "the schedules": self._schedules,
            "the jobs that no worker runs": lambda each: self._unserved(each, job_counts),
            "whether the queues move": lambda each: self._stalls(each, job_counts),
            "the failures": self._failures,
            "the database's snapshots": self._snapshot,
        }
        for what, read in parts.items():
            try:
                read(evidence)
            except (NexJobError, ValueError) as error:  # such as a right that is missing, or a damaged value
                evidence.unread[what] = one_line(error)
        return evidence

    def failures(self) -> Failures:
        """It needs no count of the unfinished jobs, so a caller may have it read meanwhile."""
        unsent, others = Counter[str](), []
        samples: dict[str, JobCount] = {}
        for each in self.cache("causes", lambda: self.store.job_counts(self.app, by_cause=True)):
            if each.state in LIVE and each.name.startswith(sender_name("")):
                unsent[each.name] += each.count
                samples.setdefault(each.name, each)
            else:
                others.append(each)
        groups = causes.groups(others)
        failed = [(group.cause, group.sampled) for group in groups if group.failed]
        retrying = [(group.cause, group.sampled) for group in groups if not group.failed]
        senders = [(name, samples[name]) for name, _ in unsent.most_common(EXPLAINED)]
        wanted = [*failed[:EXPLAINED], *retrying[:EXPLAINED], *senders] if self.explains else []
        errors = {key: error for key, sample in wanted if (error := self._first_error(sample))}
        return Failures(groups, dict(unsent.most_common()), errors)

    def _gaps(self, evidence: Evidence) -> None:
        evidence.gaps = read_gaps(self.store, self.app, evidence.now)

    def _tenants(self, evidence: Evidence) -> None:
        evidence.tenant_breakers = self.cache(
            "tenant breakers", lambda: tripped_breakers(self.store, self.app, evidence.now)
        )

    def _schedules(self, evidence: Evidence) -> None:
        store, app, now = self.store, self.app, evidence.now
        if not (stored := SCHEDULE_SETTINGS.read(store, app)):
            return
        fired, paused = SCHEDULES.values(store, app), PAUSED_SCHEDULES.read(store, app)
        removed = {each.name for each in evidence.overview.removed if each.kind is Kind.SCHEDULE}
        live = [beat.value for beat in evidence.beats.values() if beat.age <= beat.value.timeout]
        running = {name for process in live for name in process.schedules}
        for name in sorted(stored.keys() - removed):
            settings, _, age = stored[name]
            last = fired[settings.key].up_to if settings.key in fired else now - age
            due = next(Cron(settings.cron, settings.zone).after(last), None)
            paused_at = now - paused[name].age if name in paused else None
            evidence.schedules.append(ScheduleEvidence(name, due, name in running, paused_at))

    def _unserved(self, evidence: Evidence, job_counts: list[JobCount]) -> None:
        unserved = {(each.queue, each.name) for each in evidence.overview.unserved}
        theirs = [each for each in job_counts if each.state in LIVE and (each.queue, each.name) in unserved]
        under_way = {(each.queue, each.name) for each in theirs if each.state is not State.SCHEDULED}
        evidence.only_scheduled = unserved - under_way
        # With no worker, nothing moves a job on from `scheduled`, so only its time tells that it is due.
        scheduled = [each for each in theirs if (each.queue, each.name) in evidence.only_scheduled]
        oldest = [*self._due("unserved", scheduled, evidence.now)]
        largest = sorted(evidence.overview.unserved, key=lambda each: -each.count)[:EXPLAINED]
        for each in largest if self.explains else ():
            where = Where(app=self.app, states=LIVE, queues=(each.queue,), names=(each.name,))
            if (each.queue, each.name) in under_way and (job := self._first(where, where)):
                oldest.append(job)
        evidence.oldest_unserved = {(job.queue, job.name): job for job in oldest}

    def _stalls(self, evidence: Evidence, job_counts: list[JobCount]) -> None:
        store, app, found, long_ago = self.store, self.app, evidence.overview, evidence.now - STALL
        unserved = {(each.queue, each.name) for each in found.unserved}
        held = {queue.name for queue in found.queues if queue.paused or queue.breaker not in (None, "closed")}
        held |= {queue for queue, breakers in evidence.tenant_breakers.items() if breakers}
        free = [
            each
            for each in job_counts
            if each.state in (State.ENQUEUED, State.SCHEDULED)
            and each.queue not in held
            and (each.queue, each.name) not in unserved
        ]
        if not free:
            return
        moving = {minute.queue for minute in store.minutes(app, long_ago)}
        throttles = THROTTLE_SETTINGS.values(store, app).values()
        rationed = {name for each in throttles if each.rate and each.per >= STALL for name in each.jobs}
        still = [each for each in free if each.queue not in moving and each.name not in rationed]
        evidence.stalled = {job.queue: job for job in self._due("stalled", still, long_ago)}

    def _due(self, purpose: str, among: list[JobCount], before: float) -> Iterator[JobRow]:
        """For the first few job types that have one, a job that fell due before then.

        It asks about all the types at once, so it takes one query if there is none.
        """
        for _ in range(EXPLAINED):
            where = Where(
                app=self.app,
                states=tuple(sorted({each.state for each in among})),
                queues=tuple(sorted({each.queue for each in among})),
                names=tuple(sorted({each.name for each in among})),
            )
            if not among or not (job := self._first((purpose, where), replace(where, due_before=before))):
                return
            yield job
            among = [each for each in among if (each.queue, each.name) != (job.queue, job.name)]

    def _failures(self, evidence: Evidence) -> None:
        evidence.failures = self.failures()
        if self.explains and evidence.overview.held_keys:
            where = Where(app=self.app, states=(State.FAILED,), holds_key=True)
            evidence.first_holder = self._first("holder", where)

    def _snapshot(self, evidence: Evidence) -> None:
        evidence.snapshot = oldest_snapshot(self.store)

    def _first_error(self, sample: JobCount) -> FirstError | None:
        """Of the oldest job that has this cause: its latest error, and when it first had one like it."""
        states = LIVE if sample.state in LIVE else (sample.state,)
        where = Where(
            app=self.app, cause=sample.cause, states=states, names=(sample.name,), queues=(sample.queue,)
        )

        def read() -> FirstError | None:
            for job in self.store.details(self.app, [row.id for row in self.store.find(where, limit=1)]):
                alike = [(a.error, a.finished_at) for a in job.attempts if a.error]
                if alike := [each for each in alike if each[0].fingerprint == sample.cause]:
                    return FirstError(f"{alike[-1][0].type}: {alike[-1][0].message}", alike[0][1])
            return None

        return self.cache(("first error", where), read, LOOK_UPS_KEPT)

    def _first(self, key: Hashable, where: Where) -> JobRow | None:
        return self.cache(key, lambda: next(iter(self.store.find(where, limit=1)), None), LOOK_UPS_KEPT)
