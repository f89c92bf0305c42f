"""The shared values that the processes of an app store for one another. Each is stored as JSON."""

import re
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct

from nexjob_core.policies.retention import Periods
from nexjob_core.store import Keep, NewJob

LEAST_LATENESS = 10.0
NOTABLE_LAG = 1000
SENDER_PREFIX = "publish:"


class JobSettings(Struct, frozen=True):
    """What a process that lacks a job's code needs to know in order to store or rescue it."""

    queue: str
    priority: int
    attempts: int
    dead_letter: str | None = None
    hold: bool = False
    periods: Periods | None = None
    keep: Keep = Keep.ALL


class BindingSettings(Struct, frozen=True):
    connector: str
    sources: tuple[str, ...]
    jobs: tuple[str, ...]
    ordered: bool | str | None = None
    """None if it was written by release 0.1.0, which did not store this."""
    scopes: tuple[tuple[str, str], ...] = ()
    """Pairs of a job's name and its scope. Jobs with one scope are ordered together."""
    pattern: str | None = None
    """If it reads every source that matches this. `sources` is then only this text."""

    @property
    def named_sources(self) -> tuple[str, ...]:
        return self.sources if self.pattern is None else ()

    def reads(self, source: str) -> bool:
        return source in self.sources if self.pattern is None else bool(re.fullmatch(self.pattern, source))

    def shared_source(self, other: "BindingSettings", found: Iterable[str] = ()) -> str | None:
        """A source that both bindings read.

        Two different patterns are known to overlap only in a source that has been `found` at the broker.
        """
        if self.connector != other.connector:
            return None
        if self.pattern is not None and self.pattern == other.pattern:
            return self.pattern
        sources = self.named_sources or other.named_sources or found
        return next((source for source in sources if other.reads(source) and self.reads(source)), None)

    def reordered_jobs(self, old: "BindingSettings") -> tuple[str, ...]:
        """The jobs of an earlier binding that ours would not wait for, even with the same key."""
        if not self.ordered or old.ordered is None:
            return ()
        if self.ordered != old.ordered:
            return old.jobs
        ours, theirs = {scope for _, scope in self.scopes}, {scope for _, scope in old.scopes}
        return tuple(job for job, scope in old.scopes if scope not in ours) if ours - theirs else ()


class Wiring(Struct, frozen=True):
    """Where a binding's messages go. A destination is a connector's name and an address."""

    broker: str
    queue: str | None
    forwards: tuple[tuple[str, str], ...]
    dead_letters: tuple[str, str] | None


class ScheduleSettings(Struct, frozen=True):
    """Enough to show a schedule, and to run it, without its code."""

    cron: str
    zone: str
    key: str
    job: NewJob


class ThrottleSettings(Struct, frozen=True):
    concurrency: int | None
    rate: int | None
    per: float
    jobs: tuple[str, ...]
    per_tenant: bool = False


class BreakerSettings(Struct, frozen=True):
    failures: int
    per_tenant: bool = False


class Phase(StrEnum):
    """How a binding is doing. The later in this list, the more it needs an operator's attention."""

    STANDBY = "standby"
    STARTING = "starting"
    RECEIVING = "receiving"
    PAUSED = "paused"
    FAILING = "failing"


class BindingState(Struct, frozen=True):
    """How a binding is doing in one process."""

    name: str
    settings: BindingSettings
    phase: Phase = Phase.STARTING
    reason: str | None = None
    lag: int | None = None
    caught_up: bool = False
    stored: int = 0
    """How many messages the process has stored since it started."""
    rate: float = 0.0
    """Messages a second, over about the last minute. The heartbeat fills it in."""
    skipped: int = 0
    """How many messages the process has skipped since it started: by a route's SKIP, or as tombstones."""
    seconds_in_phase: float | None = None
    """None if it runs release 0.1.0. It is no time of day, since the store's clock may differ."""
    seconds_in_step: float = 0.0
    """For how long its loop has been in the present step."""
    seconds_with_reason: float | None = None
    seconds_behind: float | None = None
    """For how long its lag has been over `NOTABLE_LAG`, if it is."""
    is_open: bool = True
    """False if it has no open source, and asked the broker for the whole lag."""
    routed: dict[str, int] = {}
    """If it has a route: how many of the stored messages went to each job."""
    routed_rates: dict[str, float] = {}


class WorkerState(Struct, frozen=True):
    jobs: tuple[str, ...]
    queues: tuple[str, ...] | None
    concurrency: int
    running: int = 0
    settings: dict[str, JobSettings] = {}
    """Of its jobs, by name."""
    audit_seconds: float | None = None
    """For how long it keeps the audit trail. Zero is for ever."""
    failure: tuple[str, float] | None = None
    """Why it could not write its latest results or claim, and since when."""
    is_stuck: bool = False
    """Whether every slot is taken by a job that was told to stop, and has not."""

    def serves(self, queue: str, name: str) -> bool:
        """Every worker sends outbound messages, whatever its queues.

        Otherwise it would be easy to leave them unsent.
        """
        return name in self.jobs and (
            self.queues is None or queue in self.queues or name.startswith(SENDER_PREFIX)
        )


class Kind(StrEnum):
    """What an app declares. A breaker goes by the name of its queue."""

    JOB = "job"
    QUEUE = "queue"
    BINDING = "binding"
    SCHEDULE = "schedule"
    THROTTLE = "throttle"
    BREAKER = "breaker"


class Role(Struct, frozen=True):
    """The part that a process plays in its app. A deploy changes its code, and leaves this the same."""

    program: str
    """A hash of what it was started with, since processes that load other modules declare other things."""
    runs_triggers: bool
    runs_jobs: bool
    queues: frozenset[str] | None = None

    def stands_in_for(self, other: "Role", kind: Kind) -> bool:
        if self.program != other.program:
            return False
        if kind is Kind.BINDING or not other.runs_jobs:
            return self.runs_triggers
        serves_its_queues = self.queues is None or (other.queues is not None and self.queues >= other.queues)
        return self.runs_jobs and serves_its_queues


class Listing(Struct, frozen=True, omit_defaults=True):
    """What the roster remembers of one declared thing."""

    roles: frozenset[Role] = frozenset()
    """Of the processes that last declared it. It is empty if their successors could not be recognised."""
    disputed_at: float | None = None
    """Since when a process in one of those roles has run beside them without it."""
    agreed_at: float | None = None
    """Since when none has, if they had been found to be another deployment's."""
    removed_at: float | None = None
    stopped_at: float | None = None
    """Since when no live process has declared it, if it has not been removed."""


Roster = dict[Kind, dict[str, Listing]]


class Process(Struct, frozen=True):
    """A process's heartbeat. The process is silent once this is older than its own `timeout`."""

    host: str
    pid: int
    session: str
    started_at: float
    timeout: float
    worker: WorkerState | None
    bindings: tuple[BindingState, ...]
    schedules: tuple[str, ...] = ()
    role: Role | None = None
    """None if it runs release 0.1.0."""
    declares: dict[Kind, tuple[str, ...]] = {}
    """Its queues, throttles and breakers."""
    interval: float | None = None
    found_idle: bool = False
    """Whether the app had finished no job in the minutes before it started."""

    def is_late(self, age: float) -> bool:
        """Whether it has missed enough beats that what it last said cannot be believed."""
        return age > min(max(3 * (self.interval or self.timeout), LEAST_LATENESS), self.timeout)


class Gap(Struct, frozen=True):
    """The stretches of a log that a binding could not read, since they were last acknowledged."""

    text: str
    """A sentence for each. Of very many, those in the middle are cut."""
    count: int = 1
    lost: int = 0
    """How many messages they held, as far as the broker told."""
    since: float | None = None
    """None if it was written by release 0.1.0."""


class Identity(Struct, frozen=True):
    """Stands in for the store's own id, which a copy of a database shares with its original."""

    id: str


class Flag(Struct, frozen=True):
    """A flag with no content: it is set if the shared value exists."""


class PausedQueues(Struct, frozen=True):
    """All paused queues are in one shared value, so that a claim has only one version to check."""

    queues: frozenset[str] = frozenset()
    since: dict[str, float] = {}
    """When each was paused, unless release 0.1.0 has written the value since."""


class Fired(Struct, frozen=True):
    up_to: float


class Server(Struct, frozen=True):
    """The database server that the app last met: when that started, and since when it has served the app."""

    up_since: float
    serving_since: float


class LeaseOwner(Struct, frozen=True):
    process: str


class Hours(Struct, frozen=True):
    """The start of each recent hour in which a source was being received. Dedupe keys age only in those."""

    starts: tuple[float, ...]
