"""The exchange with a store that has logs: it divides a worker's room between those and the rows."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from msgspec.structs import replace

from nexjob_core.store import Claim, Grant, Ready, Transition
from nexjob_core.store.log_protocol import Entry, LogStore, Supply, stays_in_log
from nexjob_core.worker.feed import Demand, Exchanged, Feed, may_free_a_job
from nexjob_core.worker.job_types import JobType
from nexjob_core.worker.log_reader import PATIENCE, LogReader
from nexjob_core.worker.pace import Paces
from nexjob_core.worker.results import Result
from nexjob_core.worker.sharing import Taken, share_out
from nexjob_core.worker.tenant_log_reader import TenantLogReader

WATCH = 0.02
"""How often it asks whether the blocked keys still have rows."""
LOWEST_PRIORITY = -1000
KEEP_IDLE = 60.0
"""An empty log is remembered for this long, so that its next job can be leased without a look first."""


class LogFeed(Feed):
    """Results, starts and spills go in one write. Rows are claimed afterwards, with the room that is left."""

    _store: LogStore

    def __init__(self, store: LogStore, app: str, paces: Paces, serves: Callable[[str, str], bool]) -> None:
        super().__init__(store, app)
        self._paces = paces
        self._serves = serves
        self._readers: dict[int, LogReader] = {}
        self._rows: dict[JobType, int] = {}
        """The job types that are likely to have enqueued rows, each with the priority of the first."""
        self._granted: set[JobType] = set()
        """The job types of the last claim of single jobs."""
        self._has_unseen_news = self._has_slow_backlog = False
        self._turns = count()
        self._next_watch = 0.0
        self._gave_way: set[int] = set()
        """The logs of slow jobs that have let newer rows go first in the last claim."""

    def look(self) -> Iterable[Ready]:
        supplies = [each for each in self._store.look(self._app) if self._serves(each.queue, each.name)]
        now, self._has_unseen_news = time.monotonic(), False
        rows = {
            (each.queue, each.name): each for each in supplies if each.log is None and not each.has_tenant
        }
        self._rows = {job_type: each.priority for job_type, each in rows.items()}
        for supply in supplies:
            if (log := supply.log) is not None:
                kind = TenantLogReader if supply.has_tenant else LogReader
                reader = self._readers.get(log) or kind(self._store, supply, self._paces[supply.name], now)
                self._readers[log] = reader
                reader.seen(supply, now)
                first = rows.get(reader.job_type)
                reader.needs_more_rows = first is None or _rank(supply) < _rank(first)
        self._has_slow_backlog = any(
            each.log is not None
            and not each.has_tenant
            and self._paces[each.name].is_slow
            and (each.queue, each.name) in self._granted
            for each in supplies
        )
        self._readers = {log: each for log, each in self._readers.items() if each.seen_at > now - KEEP_IDLE}
        return [Ready(each.queue, each.name, each.has_tenant) for each in supplies]

    def expect(self) -> None:
        self._has_unseen_news, self._next_watch = True, min(self._next_watch, time.monotonic())
        # With more logs than these, one look costs less than trying each.
        for reader in self._readers.values() if len(self._readers) <= 2 else ():
            reader.expect()

    def forget(self) -> None:
        for reader in self._readers.values():
            reader.forget()

    @property
    def wants_a_look(self) -> bool:
        return self._has_slow_backlog or (self._has_unseen_news and bool(self._readers))

    @property
    def is_watching(self) -> bool:
        return any(reader.window.sizes for reader in self._readers.values())

    def work_in(self, demand: Demand) -> float:
        if not self._readers:
            return super().work_in(demand)
        now, granted = time.monotonic(), {(grant.queue, grant.name) for grant in demand.grants}
        if demand.rows and not granted.isdisjoint(self._rows):
            return 0
        readers = [
            each for each in self._readers.values() if each.job_type in granted or each.supply.has_tenant
        ]
        waits = [reader.work_in(now) for reader in readers]
        return min(waits, default=math.inf)

    def duty_in(self) -> float:
        now, readers = time.monotonic(), self._readers.values()
        waits = [reader.spill_in(now) for reader in readers if isinstance(reader, TenantLogReader)]
        for window in [reader.window for reader in readers if reader.window.sizes]:
            waits.append(self._next_watch + (0 if window.blocked else PATIENCE / 4) - now)
        return min(waits, default=math.inf)

    def is_held_up_by(self, results: Iterable[Result]) -> bool:
        for run, transition in results:
            claim = run.claim
            reader = self._readers.get(claim.origin.log) if claim.origin and run.job.batch is None else None
            if reader and claim.id in reader.window.started and stays_in_log(transition):
                if transition.follow_ups or reader.window.has_successor(claim.order_hash):
                    return True
            elif may_free_a_job(run, transition):
                return True
        return False

    def exchange(self, results: Sequence[Result], transitions: list[Transition], demand: Demand) -> Exchanged:
        if not (readers := self._readers.values()):
            return super().exchange(results, transitions, demand)
        now = time.monotonic()
        grants = {(grant.queue, grant.name): grant for grant in demand.grants}
        if demand.limit and not demand.is_for_a_batch:
            self._granted = set(grants)
        to_spill = self._account(results, transitions, now)
        granted: dict[LogReader, Grant] = {}
        for reader in readers:
            if isinstance(reader, TenantLogReader):
                grant = reader.read(demand, now)
            elif grant := grants.get(reader.job_type):
                self._read(reader, grant, demand, now)
            if grant and grant.limit:
                granted[reader] = grant
            if reader.window.sizes and (spilled := reader.spills(now)):
                to_spill += spilled
                self._expect_rows(reader.job_type)
        # This comes after the spills, so that no entry is both started and spilled.
        taken, slots = share_out(granted, self._rows, grants, demand, next(self._turns))
        watched = []
        if now >= self._next_watch:
            self._next_watch = now + WATCH
            watched = [key for reader in readers for key in reader.window.blocked]
        exchanged = Exchanged([], [])
        if taken or to_spill or watched or any(each.origin for each in transitions):
            exchanged, transitions = self._record(transitions, taken, to_spill, watched, demand), []
        for reader in readers:
            reader.settle(time.monotonic())
        if exchanged.is_stale:
            return exchanged
        rows = self._claim_rows(transitions, demand, slots, exchanged.claims)
        return Exchanged(exchanged.applied + rows.applied, rows.claims + exchanged.claims, rows.is_stale)

    def _account(self, results: Sequence[Result], transitions: list[Transition], now: float) -> list[Entry]:
        """Tells the windows of results.

        Returns the entries that must become rows for theirs to be applied.
        """
        readers, to_spill = self._readers, list[Entry]()
        ended = [each for run, _ in results for each in run.committed] + transitions
        for each in ended:
            if each.origin and not stays_in_log(each) and (reader := readers.get(each.origin.log)):
                to_spill += reader.window.spill_started([each.id], now)
        of_rows = set()
        for each in ended:
            reader = None if each.origin is None else readers.get(each.origin.log)
            if reader is None or not reader.window.succeed(each.id):
                each.origin = None
                of_rows.add(each.id)
        if of_rows:  # a key's next row may be of any type
            self._rows = dict.fromkeys(self._granted, LOWEST_PRIORITY) | self._rows
        for run, _ in results if of_rows else ():
            for claim in run.claims:
                if claim.id in of_rows:
                    self._note_row(claim, now)
        return to_spill

    def _note_row(self, claim: Claim, now: float) -> None:
        """A row's result may enqueue another row, or free a key of a window."""
        self._expect_rows((claim.queue, claim.name))
        self._has_unseen_news = self._has_unseen_news or claim.order_hash is not None
        for reader in self._readers.values():
            if claim.order_hash in reader.window.blocked:
                reader.window.blocked[claim.order_hash], self._next_watch = now, 0

    def _expect_rows(self, job_type: JobType) -> None:
        """Until the next look, the best guess of their priority is that of the job type's logs."""
        of_logs = [each.supply.priority for each in self._readers.values() if each.job_type == job_type]
        self._rows[job_type] = max(self._rows.get(job_type, LOWEST_PRIORITY), max(of_logs, default=0))

    def _read(self, reader: LogReader, grant: Grant, demand: Demand, now: float) -> None:
        if not reader.pace.is_slow:
            return reader.fill(demand.worker, min(grant.limit, demand.limit), demand.idle_slots, now)
        # Newer rows of its type would wait behind what it spills, so they get one claim first.
        has_rivals = self._rows.get(reader.job_type) == reader.supply.priority
        if demand.slots and reader.needs_more_rows and has_rivals and reader.log not in self._gave_way:
            self._gave_way.add(reader.log)
        elif demand.slots:
            self._gave_way.discard(reader.log)
            reader.lease_for_rows(demand.worker, demand.slots, now)
        return None

    def _record(
        self,
        transitions: list[Transition],
        taken: Taken,
        to_spill: list[Entry],
        watched: list[int],
        demand: Demand,
    ) -> Exchanged:
        to_start = [entry for entries in taken.values() for entry in entries]
        recorded = self._store.record(
            transitions, to_start, to_spill, watched, demand.guards if taken else {}
        )
        lost = recorded.lost
        started = (
            [] if recorded.is_stale else [id for id, _, each in to_start if each.claim_token not in lost]
        )
        inputs = dict(zip(sorted(started), recorded.inputs, strict=True))
        now, claims = time.monotonic(), list[Claim]()
        for reader in self._readers.values():
            if recorded.is_stale:
                reader.window.put_back(taken.get(reader, []))
            elif reader in taken:
                claims += reader.claims(taken[reader], inputs, recorded.started_at, now)
            if lost:
                reader.lose(lost)
            reader.window.free(recorded.freed)
        if to_spill:
            self._store.notify(self._app)
        return Exchanged(recorded.applied, claims, recorded.is_stale)

    def _claim_rows(
        self, transitions: list[Transition], demand: Demand, slots: int, from_logs: list[Claim]
    ) -> Exchanged:
        grants = [grant for grant in demand.grants if (grant.queue, grant.name) in self._rows]
        if grants and from_logs:
            used = Counter((claim.queue, claim.name) for claim in from_logs if claim.tenant is None)
            grants = [replace(each, limit=each.limit - used[each.queue, each.name]) for each in grants]
            grants = [grant for grant in grants if grant.limit > 0]
        exchanged = self._exchange_rows(transitions, demand._replace(grants=grants), slots)
        self.is_saturated = self.is_saturated and bool(grants) and not from_logs
        if grants and slots > 0 and not (self._may_have_more or exchanged.is_stale):
            claimed = Counter((claim.queue, claim.name) for claim in exchanged.claims)
            emptied = {(g.queue, g.name) for g in grants if claimed[g.queue, g.name] < g.limit}
            self._rows = {each: priority for each, priority in self._rows.items() if each not in emptied}
            for reader in self._readers.values():
                reader.needs_more_rows = reader.needs_more_rows or reader.job_type in emptied
        return exchanged


def _rank(supply: Supply) -> tuple[int, int]:
    return -supply.priority, supply.place
