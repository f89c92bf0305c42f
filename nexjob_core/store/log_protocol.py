"""What a store with a log also offers: a way to run a stream's jobs that writes no state for each of them.

Jobs that have a `stream`, and wait for nothing but their keys, are appended to a log as its entries. The log
is divided into shards by order hash, and each shard into segments. A worker leases a shard, keeps its keys in
order in memory, and records which entries start and which succeed. `claim` takes no entries.

For anything else an entry is spilled: it becomes a row, as every job is in a store with no log. A key's rows
come before its entries. Every other method of the store treats an entry as it does a row, and if it must
change one that is leased, it revokes the lease. The entries that had started then go on as rows, with the
same claim tokens.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from nexjob_core.store.protocol import Store
from nexjob_core.store.sql_protocol import SqlStore
from nexjob_core.store.values import State, Transition

SHARDS = 32
SEGMENT_SIZE = 128
LAPSE = 0.5
"""Anyone may revoke a lease whose first segment has not changed for this many seconds."""

_SUCCEEDED = State.SUCCEEDED


class Supply(Struct, frozen=True):
    """A log that has entries, or with no `log`, a job type that has enqueued rows.

    `priority` and `place` are those of its first job. For rows they are zero unless the app has such a log.
    """

    queue: str
    name: str
    log: int | None
    binding: str | None
    priority: int
    place: int
    has_tenant: bool = False
    """As in `Ready`, jobs with a tenant are a supply apart. If they are rows, priority and place are zero."""


class Segment(Struct, array_like=True, gc=False):
    """Entries with consecutive ids.

    `unstarted` has a 1 for each that is still there, and a 0 for any other.
    """

    first_id: int
    shard: int
    claim_token: int
    stored_at: float
    largest_input: int
    order_hashes: list[int | None]
    unstarted: str
    tenants: list[str] | None = None


class Leased(Struct, array_like=True):
    segments: list[Segment]
    blocked: list[int]
    """The keys of those segments that have rows."""
    has_more: bool
    is_shared: bool
    """Whether another worker has the lease of a shard that was asked for."""


Entry = tuple[int, int | None, Segment]
"""A job's id, its order hash and its segment."""

Input = tuple[bytes | None, bytes | None, bytes | None]
"""A job's body, envelope and key."""


class Recorded(Struct):
    applied: list[bool]
    lost: set[int]
    """The claim tokens of revoked leases. Nothing was started or spilled under these."""
    is_stale: bool
    """Whether a guard had changed. Then nothing was started."""
    freed: list[int]
    """The watched keys that have no rows any more."""
    started_at: float
    inputs: list[Input]
    """The inputs of the entries that were started, in order of id."""


class LogStore(SqlStore, Protocol):
    has_log: bool

    def look(self, app: str) -> list[Supply]: ...

    def lease(
        self, log: int, worker: str, shards: Mapping[int, Segment | None], most: int, *, take_over: bool
    ) -> Leased | None:
        """Leases the oldest segments of these shards, until they have `most` entries. None means try again.

        A shard that the worker has leased is given with its last segment. If that lease has been revoked, the
        shard's segments come from its beginning, with another claim token. With `take_over`, it first revokes
        leases of the worker that has the most, until the two are level.
        """

    def has_other_keys(self, log: int, shards: Collection[int], keys: Collection[int]) -> bool:
        """Whether the segments of these shards that are not leased have a job that is not of these keys."""

    def record(
        self,
        transitions: Sequence[Transition],
        to_start: Sequence[Entry],
        to_spill: Sequence[Entry],
        watched: Collection[int],
        guards: Mapping[str, int],
    ) -> Recorded:
        """As `transition`, and in the same commit starts and spills leased entries.

        An entry whose transition does not `stay_in_log` is spilled too. The caller answers for order: it
        starts or spills an entry only with or after the earlier ones of its key, and starts none while the
        key has rows.
        """


def stays_in_log(transition: Transition) -> bool:
    """Whether an entry can take this transition without becoming a row."""
    return transition.to is _SUCCEEDED and transition.progress is None


def has_log(store: Store) -> bool:
    return getattr(store, "has_log", False)


def logs_tenants(store: Store) -> bool:
    """Whether its logs can hold jobs that have a tenant."""
    return getattr(store, "logs_tenants", False)
