"""The Store protocol on a relational database: which calls only read, and which take the write lock."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeVar

from nexjob_core.errors import Conflict
from nexjob_core.store.clock import Clock
from nexjob_core.store.log_protocol import Entry, Leased, Recorded, Segment, Supply
from nexjob_core.store.protocol import DEADLINE, Listener
from nexjob_core.store.relational import (
    admin,
    claim,
    counters,
    dedupe,
    enqueue,
    promote,
    ready,
    retention,
    schema,
    search,
    shared_values,
    state_changes,
)
from nexjob_core.store.relational.key_order import with_rows
from nexjob_core.store.relational.log import leasing, recording
from nexjob_core.store.relational.log.memory import Memory
from nexjob_core.store.relational.log.spilling import LongBacklog
from nexjob_core.store.relational.log.stored import StoredSegment
from nexjob_core.store.relational.statements import INVARIANTS, Statements
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.sql import Migration, broken_invariant
from nexjob_core.store.sql_protocol import JobTransaction
from nexjob_core.store.values import (
    Blocked,
    Claim,
    Duplicate,
    Expiry,
    Grant,
    JobCount,
    JobDetails,
    JobRow,
    Minute,
    NewJob,
    Progress,
    Promoted,
    Purged,
    Put,
    Ready,
    SharedValue,
    State,
    StoreInfo,
    TenantCount,
    Transition,
    Where,
    new_version,
)

T = TypeVar("T")


class RelationalStore(ABC):
    durable = has_log = True
    most_writers: int | None = None
    deadline = DEADLINE
    statements: Statements
    migrations: list[Migration]

    def __init__(self, clock: Clock) -> None:
        self.session = secrets.token_hex(8)
        self.clock = clock
        self._id: str | None = None
        self._expects_jobs = False
        self._memory = Memory(clock)
        self._ready_types: dict[str, set[ready.JobType]] = {}

    # What a dialect writes

    @abstractmethod
    def reading(self, *, is_slow: bool = False) -> AbstractContextManager[Transaction]:
        """A snapshot, which neither waits for a writer nor blocks one. A slow one may take minutes."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Transaction]:
        """It commits at the end of the block, and rolls back if that raises."""

    @abstractmethod
    def upgrade(self) -> None:
        """Runs `schema.missing_sql`, under a lock that keeps other processes from doing so too."""

    @abstractmethod
    def begin(self) -> JobTransaction: ...

    @abstractmethod
    def notify(self, app: str) -> None: ...

    @abstractmethod
    def listen(self, app: str) -> Listener: ...

    @abstractmethod
    def evict(self, session: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def up_since(self, transaction: Transaction) -> float:
        return 0.0

    # The schema

    def migrate(self, *, apply: bool = True) -> None:
        with self.reading() as transaction:
            missing = schema.missing_sql(transaction, self.migrations, apply=apply)
        if missing:
            self.upgrade()

    def migration_sql(self) -> str:
        with self.reading() as transaction:
            return schema.missing_sql(transaction, self.migrations)

    def info(self) -> StoreInfo:
        with self.reading() as transaction:
            return StoreInfo(transaction.value("store_id"), transaction.now, self.up_since(transaction))

    def verify(self) -> list[str]:
        with self.reading(is_slow=True) as transaction:
            found = [transaction.rows(name, no_text="") for name in INVARIANTS]
        offenders = [[(rule, f"{kind} {which}") for rule, kind, which in rows] for rows in found]
        return [problem for rows in offenders for problem in broken_invariant(rows)]

    # Jobs

    def enqueue(self, jobs: Sequence[NewJob], puts: Sequence[Put] = ()) -> list[int | Duplicate]:
        def write(transaction: Transaction) -> list[int | Duplicate]:
            transaction.lock_ids()
            return enqueue.enqueue(transaction, jobs, puts)

        return self._joining_keys(write)

    def claim(
        self,
        app: str,
        worker: str,
        grants: Sequence[Grant],
        limit: int,
        guards: Mapping[str, int] | None = None,
    ) -> list[Claim]:
        expects_jobs, self._expects_jobs = self._expects_jobs, False
        if not expects_jobs:  # a look that finds nothing must not take the write lock
            with self.reading() as transaction:
                check_guards = shared_values.checker(transaction, guards or {})
                has_any = limit > 0 and claim.any_claimable(transaction, app, grants)
                check_guards()
            if not has_any:
                return []
        with self._locked() as transaction:
            shared_values.checker(transaction, guards or {})()
            claims = claim.claim(transaction, app, worker, grants, limit)
        self._expects_jobs = 0 < len(claims) == limit
        return claims

    def ready_tenants(
        self, app: str, queue: str, name: str, *, after: str | None, limit: int, most: int
    ) -> list[tuple[str, int]]:
        with self.reading() as transaction:
            return ready.tenants(transaction, app, (queue, name), after, limit, most)

    def claim_for_tenants(
        self,
        app: str,
        worker: str,
        grant: Grant,
        limits: Mapping[str, int],
        guards: Mapping[str, int] | None = None,
    ) -> list[Claim]:
        with self._locked() as transaction:
            shared_values.checker(transaction, guards or {})()
            return claim.claim_for_tenants(transaction, app, worker, grant, limits)

    def transition(self, transitions: Sequence[Transition]) -> list[bool]:
        with self._locked(transitions) as transaction:
            return state_changes.apply(transaction, transitions)

    def transition_and_claim(
        self,
        transitions: Sequence[Transition],
        app: str,
        worker: str,
        grants: Sequence[Grant],
        limit: int,
        guards: Mapping[str, int],
    ) -> tuple[list[bool], list[Claim] | None]:
        with self._locked(transitions) as transaction:
            guards_hold = _guards_hold(transaction, guards)
            applied = state_changes.apply(transaction, transitions)
            return applied, claim.claim(transaction, app, worker, grants, limit) if guards_hold() else None

    def retry(self, app: str, ids: Sequence[int]) -> list[int]:
        def write(transaction: Transaction) -> list[int]:
            transaction.lock_ids()
            transaction.lock()
            return admin.retry(transaction, app, ids)

        return self._joining_keys(write)

    def unblock(self, app: str, ids: Sequence[int]) -> int:
        with self._locked() as transaction:
            return admin.unblock(transaction, app, ids)

    def save(self, progress: Sequence[Progress]) -> None:
        with self._locked() as transaction:
            state_changes.save(transaction, progress)

    def delete(self, app: str, ids: Sequence[int]) -> int:
        with self._locked() as transaction:
            return admin.delete(transaction, app, ids)

    def purge(self, app: str, expiry: Expiry, limit: int, resume: int | None = None) -> Purged:
        with self._locked() as transaction:
            return retention.purge(transaction, app, expiry, limit, resume or 0)

    def prune_expired(self, app: str, minutes_before: float, limit: int) -> int:
        with self._locked() as transaction:
            return retention.prune_expired(transaction, app, minutes_before, limit)

    def promote(self, app: str, limit: int) -> Promoted:
        with self.reading() as transaction:
            if idle := promote.if_idle(transaction, app, limit):
                return idle
        with self._locked() as transaction:
            return promote.promote(transaction, app, limit)

    def ready(self, app: str) -> list[Ready]:
        return sorted({Ready(each.queue, each.name, each.has_tenant) for each in self.look(app)})

    def busy_workers(self, app: str) -> list[str]:
        with self.reading() as transaction:
            return search.busy_workers(transaction, app)

    def in_flight(self, app: str, worker: str, *, skip_locked: bool = False) -> list[JobRow]:
        """No transaction locks a job except under the write lock, so there is nothing to skip."""
        with self.reading() as transaction:
            return search.in_flight(transaction, app, worker)

    def owners(self, digests: Sequence[bytes]) -> dict[bytes, int]:
        with self.reading() as transaction:
            return dedupe.owners(transaction, digests)

    def prune_dedupe_keys(self, scope: str, before: float, limit: int) -> int:
        with self._locked() as transaction:
            return retention.prune_dedupe_keys(transaction, scope, before, limit)

    # The log

    def look(self, app: str) -> list[Supply]:
        with self.reading() as transaction:
            supplies = ready.supplies(transaction, app, self._ready_types.get(app, ()))
        self._ready_types[app] = {(each.queue, each.name) for each in supplies if each.log is None}
        return supplies

    def lease(
        self, log: int, worker: str, shards: Mapping[int, Segment | None], most: int, *, take_over: bool
    ) -> Leased | None:
        if not any(shards.values()):  # as in `claim`
            with self.reading() as transaction:
                if transaction.value("any_segment", log=log, shards=list(shards)) is None:
                    return Leased([], [], has_more=False, is_shared=False)
        with self._locked() as transaction:
            leased, segments = leasing.lease(transaction, log, worker, shards, most, take_over)
            self._memory.note_time(transaction)
        self._memory.keep(segments)
        return leased

    def has_other_keys(self, log: int, shards: Collection[int], keys: Collection[int]) -> bool:
        with self.reading(is_slow=True) as transaction:
            return leasing.has_other_keys(transaction, log, shards, keys)

    def record(
        self,
        transitions: Sequence[Transition],
        to_start: Sequence[Entry],
        to_spill: Sequence[Entry],
        watched: Collection[int],
        guards: Mapping[str, int],
    ) -> Recorded:
        first_ids = recording.first_ids_of(transitions, [*to_start, *to_spill])

        def write(remembered: dict[int, StoredSegment] | None) -> Recorded:
            with self._locked(transitions) as transaction:
                if remembered:
                    self._memory.rely_on(transaction, remembered, guards)
                    segments, may_start = remembered, True
                else:
                    guards_hold = _guards_hold(transaction, guards)
                    segments, may_start = recording.read(transaction, first_ids), guards_hold()
                    self._memory.note_time(transaction)
                starting = to_start if may_start else ()
                succeeded, started, lost = recording.record(
                    transaction, segments, transitions, starting, to_spill
                )
                applied = state_changes.apply_to_rows(transaction, transitions, succeeded)
                freed = set(watched) - with_rows(transaction, watched)
                inputs, now = transaction.ask("entry_inputs", ids=started), transaction.now
            self._memory.keep(segments.values())
            return Recorded(applied, lost, not may_start, list(freed), now, inputs())

        if remembered := self._memory.take(first_ids):
            with suppress(Conflict):
                return write(remembered)
        return write(None)

    # Shared values

    def shared_values(self, prefix: str, limit: int | None = None, start: str = "") -> list[SharedValue]:
        with self.reading() as transaction:
            return shared_values.starting_with(transaction, prefix, limit, start)

    def staged(self, prefix: str, limit: int, max_bytes: int) -> list[SharedValue]:
        with self.reading() as transaction:
            return shared_values.within_bytes(transaction, prefix, limit, max_bytes)

    def staging_statement(self, prefix: str, value: bytes) -> tuple[str, dict[str, object]]:
        self._id = self._id or self.info().id
        values = {"prefix": prefix, "value": value, "store": self._id, "version": new_version()}
        return self.statements.texts["stage"], values

    def put(self, puts: Sequence[Put]) -> None:
        with self._locked() as transaction:
            shared_values.put(transaction, puts)

    # Searching and counting

    def find(
        self, where: Where, *, limit: int, after: int | None = None, newest_first: bool = False
    ) -> list[JobRow]:
        with self.reading(is_slow=True) as transaction:
            return search.find(transaction, where, limit, after, newest_first)

    def count(self, where: Where) -> int:
        with self.reading(is_slow=True) as transaction:
            return search.count(transaction, where)

    def details(self, app: str, ids: Sequence[int]) -> list[JobDetails]:
        with self.reading() as transaction:
            return search.details(transaction, app, ids)

    def body_sizes(self, ids: Sequence[int]) -> dict[int, int]:
        with self.reading() as transaction:
            return dict(transaction.rows("body_sizes", ids=list(ids)))

    def job_counts(
        self, app: str, states: Sequence[State] = tuple(State), *, by_cause: bool = False
    ) -> list[JobCount]:
        with self.reading(is_slow=True) as transaction:
            return search.job_counts(transaction, app, states, by_cause)

    def tenant_counts(self, app: str, limit: int) -> list[TenantCount]:
        with self.reading(is_slow=True) as transaction:
            return [TenantCount(*row) for row in transaction.rows("tenant_counts", app=app, limit=limit)]

    def blocked(self, app: str, limit: int) -> list[Blocked]:
        with self.reading(is_slow=True) as transaction:
            return search.blocked(transaction, app, limit)

    def minutes(self, app: str, since: float) -> list[Minute]:
        with self.reading() as transaction:
            return counters.minutes(transaction, app, since)

    def announce(self, committed: Transaction) -> None:
        """Notifies the apps whose children's parents it has finished."""
        for app in committed.apps_to_notify:
            self.notify(app)

    def _joining_keys(self, write: Callable[[Transaction], T]) -> T:
        """For a write that adds rows to keys. If those have many entries, it first spills them bit by bit."""
        try:
            with self.writing() as transaction:
                transaction.may_start_again = True
                return write(transaction)
        except LongBacklog as backlog:
            has_more = True
            while has_more:
                with self._locked() as transaction:
                    has_more = backlog.spill_some(transaction)
        with self.writing() as transaction:
            return write(transaction)

    @contextmanager
    def _locked(self, transitions: Sequence[Transition] = ()) -> Iterator[Transaction]:
        with self.writing() as transaction:
            state_changes.lock_for(transaction, transitions)
            yield transaction
        self.announce(transaction)


def _guards_hold(transaction: Transaction, guards: Mapping[str, int]) -> Callable[[], bool]:
    check = shared_values.checker(transaction, guards)

    def hold() -> bool:
        try:
            check()
        except Conflict:
            return False
        return True

    return hold
