"""The Store protocol, as calls of the schema's functions and queries."""

import secrets
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import starmap
from typing import TypeVar

import msgspec
from psycopg.errors import DeadlockDetected, SerializationFailure

from nexjob_core.errors import Conflict, NexJobError, StoreUnavailable
from nexjob_core.store.claim_order import byte_bound
from nexjob_core.store.clock import Clock
from nexjob_core.store.log_protocol import LAPSE, Entry, Leased, Recorded, Segment, Supply
from nexjob_core.store.notifier import Notifier
from nexjob_core.store.postgres import schema, search
from nexjob_core.store.postgres.arguments import (
    as_json,
    grants_argument,
    job_type_id,
    literal,
    progress_columns,
    tenants_columns,
)
from nexjob_core.store.postgres.connection import Connection, Row
from nexjob_core.store.postgres.connections import Connections
from nexjob_core.store.postgres.cursors import START, Cursors, Range, priority_and_place
from nexjob_core.store.postgres.new_jobs import NewJobs, bare_job_columns
from nexjob_core.store.postgres.queries import INVARIANTS, QUERIES, SEARCHES, Call, function_call
from nexjob_core.store.postgres.server import Server
from nexjob_core.store.postgres.transaction import PostgresTransaction
from nexjob_core.store.postgres.wakeups import PostgresListener
from nexjob_core.store.postgres.writes import Write
from nexjob_core.store.reserve import wants_reserve
from nexjob_core.store.rules import purge_reach, stale
from nexjob_core.store.snapshots import Snapshot
from nexjob_core.store.sql import broken_invariant
from nexjob_core.store.values import (
    LIVE,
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
    Unrunnable,
    Where,
    new_version,
)
from nexjob_core.support.backoff import tries

T = TypeVar("T")

MOST_CONNECTIONS = 10

_read_leased = msgspec.json.Decoder(Leased).decode
_read_tenants = msgspec.json.Decoder(list[tuple[str, int]]).decode


class PostgresStore:
    durable = has_log = logs_tenants = True
    most_writers = None

    def __init__(self, url: str, clock: Clock, password: Callable[[], str] | None = None) -> None:
        self.clock = clock
        self.session = secrets.token_hex(8)
        self._server = Server(url, _label(self.session), password)
        self._connections = Connections(self._server, MOST_CONNECTIONS)
        self._reserved = Connections(self._server, 1)
        self._lent_connections = Connections(self._server, sys.maxsize)  # max_transactions caps these
        self._id: str | None = None
        self._cursors = Cursors()
        # A commit that notifies takes a server-wide lock, so notifications are sent apart from the jobs'
        # commits.
        self._notifier = Notifier(lambda apps: self._send((QUERIES["notify"], [as_json(apps)])))

    @property
    def deadline(self) -> float:
        return self._server.watchdog.deadline

    @deadline.setter
    def deadline(self, seconds: float) -> None:
        self._server.watchdog.deadline = seconds

    def migrate(self, *, apply: bool = True) -> None:
        with self._borrow() as connection:
            schema.migrate(connection, apply=apply)

    def migration_sql(self) -> str:
        with self._borrow() as connection:
            script = schema.migration_script(connection)
        return script and f"begin;\n\n{script}\ncommit;\n"

    def info(self) -> StoreInfo:
        return StoreInfo(*self._send((QUERIES["info"], [self.clock.offset]))[0])

    def enqueue(self, jobs: Sequence[NewJob], puts: Sequence[Put] = ()) -> list[int | Duplicate]:
        if len(jobs) == 1 and not puts and (bare := bare_job_columns(jobs[0])):
            ((id,),) = self._call("enqueue_one", *bare, self.clock.offset)
            self._admit(jobs)
            return [id]
        new_jobs = NewJobs(jobs)
        arguments = [*new_jobs.columns(), as_json(puts) if puts else None, self.clock.offset]
        ((stale_key, reply),) = self._call("enqueue", *arguments)
        if stale_key is not None:
            raise stale(stale_key)
        ids = msgspec.json.decode(reply)
        self._admit(jobs)
        return [id if id > 0 else Duplicate(-id) for _, id in sorted(zip(new_jobs.order, ids, strict=True))]

    def claim(
        self,
        app: str,
        worker: str,
        grants: Sequence[Grant],
        limit: int,
        guards: Mapping[str, int] | None = None,
    ) -> list[Claim]:
        return self._claim_granted(self._send, app, worker, grants, limit, guards)

    def ready_tenants(
        self, app: str, queue: str, name: str, *, after: str | None, limit: int, most: int
    ) -> list[tuple[str, int]]:
        ((page,),) = self._call("ready_tenants", job_type_id(app, queue, name), after, limit, most)
        return _read_tenants(page)

    def claim_for_tenants(
        self,
        app: str,
        worker: str,
        grant: Grant,
        limits: Mapping[str, int],
        guards: Mapping[str, int] | None = None,
    ) -> list[Claim]:
        job_type = job_type_id(app, grant.queue, grant.name)
        return self._claim(
            self._send,
            lambda at: [None, None, tenants_columns(job_type, limits, at)],
            worker,
            {job_type: grant},
            guards,
        )

    def transition(self, transitions: Sequence[Transition]) -> list[bool]:
        return self.record(transitions, (), (), (), {}).applied

    def transition_and_claim(
        self,
        transitions: Sequence[Transition],
        app: str,
        worker: str,
        grants: Sequence[Grant],
        limit: int,
        guards: Mapping[str, int],
    ) -> tuple[list[bool], list[Claim] | None]:
        write = Write(transitions, lost={transition.claim_token for transition in transitions})
        writing, refused = write.call(self.clock.offset), None

        def send(claiming: Call) -> list[Row]:
            nonlocal refused
            if refused is not None:
                return self._send(claiming)
            (written,), rows = self._retrying(lambda each: each.calls(writing, claiming))
            refused = self._on_written(write, written)
            return rows

        self._cursors.step_back(min((each.id for each in transitions), default=START))
        try:
            claims = self._claim_granted(send, app, worker, grants, limit, guards)
        except Conflict:
            claims = None
        assert refused is not None
        return [transition.id not in refused for transition in transitions], claims

    def look(self, app: str) -> list[Supply]:
        return [
            Supply(queue, name, log, binding, *priority_and_place(first or 0), has_tenant)
            for queue, name, log, binding, first, has_tenant in self._call("look", app)
        ]

    def lease(
        self, log: int, worker: str, shards: Mapping[int, Segment | None], most: int, *, take_over: bool
    ) -> Leased | None:
        tokens = literal([last.claim_token if last else None for last in shards.values()])
        afters = literal([last.first_id if last else None for last in shards.values()])
        asked = [log, worker, new_version(), literal(list(shards)), tokens, afters, most, take_over]
        ((leased,),) = self._call("lease", *asked, LAPSE, self.clock.offset)
        return None if leased is None else _read_leased(leased)

    def has_other_keys(self, log: int, shards: Collection[int], keys: Collection[int]) -> bool:
        return bool(self._rows("has_other_keys", [log, literal(list(shards)), literal(list(keys))])[0][0])

    def record(
        self,
        transitions: Sequence[Transition],
        to_start: Sequence[Entry],
        to_spill: Sequence[Entry],
        watched: Collection[int],
        guards: Mapping[str, int],
    ) -> Recorded:
        lost: set[int] = set()
        while True:
            write = Write(transitions, to_start, to_spill, lost)
            written, *started = self._send(write.call(self.clock.offset, guards, watched))
            newly_lost, stale_guard, _, _, _, freed, started_at, *_ = written
            if newly_lost is None:
                break
            lost.update(newly_lost)
        refused = self._on_written(write, written)
        applied = [each.id not in refused for each in transitions] if refused else [True] * len(transitions)
        inputs = [row[-3:] for row in started]
        return Recorded(applied, lost, stale_guard is not None, freed or [], started_at or 0.0, inputs)

    def verify(self) -> list[str]:
        with self._borrow() as connection:
            found = [connection.search(query + b" limit 5", None) for query in INVARIANTS.values()]
        return [problem for offenders in found for problem in broken_invariant(offenders)]

    def oldest_snapshot(self) -> Snapshot | None:
        return next(starmap(Snapshot, self._rows("oldest_snapshot", [])), None)

    def begin(self) -> PostgresTransaction:
        return PostgresTransaction(self._server, self._lent_connections, self.clock, self._on_written)

    def staging_statement(self, prefix: str, value: bytes) -> tuple[str, dict[str, object]]:
        self._id = self._id or self.info().id
        return QUERIES["stage"].decode(), {"prefix": prefix, "value": value, "store": self._id}

    def staged(self, prefix: str, limit: int, max_bytes: int) -> list[SharedValue]:
        arguments = {"prefix": prefix, "limit": limit, "max_bytes": max_bytes}
        return list(starmap(SharedValue, self._rows("staged", arguments)))

    def retry(self, app: str, ids: Sequence[int]) -> list[int]:
        ((retried,),) = self._call("retry", app, literal(ids), self.clock.offset)
        self._cursors.step_back(START)
        return list(retried)

    def unblock(self, app: str, ids: Sequence[int]) -> int:
        ((unblocked,),) = self._call("unblock", app, literal(ids), self.clock.offset)
        self._cursors.step_back(START)
        return int(unblocked)

    def save(self, progress: Sequence[Progress]) -> None:
        self._call("save", *progress_columns(progress))

    def delete(self, app: str, ids: Sequence[int]) -> int:
        ((deleted, child_apps),) = self._call("delete", app, literal(ids), self.clock.offset)
        self._cursors.step_back(START)
        self._notify_all(child_apps)
        return int(deleted)

    def purge(self, app: str, expiry: Expiry, limit: int, resume: int | None = None) -> Purged:
        kind = [job_type_id(app, expiry.queue, expiry.name), str(expiry.state), expiry.from_broker]
        bounds = [expiry.finished_before, resume or 0, limit, purge_reach(limit)]
        return Purged(*self._call("purge", *kind, *bounds)[0])

    def prune_expired(self, app: str, minutes_before: float, limit: int) -> int:
        return int(self._call("prune_expired", app, minutes_before, limit, self.clock.offset)[0][0])

    def promote(self, app: str, limit: int) -> Promoted:
        ((count, next_in, unrunnable),) = self._call("promote", app, limit, self.clock.offset)
        if count:
            self._cursors.step_back(START)
        return Promoted(count, next_in, msgspec.json.decode(unrunnable or "[]", type=tuple[Unrunnable, ...]))

    def ready(self, app: str) -> list[Ready]:
        return sorted({Ready(supply.queue, supply.name, supply.has_tenant) for supply in self.look(app)})

    def busy_workers(self, app: str) -> list[str]:
        return [worker for (worker,) in self._call("busy_workers", app)]

    def in_flight(self, app: str, worker: str, *, skip_locked: bool = False) -> list[JobRow]:
        rows = self._rows(
            "in_flight", {"app": app, "worker": worker, "skip_locked": skip_locked, "finished": [False]}
        )
        # The ids come from a later snapshot than the rows, so another worker may have claimed a job in
        # between.
        return [
            job for job in map(search.job_row, rows) if (job.state, job.worker) == (State.PROCESSING, worker)
        ]

    def owners(self, digests: Sequence[bytes]) -> dict[bytes, int]:
        return dict(self._rows("owners", [list(digests), self.clock.offset]))

    def prune_dedupe_keys(self, scope: str, before: float, limit: int) -> int:
        return int(self._rows("prune_dedupe_keys", [scope, before, limit])[0][0])

    def shared_values(self, prefix: str, limit: int | None = None, start: str = "") -> list[SharedValue]:
        arguments = {"prefix": prefix, "first": prefix + start, "limit": limit, "skew": self.clock.offset}
        return list(starmap(SharedValue, self._rows("shared_values", arguments)))

    def put(self, puts: Sequence[Put]) -> None:
        ((stale_key,),) = self._call("put", as_json(puts), self.clock.offset)
        if stale_key is not None:
            raise stale(stale_key)

    def find(
        self, where: Where, *, limit: int, after: int | None = None, newest_first: bool = False
    ) -> list[JobRow]:
        query = search.query("find", where, newest_first)
        arguments = search.arguments(where, limit=limit, **{"below" if newest_first else "above": after})
        return list(map(search.job_row, self._rows(query, arguments)))

    def count(self, where: Where) -> int:
        return int(self._rows(search.query("count", where), search.arguments(where))[0][0])

    def details(self, app: str, ids: Sequence[int]) -> list[JobDetails]:
        rows = self._rows("details", search.arguments(Where(app=app, ids=tuple(ids))))
        return list(map(search.job_details, rows))

    def body_sizes(self, ids: Sequence[int]) -> dict[int, int]:
        return dict(self._rows("body_sizes", [list(ids)]))

    def job_counts(
        self, app: str, states: Sequence[State] = tuple(State), *, by_cause: bool = False
    ) -> list[JobCount]:
        arguments = search.arguments(Where(app=app, states=tuple(states)))
        live = any(state in LIVE for state in states)
        rows = self._rows("job_counts", arguments | {"live": live, "by_cause": by_cause})
        return [JobCount(queue, name, State(state), *rest) for queue, name, state, *rest in rows]

    def tenant_counts(self, app: str, limit: int) -> list[TenantCount]:
        return list(starmap(TenantCount, self._call("tenant_counts", app, limit)))

    def blocked(self, app: str, limit: int) -> list[Blocked]:
        return list(starmap(Blocked, self._rows("blocked", search.arguments(Where(app=app), limit=limit))))

    def minutes(self, app: str, since: float) -> list[Minute]:
        return [
            Minute(start, queue, name, State(state), *rest)
            for start, queue, name, state, *rest in self._rows("minutes", [app, since])
        ]

    def notify(self, app: str) -> None:
        self._notifier.notify(app)

    def listen(self, app: str) -> PostgresListener:
        return PostgresListener(self._server, app)

    def evict(self, session: str) -> None:
        self._rows("evict", [_label(session)])

    def close(self) -> None:
        for connections in (self._connections, self._reserved, self._lent_connections):
            connections.close()

    def _claim_granted(
        self,
        send: Callable[[Call], list[Row]],
        app: str,
        worker: str,
        grants: Sequence[Grant],
        limit: int,
        guards: Mapping[str, int] | None,
    ) -> list[Claim]:
        by_type = {job_type_id(app, grant.queue, grant.name): grant for grant in grants}
        return self._claim(
            send, lambda at: [grants_argument(by_type, at), limit, None], worker, by_type, guards
        )

    def _claim(
        self,
        send: Callable[[Call], list[Row]],
        ask: Callable[[dict[Range, int]], list[object]],
        worker: str,
        by_type: Mapping[int, Grant],
        guards: Mapping[str, int] | None,
    ) -> list[Claim]:
        """`ask` gives the arguments that say which jobs to take, from these cursors on."""
        token = new_version()
        bounds = [byte_bound(by_type.values()), as_json(dict(guards)) if guards else None, self.clock.offset]

        def take(cursors: dict[Range, int]) -> list[Row]:
            rows = send(function_call("claim", worker, token, *ask(cursors), *bounds))
            if rows and rows[0][0] is None:
                raise stale(rows[0][5])
            return rows

        cursors = self._cursors.current()
        if not cursors or not (rows := take(cursors)):
            began = time.monotonic()
            rows = take({})
            self._cursors.restart(time.monotonic() - began)
        # The rows are in order of place, so the last may not have the highest position. Any that was claimed
        # is safe.
        self._cursors.advance({(row[1], row[-1]): row[2] for row in rows if row[2] is not None})
        return [
            Claim(id, token, by_type[job_type].queue, by_type[job_type].name, *rest)
            for id, job_type, _, *rest in rows
        ]

    def _on_written(self, write: Write, written: Row) -> set[int]:
        """Takes what `nexjob_store.write` returned, and gives the ids that it refused."""
        _, _, refused, first_position, child_apps, *_ = written
        if first_position is not None:
            self._cursors.step_back(first_position)
        self._admit(write.follow_ups)
        self._notify_all(child_apps)
        return set(refused or ())

    def _notify_all(self, apps: Sequence[str] | None) -> None:
        for app in apps or ():
            self.notify(app)

    def _admit(self, jobs: Sequence[NewJob]) -> None:
        if jobs:
            self._cursors.admit(max({job.priority for job in jobs}))

    def _borrow(self) -> AbstractContextManager[Connection]:
        if wants_reserve.get():
            # A server that has no room for the reserved connection may still serve the pool's open ones.
            with suppress(NexJobError):
                return self._reserved.using(self._reserved.take())
        return self._connections.using(self._connections.take())

    def _call(self, function: str, *arguments: object) -> list[Row]:
        return self._send(function_call(function, *arguments))

    def _send(self, call: Call) -> list[Row]:
        return self._retrying(lambda connection: connection.call(call))

    def _rows(self, query: str, arguments: Sequence[object] | Mapping[str, object]) -> list[Row]:
        def run(connection: Connection) -> list[Row]:
            if query in SEARCHES:
                return connection.search(SEARCHES[query], arguments)
            return connection.execute(QUERIES[query], arguments, binary=True).fetchall()

        return self._retrying(run)

    def _retrying(self, run: Callable[[Connection], T]) -> T:
        with self._borrow() as connection:
            for _ in tries():
                try:
                    return run(connection)
                except (SerializationFailure, DeadlockDetected):
                    connection.rollback()
            raise StoreUnavailable("PostgreSQL is busy: other transactions keep changing the same jobs.")


def _label(session: str) -> str:
    return f"nexjob:{session}"
