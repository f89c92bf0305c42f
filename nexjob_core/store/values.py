"""What goes into a Store and what comes out. Times are seconds since the epoch, on the store's clock."""

import secrets
from enum import StrEnum

from msgspec import Struct, field


class State(StrEnum):
    SCHEDULED = "scheduled"
    WAITING = "waiting"
    ENQUEUED = "enqueued"
    PROCESSING = "processing"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


LIVE = (State.SCHEDULED, State.WAITING, State.ENQUEUED, State.PROCESSING)
FINAL = (State.SUCCEEDED, State.FAILED, State.EXPIRED, State.CANCELLED)

LARGEST_ID = 2**63 - 1

ABSENT = 0
"""The version of a shared value that does not exist."""


_STORED_NAMES = {
    "order_hash": "lane",
    "dedupe_key": "token",
    "broker_ref": "locator",
    "claim_token": "fence",
    "policy": "lifetime",
}
"""The names under which these fields are stored in JSON and MessagePack, and come from SQL as JSON."""


def new_version() -> int:
    """A shared value's version, or a claim token. It is random, so that none recurs after a restore."""
    return secrets.randbits(62) + 1


class DedupePolicy(Struct, frozen=True):
    """A dedupe key is taken while its job is live, and for `seconds` more if that ends in one of `states`."""

    states: tuple[State, ...] = ()
    seconds: float = 0.0


class DedupeKey(Struct, frozen=True, gc=False, rename=_STORED_NAMES):
    """Makes a job unique: while the store remembers `digest` (16 bytes), it takes no other job with it.

    Digests, like order hashes, are shared by all apps, so the app and scope must be hashed into them.
    """

    scope: str
    digest: bytes
    policy: DedupePolicy | None = None
    """With none, the key outlasts its job, until `prune_dedupe_keys` deletes it."""


class NewJob(Struct, gc=False, rename=_STORED_NAMES):
    """A job to store. It falls due at `run_at` if that is given, and otherwise after `delay`.

    `body`, `envelope` and `key` are opaque. Jobs that share an `order_hash`, a signed 64-bit number, run one
    at a time in the order stored. A higher `priority`, from -1000 to 1000, is claimed first.
    """

    app: str
    queue: str
    name: str
    body: bytes | None
    envelope: bytes | None = None
    key: bytes | None = None
    order_hash: int | None = None
    binding: str | None = None
    priority: int = 0
    dedupe_key: DedupeKey | None = None
    delay: float = 0.0
    run_at: float | None = None
    tags: tuple[str, ...] = ()
    expires_after: float | None = None
    """It is overdue this long after it first falls due, unless it has been claimed by then."""
    parents: tuple[int, ...] = ()
    """It is waiting, even as its key's head, until these jobs have all succeeded or are unknown.

    A parent that is stored by the same call of `enqueue` counts as unknown, so it is not waited for.
    """
    broker_ref: int | None = None
    """Its message's offset or id at the broker, as a signed 64-bit number to search by.

    Many jobs may share one. A follow-up has none.
    """
    stream: int | None = None
    """Lets a store keep the job in a log. It promises that all jobs with its order hash have its app and
    name, and either this stream or none.
    """
    tenant: str | None = None
    """Up to 255 characters with no NUL, and perhaps empty. A job keeps it for as long as it is stored.
    Only `claim_for_tenants` takes its row, and only a store that `logs_tenants` heeds its `stream`.
    """
    aliases: tuple[str, ...] = ()
    """Other names that jobs with its order hash may have, in a log or not.

    It is never kept in a log itself.
    """

    @property
    def first_name(self) -> str:
        """Its order and its idempotency key go by this, so that they outlast a change of name."""
        return self.aliases[0] if self.aliases else self.name


class Duplicate(Struct, frozen=True):
    """A job was not stored, because the job `id` already has its dedupe key."""

    id: int


class Grant(Struct, frozen=True):
    """Permission to claim up to `limit` jobs of one name from one queue, at most `per_key` of any key."""

    queue: str
    name: str
    limit: int
    per_key: int = 1
    source: str = ""
    """Among a queue's jobs of one priority, sources take turns."""
    max_bytes: int | None = None
    """The claim ends with the job that takes the size of its bodies past this."""


class Ready(Struct, frozen=True, order=True):
    """A job type that has an enqueued job: one with a tenant, or one with none."""

    queue: str
    name: str
    has_tenant: bool = False


class Origin(Struct, frozen=True, gc=False, cache_hash=True):
    """The log and segment from which a job was started, and when. See `log_protocol`."""

    log: int
    segment: int
    started_at: float


class Claim(Struct, gc=False):
    """A job that a worker has claimed. `attempt` counts this one."""

    id: int
    claim_token: int
    queue: str
    name: str
    attempt: int
    order_hash: int | None
    binding: str | None
    body: bytes | None
    envelope: bytes | None
    key: bytes | None
    progress: bytes | None = None
    overdue: bool = False
    """Whether it was overdue when it was claimed. It stays so if it is requeued."""
    waited: float = 0.0
    """The seconds from falling due until this claim."""
    origin: Origin | None = None
    tenant: str | None = None


class Error(Struct, frozen=True):
    """Why an attempt failed. Errors with one cause share a `fingerprint`."""

    type: str
    message: str
    traceback: str
    fingerprint: str


class Report(Struct, frozen=True, omit_defaults=True):
    """What to keep of an attempt. Its texts contain no NUL and no lone surrogate."""

    error: Error | None = None
    logs: tuple[str, ...] = ()
    result: str | None = None
    """What the handler returned, as JSON."""


class Keep(StrEnum):
    """What is kept of a job that has finished. Its dedupe key and its count in `minutes` always are."""

    ALL = "all"
    NO_BODY = "no_body"
    """Its body, progress and reports are dropped, and its envelope is replaced with the transition's."""
    NOTHING = "nothing"


class Transition(Struct, gc=False):
    """Sends a live job `to` a final state, or back to ENQUEUED after `delay`.

    It is applied only if the job still has this `claim_token`, and only then are the `follow_ups` stored.
    `attempt` becomes the job's count of attempts, so one less than the claim's is a refund. `duration` is how
    long the handler ran.
    """

    id: int
    claim_token: int
    to: State
    attempt: int
    duration: float = 0.0
    delay: float = 0.0
    report: Report | None = None
    follow_ups: tuple[NewJob, ...] = ()
    progress: bytes | None = None
    """Replaces the job's, if given."""
    keep: Keep = Keep.ALL
    hold: bool = False
    """With FAILED: the job holds its key until it is retried, unblocked or deleted.

    No later job of the key runs meanwhile. The job is kept whole, whatever `keep` says.
    """
    envelope: bytes | None = None
    """With NO_BODY: what is left of the job's envelope."""
    origin: Origin | None = None
    """The claim's. It only saves the store a search."""


class Progress(Struct, frozen=True):
    """An opaque value that stays with a job through all its transitions and retries."""

    id: int
    claim_token: int
    value: bytes


class Unrunnable(Struct, frozen=True, rename=_STORED_NAMES):
    """A live job, not being processed, that is never to run.

    Either it is overdue, or its `parent` ended in another state than SUCCEEDED (CANCELLED, if deleted live).
    """

    id: int
    claim_token: int
    attempt: int
    parent: int | None = None
    parent_state: State | None = None


class Promoted(Struct, frozen=True):
    """How many jobs fell due, and in how many seconds the next scheduled one does (never below zero)."""

    count: int
    next_in: float | None
    unrunnable: tuple[Unrunnable, ...] = ()


class Put(Struct, frozen=True):
    """Writes a shared value, or deletes it if `value` is None.

    With `expected`, only if it has that version.
    """

    key: str
    value: bytes | None
    expected: int | None = None
    version: int = field(default_factory=new_version)


class SharedValue(Struct, frozen=True):
    """A small versioned value, last written `age` seconds ago."""

    key: str
    value: bytes
    version: int
    age: float


class Where(Struct, frozen=True, kw_only=True):
    """Selects jobs of one app. Every field that is not None must match; a tuple matches any of its items."""

    app: str
    ids: tuple[int, ...] | None = None
    states: tuple[State, ...] | None = None
    names: tuple[str, ...] | None = None
    queues: tuple[str, ...] | None = None
    binding: str | None = None
    key: bytes | None = None
    tag: str | None = None
    since: float | None = None
    """Stored at or after this time."""
    until: float | None = None
    """Stored before this time."""
    finished_since: float | None = None
    """In a final state, which it reached at or after this time."""
    due_before: float | None = None
    attempted: bool | None = None
    """Whether the count of attempts is above zero."""
    holds_key: bool | None = None
    broker_ref: int | None = None
    follows: int | None = None
    """The id of the job that emitted it, as one of a transition's `follow_ups`."""
    cause: str | None = None
    tenant: str | None = None


class Expiry(Struct, frozen=True):
    """Finished jobs that are no longer to be kept. `from_broker` is whether they have a binding."""

    queue: str
    name: str
    state: State
    finished_before: float
    from_broker: bool | None = None


class Purged(Struct, frozen=True):
    """`resume` is where the next call is to begin, or None if nothing is left."""

    count: int
    resume: int | None


class JobRow(Struct, frozen=True):
    """A job without its input. `worker` and `started_at` are those of its latest claim.

    `cause` is the fingerprint of the error of its latest transition. A transition with no error clears it,
    unless it requeues the job with attempts still counted. `retry` clears it too.
    """

    id: int
    claim_token: int
    queue: str
    name: str
    state: State
    attempt: int
    priority: int
    binding: str | None
    key: bytes | None
    tags: tuple[str, ...]
    worker: str | None
    created_at: float
    run_at: float
    started_at: float | None
    finished_at: float | None
    holds_key: bool = False
    cause: str | None = None
    order_hash: int | None = None
    follows: int | None = None
    """The id of the job that emitted it."""
    tenant: str | None = None


class Attempt(Struct, frozen=True, rename=_STORED_NAMES):
    """A stored report, with the job's claim token, attempt, worker and start at the time."""

    claim_token: int
    number: int
    worker: str | None
    started_at: float | None
    finished_at: float
    error: Error | None = None
    logs: tuple[str, ...] = ()
    result: str | None = None


class JobDetails(Struct, frozen=True):
    """A job with its input and its reports, oldest first."""

    job: JobRow
    body: bytes | None
    envelope: bytes | None
    attempts: tuple[Attempt, ...]
    progress: bytes | None = None
    trimmed: bool = False
    """Whether its body was dropped as it finished."""
    parents: tuple[int, ...] = ()
    """Of a live job, those that have not succeeded, by id."""
    head: int | None = None
    """The head of its key, if it is waiting behind that."""
    broker_ref: int | None = None


class Blocked(Struct, frozen=True):
    """The head of a key, and how many jobs are behind it."""

    head: int
    behind: int


class JobCount(Struct, frozen=True):
    queue: str
    name: str
    state: State
    count: int
    cause: str | None = None


class TenantCount(Struct, frozen=True):
    """How many live jobs a tenant has."""

    tenant: str
    count: int


class Minute(Struct, frozen=True):
    """The transitions of one kind in the minute that begins at `start`.

    `state` is a final one, or ENQUEUED for attempts that ended in an error and will be retried. `fingerprint`
    is that error's, or empty. `wait_seconds` sums the time from falling due to the claim.
    """

    start: float
    queue: str
    name: str
    state: State
    fingerprint: str
    count: int
    wait_seconds: float


class StoreInfo(Struct, frozen=True):
    """`id` is made with the schema and never changes. `up_since` is when the server started, or zero."""

    id: str
    now: float
    up_since: float
