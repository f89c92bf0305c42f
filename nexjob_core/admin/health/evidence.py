"""Reads what the store knows of an app's health. It writes nothing, and scans no history."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from nexjob_core.admin import causes
from nexjob_core.admin.health.alerts import Onsets
from nexjob_core.admin.names import Declared
from nexjob_core.admin.overview import Overview, Unserved, overview
from nexjob_core.admin.tenants import TenantBreaker, tripped_breakers
from nexjob_core.errors import NexJobError
from nexjob_core.fleet.gaps import read_gaps
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.shared import (
    BINDINGS,
    CIRCUITS,
    PAUSED_BINDINGS,
    PAUSED_QUEUES,
    PAUSED_SCHEDULES,
    PROCESSES,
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
OfAType = JobCount | JobRow | Unserved

STALL = 300.0
"""A queue has stalled once a job has been due for this long, and none has ended in that time."""
LONG_STALL = 3600.0
"""Long jobs look the same as hanging ones, so a wait for running jobs passes as usual for this long."""
EXPLAINED = 3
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


class Stall(NamedTuple):
    job: JobRow
    """It has long been due."""
    is_throttled: bool
    """Whether other jobs are using its throttle."""
    is_long: bool


@dataclass
class Evidence:
    now: float
    overview: Overview
    beats: dict[str, Entry[Process]]
    census: Census
    bindings_started: set[str] = field(default_factory=set)
    """Those that a trigger has run at some time."""
    bindings_paused_at: dict[str, float] = field(default_factory=dict)
    queues_paused_at: dict[str, float] = field(default_factory=dict)
    pauses_changed_at: float = 0.0
    """When any queue was last paused or resumed."""
    gaps: dict[str, Gap] = field(default_factory=dict)
    circuits: dict[str, Circuit] = field(default_factory=dict)
    tenant_breakers: dict[str, list[TenantBreaker]] = field(default_factory=dict)
    schedules: list[ScheduleEvidence] = field(default_factory=list)
    schedules_never_run: list[str] = field(default_factory=list)
    only_scheduled: set[tuple[str, str]] = field(default_factory=set)
    """Of the job types that no worker runs, those whose unfinished jobs are all scheduled for later."""
    oldest_unserved: dict[tuple[str, str], JobRow] = field(default_factory=dict)
    stalled: dict[str, Stall] = field(default_factory=dict)
    """The queues that stand still although a worker serves them."""
    first_holder: JobRow | None = None
    failures: Failures = field(default_factory=lambda: Failures([], {}, {}))
    snapshot: Snapshot | None = None
    unread: dict[str, str] = field(default_factory=dict)
    """What could not be read, and why."""

    @property
    def live(self) -> dict[str, Process]:
        return {id: beat.value for id, beat in self.beats.items() if beat.age <= beat.value.timeout}

    def stopped_at(self, kind: Kind, name: str) -> float | None:
        return self.census.stopped_at(kind, name, self.now)


@dataclass(frozen=True)
class Reader:
    store: Store
    app: str
    declared: Declared
    cache: Cache = _uncached
    """Lets callers who look at about one time share the costly reads."""
    explained: int = EXPLAINED
    """For how many alerts of a kind to look up a job, for its error and time. Each takes a query."""
    onsets: Onsets = field(default_factory=Onsets)

    def gather(self, job_counts: list[JobCount] | None = None, found: Overview | None = None) -> Evidence:
        """A caller that has counted the unfinished jobs, or has made the overview from them, passes those."""
        store, app = self.store, self.app
        job_counts = store.job_counts(app, LIVE) if job_counts is None else job_counts
        found = found or overview(store, app, dict(self.declared.bindings), job_counts)
        now, beats = store.info().now, PROCESSES.read(store, app)
        evidence = Evidence(now, found, beats, Census(store, app, beats))
        if pause := PAUSED_QUEUES.get(store, app, ""):
            evidence.queues_paused_at, evidence.pauses_changed_at = pause.value.since, now - pause.age
        evidence.bindings_paused_at = {n: now - e.age for n, e in PAUSED_BINDINGS.read(store, app).items()}
        evidence.bindings_started = set(BINDINGS.read(store, app))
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
        senders = [(name, samples[name]) for name, _ in unsent.most_common(self.explained)]
        wanted = [*failed[: self.explained], *retrying[: self.explained], *senders]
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
        stored = SCHEDULE_SETTINGS.read(store, app)
        evidence.schedules_never_run = sorted(self.declared.schedules.keys() - stored.keys())
        if not stored:
            return
        fired, paused = SCHEDULES.values(store, app), PAUSED_SCHEDULES.read(store, app)
        removed = {each.name for each in evidence.overview.removed if each.kind is Kind.SCHEDULE}
        running = {name for process in evidence.live.values() for name in process.schedules}
        for name in sorted(stored.keys() - removed):
            settings, _, age = stored[name]
            last = fired[settings.key].up_to if settings.key in fired else now - age
            due = next(Cron(settings.cron, settings.zone).after(last), None)
            paused_at = now - paused[name].age if name in paused else None
            evidence.schedules.append(ScheduleEvidence(name, due, name in running, paused_at))

    def _unserved(self, evidence: Evidence, job_counts: list[JobCount]) -> None:
        unserved = {_type_of(each) for each in evidence.overview.unserved}
        theirs = [each for each in job_counts if each.state in LIVE and _type_of(each) in unserved]
        under_way = {_type_of(each) for each in theirs if each.state is not State.SCHEDULED}
        # With no worker, nothing moves a job on from `scheduled`, so only its time tells that it is due.
        scheduled = [each for each in theirs if _type_of(each) not in under_way]
        oldest = {_type_of(job): job for job in self._due("unserved", scheduled, evidence.now, _type_of)}
        evidence.only_scheduled = later = unserved - under_way - oldest.keys()
        shown = sorted(evidence.overview.unserved, key=lambda each: (_type_of(each) in later, -each.count))
        for each in shown[: self.explained]:
            where = Where(app=self.app, states=LIVE, queues=(each.queue,), names=(each.name,))
            if _type_of(each) not in oldest and (job := self._first(where, where)):
                oldest[_type_of(each)] = job
        evidence.oldest_unserved = oldest

    def _stalls(self, evidence: Evidence, job_counts: list[JobCount]) -> None:
        store, app, found, long_ago = self.store, self.app, evidence.overview, evidence.now - STALL
        unserved = {_type_of(each) for each in found.unserved}
        held = {queue.name for queue in found.queues if queue.paused or queue.breaker not in (None, "closed")}
        held |= {queue for queue, breakers in evidence.tenant_breakers.items() if breakers}
        free = [
            each
            for each in job_counts
            if each.state in (State.ENQUEUED, State.SCHEDULED)
            and each.queue not in held
            and _type_of(each) not in unserved
        ]
        if not free:
            return
        recent = store.minutes(app, long_ago)
        moving = {minute.queue for minute in recent}
        throttles = THROTTLE_SETTINGS.values(store, app).values()
        rationed = {name for each in throttles if each.rate and each.per >= STALL for name in each.jobs}
        still = [each for each in free if each.queue not in moving and each.name not in rationed]
        if not (jobs := list(self._due("stalled", still, long_ago, lambda each: each.queue))):
            return
        active = {minute.name for minute in recent}
        active |= {each.name for each in job_counts if each.state is State.PROCESSING}
        throttled = {name for each in throttles if active.intersection(each.jobs) for name in each.jobs}
        very_long_ago = evidence.now - LONG_STALL
        is_old = any(job.run_at < very_long_ago for job in jobs)
        moved = {minute.queue for minute in store.minutes(app, very_long_ago)} if is_old else set()
        evidence.stalled = {
            job.queue: Stall(
                job, job.name in throttled, job.run_at < very_long_ago and job.queue not in moved
            )
            for job in jobs
        }

    def _due(
        self, purpose: str, among: list[JobCount], before: float, group_of: Callable[[OfAType], Hashable]
    ) -> Iterator[JobRow]:
        """For each group of these job types that has one, a job that fell due before then.

        It asks about all the types at once. So it takes one query if there is none, and about one for each.
        """
        parts = [among]
        while parts:
            if not (part := parts.pop()):
                continue
            where = Where(
                app=self.app,
                states=tuple(sorted({each.state for each in part})),
                queues=tuple(sorted({each.queue for each in part})),
                names=tuple(sorted({each.name for each in part})),
            )
            if not (job := self._first((purpose, where), replace(where, due_before=before))):
                continue
            if _type_of(job) in map(_type_of, part):
                yield job
                parts.append([each for each in part if group_of(each) != group_of(job)])
            else:  # it has the queue of one type and the name of another, so ask about its queue apart
                parts.append([each for each in part if each.queue == job.queue])
                parts.append([each for each in part if each.queue != job.queue])

    def _failures(self, evidence: Evidence) -> None:
        evidence.failures = self.failures()
        if self.explained and evidence.overview.held_keys:
            where = Where(app=self.app, states=(State.FAILED,), holds_key=True)
            evidence.first_holder = self._first("holder", where)

    def _snapshot(self, evidence: Evidence) -> None:
        evidence.snapshot = oldest_snapshot(self.store)

    def _first_error(self, sample: JobCount) -> FirstError | None:
        """Of the oldest job that has this cause: its latest error, and when it first had one like it."""
        where = causes.jobs_like(self.app, sample)

        def read() -> FirstError | None:
            for job in self.store.details(self.app, [row.id for row in self.store.find(where, limit=1)]):
                alike = [(a.error, a.finished_at) for a in job.attempts if a.error]
                if alike := [each for each in alike if each[0].fingerprint == sample.cause]:
                    return FirstError(f"{alike[-1][0].type}: {alike[-1][0].message}", alike[0][1])
            return None

        return self.cache(("first error", where), read, LOOK_UPS_KEPT)

    def _first(self, key: Hashable, where: Where) -> JobRow | None:
        return self.cache(key, lambda: next(iter(self.store.find(where, limit=1)), None), LOOK_UPS_KEPT)


def _type_of(each: OfAType) -> tuple[str, str]:
    return each.queue, each.name
