"""The worker's state machine.

Each step writes the results that are due, and claims jobs for the room that it has.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import cast

from nexjob_core.errors import Conflict
from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.values import WorkerState
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Claim, Grant, State, Store
from nexjob_core.store.log_protocol import LogStore
from nexjob_core.support.loop import Loop
from nexjob_core.worker.admission import Admission
from nexjob_core.worker.batches import Batches
from nexjob_core.worker.feed import Demand, Feed
from nexjob_core.worker.in_flight import InFlight
from nexjob_core.worker.job_types import JobTypes
from nexjob_core.worker.log_feed import LogFeed
from nexjob_core.worker.pace import MOST_AHEAD, MOST_BYTES, Paces
from nexjob_core.worker.results import LINGER, Result, Results
from nexjob_core.worker.room import Room, allowances, room_for
from nexjob_core.worker.tenants import Tenants

POLL = 1.0
SECOND_TRY = 0.1
"""After a claim it tries again this soon, since the store may have passed over a job that had just come."""
QUICK_LOOK = 0.05
"""How often it asks which job types have work, while it needs to know that in order to claim them."""
MOST_UNWRITTEN = 1000
"""While more results than this wait to be written, each one more takes up a slot."""
LONGEST_WAIT_FOR_A_SLOT = 0.2
"""A job that was claimed ahead is given back if it has not started by then."""
HEAD_START = 0.0001
"""A pause after a full claim of rows.

Quick jobs end within it, so the next claim fills all their slots at once.
"""


class Dispatcher:
    """`step` never waits for another thread, so a test can call it with none.

    Other threads only add results and call `expect` or `stop_claiming`. All else here belongs to the thread
    that calls `step`: the feed with its windows, the permits, the batches being gathered, and the paces.
    """

    def __init__(
        self,
        store: Store,
        settings: AppSettings,
        declared: Declarations,
        heartbeat: Membership,
        offer: WorkerState,
        event_loop: asyncio.AbstractEventLoop | None,
        *,
        has_log: bool,
    ) -> None:
        self._store = store
        self._settings = settings
        self._jobs = declared.jobs
        self._heartbeat = heartbeat
        self._offer = offer
        self.loop = Loop("Claiming", self.step, finish=self._settle_up)
        self._paces = Paces(offer.concurrency)
        self._feed = (
            LogFeed(cast(LogStore, store), settings.app, self._paces, offer.serves)
            if has_log
            else Feed(store, settings.app)
        )
        self.job_types = JobTypes(store, settings.app, declared.jobs, offer.serves, self._feed.look)
        self.admission = Admission(store, settings.app, declared, heartbeat)
        self._results = Results(settings)
        self.in_flight = InFlight(
            store,
            settings,
            declared,
            self.admission,
            offer.concurrency,
            event_loop,
            self._may_start,
            self._results.unwritten.append,
            self.loop.wake,
        )
        self._batches = Batches(
            declared.jobs, self.job_types, self.admission, self.in_flight, self._claim_batch
        )
        self._tenants = Tenants(
            store,
            settings.app,
            self.job_types,
            self.admission,
            self.in_flight,
            self._batches,
            self._paces,
            self._claim_for_tenants,
        )
        self._fills = 0
        self._claimed_as = heartbeat.id
        self._has_news = True
        self._has_news_since_look = True
        self._has_freed_a_row = False
        """Whether a key's row has finished. Its next may be of a job type that we do not know to ask for."""
        self._is_stale = False
        """Whether a claim has found that a pause or a breaker has changed."""
        self._stopping = False
        self.has_stopped = False
        """Whether it has seen `stop_claiming`, and so will claim nothing more."""
        self._next_claim = self._rows_may_wait_from = 0.0
        self._doubt_until = self._reconciled_at = self._next_reconcile = self._next_cancel_check = 0.0

    def expect(self) -> None:
        """Says that there may be new work."""
        self._has_news = True
        self.loop.wake()

    @property
    def failure(self) -> tuple[str, float] | None:
        return self._results.failure or self.loop.failure

    def stop_claiming(self) -> None:
        """The loop goes on, to write results and to pass on cancels for the jobs that are still running."""
        self._stopping = True
        self.loop.wake()

    def step(self) -> float:
        """Says how soon it is to be called again, unless a job ends or news comes first."""
        in_flight = self.in_flight
        if self._stopping != self.has_stopped or self._claimed_as != self._heartbeat.id:
            self._let_go()
        in_flight.give_back(time.monotonic() - LONGEST_WAIT_FOR_A_SLOT)
        wait, writes = POLL, self._results.writes
        try:
            if self._heartbeat.fresh:
                self._check_in_flight()
                wait = POLL if self._stopping else self._fill()
        finally:
            # After one write, the next is left to the next step, which can claim in the same commit.
            if self._results.writes == writes and self.write_if_due():
                wait = 0  # that may have freed a job
        if self._heartbeat.fresh:
            self.admission.settle()
        if in_flight.claimed:
            wait = min(wait, LINGER if in_flight.is_ahead else self._heartbeat.interval)
        return max(min(wait, self._write_in()), 0)

    def write_if_due(self) -> bool:
        if is_due := self._write_in() <= 0:
            self._next_claim = 0 if self._feed.is_watching else self._next_claim
            self._exchange(
                Demand(self._claimed_as),
                with_results=self._results.due_in() <= 0 or not self._results.is_troubled,
            )
        return is_due

    def _write_in(self) -> float:
        results, duty_in = self._results, self._feed.duty_in()
        if not results.unwritten:
            return duty_in
        is_urgent = self._stopping or self.admission.waits_for_writes or self._batches.has_ended
        return 0 if is_urgent and not results.is_troubled else min(duty_in, results.due_in())

    def _fill(self) -> float:
        job_types, admission = self.job_types, self.admission
        if self._is_stale:
            if admission.refresh():
                self.in_flight.give_back(math.inf)
            self._is_stale = False
        if has_news := self._has_news:
            self._has_news, self._has_news_since_look, self._next_claim = False, True, 0
            self._feed.expect()
            self._tenants.expect()
        if admission.waits_for_writes or self._batches.has_ended:
            self.write_if_due()  # first, since that frees their permits and slots
        room = self._room()
        # While runs wait for slots, only a look finds a job that may not be claimed ahead.
        is_curious = room.limit > 0 and (
            admission.has_limiters
            or self._feed.wants_a_look
            or bool(room.ahead and self._has_news_since_look)
        )
        if looked := job_types.age >= (QUICK_LOOK if is_curious else POLL):
            self._look()
        admission.count_failures()
        # Batches, tenants' jobs and the rest take turns at going first, so that none is starved of slots.
        self._fills += 1
        batches_first, tenants_first, wait = self._fills & 1, self._fills & 2, POLL
        if batches_first:
            taken, wait = self._batches.fill(room.slots)
            room = room.less(taken)
        if tenants_first and job_types.ready:
            room = room.less(self._tenants.fill(room))
        # Tenants' rows are claimed after the entries, so on their turn they are left a quarter of the room.
        is_kept = tenants_first and self._feed.is_watching and self._tenants.next_try <= time.monotonic()
        for_entries = room.less(math.ceil(room.limit / 4)) if is_kept else room
        if for_entries.limit > 0 and self._may_find_work():
            claimed = self._take(for_entries)
            self._has_news_since_look |= self._has_freed_a_row
            has_news, self._has_freed_a_row = has_news or self._has_freed_a_row, False
            if not claimed and has_news and not (looked or self._is_stale) and self._look():
                claimed = self._take(room)
            room = room.less(claimed)
        if job_types.of_tenants and not self._is_stale:
            room = room.less(self._tenants.fill(room))
        if not batches_first:
            _, wait = self._batches.fill(room.slots)
        if job_types.has_news or self._has_news:
            return 0
        if room.limit > 0:
            wait = min(wait, min(self._next_claim, self._tenants.next_try) - time.monotonic())
        return min(wait, (QUICK_LOOK if self._feed.wants_a_look and room.limit > 0 else POLL) - job_types.age)

    def _look(self) -> bool:
        self._has_news_since_look = False
        if has_work := self.job_types.look():
            self._next_claim = 0
            self.admission.look_for_resumed()
        self.admission.find_canaries(self.job_types.ready | self.job_types.ready_for_tenants)
        self.admission.review_tenants()
        self._tenants.note_look()
        return has_work

    def _room(self) -> Room:
        in_flight, results, batch_ack = self.in_flight, self._results, self._settings.batch_ack
        ahead = (
            allowances(self._jobs, self.job_types, self._paces, self.admission.horizon) if batch_ack else {}
        )
        # It is set before counting, so that a slot which is freed meanwhile wakes us.
        in_flight.low_water = min(sum(ahead.values()), MOST_AHEAD) // 2
        free = self._offer.concurrency - in_flight.slots_wanted - self._batches.slots_to_add()
        if results.is_troubled or not batch_ack:
            free -= max(len(results.unwritten) - MOST_UNWRITTEN, 0)
        return room_for(in_flight.slots, free, ahead, is_writing=bool(ahead) and results.are_many)

    def _may_find_work(self) -> bool:
        if self.admission.has_limiters or time.monotonic() >= self._next_claim:
            return True
        return not self._results.is_troubled and self._feed.is_held_up_by(list(self._results.unwritten))

    def _take(self, room: Room) -> int:
        job_types, admission, results = self.job_types, self.admission, self._results
        wanted = [
            each for each in job_types.in_turn() if room.idle_slots or self._jobs[each[1]].retry.attempts > 1
        ]
        grants = admission.grants(wanted, job_types.ready, room.slots, room.ahead)
        ahead = {grant.name for grant in grants if grant.limit > room.slots}
        # A claim of rows cannot pick out the jobs that may wait, so it goes ahead only while nearly all may.
        # With one slot it never does, so that rows start in exactly the order of their priorities.
        rows_ahead = (
            bool(ahead)
            and self._offer.concurrency > 1
            and time.monotonic() >= self._rows_may_wait_from
            and all(each.name in ahead for each in grants if (each.queue, each.name) in job_types.ready)
        )
        demand = self._demand([self._shaped(grant, rows_ahead) for grant in grants], room, rows_ahead)
        demand = demand._replace(gate_for=partial(self._tenants.gate, room))
        may_write = not results.is_troubled and (not self._feed.is_saturated or results.due_in() <= 0)
        claims = self._exchange(demand, with_results=may_write)
        of_tenants = [claim for claim in claims if claim.tenant is not None]
        plain = [claim for claim in claims if claim.tenant is None] if of_tenants else claims
        if self.in_flight.take(plain, room.slots, ahead, has_rows_ahead=rows_ahead):
            self._rows_may_wait_from = time.monotonic() + POLL
        self.in_flight.take(of_tenants, room.slots, room.ahead, has_rows_ahead=False)
        if claims and self._feed.is_saturated:
            time.sleep(HEAD_START)
        wait = min(self._feed.work_in(demand), SECOND_TRY if claims else POLL)
        self._next_claim = (
            0 if len(claims) >= room.limit else min(time.monotonic() + wait, admission.next_try)
        )
        return len(claims)

    def _shaped(self, grant: Grant, rows_ahead: bool) -> Grant:
        name = grant.name
        if rows_ahead or name in self.job_types.bound or self._jobs[name].run_ahead:
            source = name if name in self.job_types.bound else ""
            per_key = self._paces[name].in_a_row if self._jobs[name].run_ahead else 1
            return Grant(grant.queue, name, grant.limit, per_key, source, MOST_BYTES if rows_ahead else None)
        return grant

    def _demand(self, grants: list[Grant], room: Room, rows_ahead: bool = False) -> Demand:
        rows = room.limit if rows_ahead else room.slots
        return Demand(
            self._claimed_as, grants, room.slots, rows, room.limit, room.idle_slots, self.admission.guards
        )

    def _claim_batch(self, grant: Grant) -> list[Claim]:
        room = Room(grant.limit, grant.limit, idle_slots=1)
        demand = self._demand([grant], room)._replace(is_for_a_batch=True)
        claims = self._exchange(demand, with_results=False)
        if len(claims) < grant.limit:
            self._batches.try_again_in(self._feed.work_in(demand))
        return claims

    def _claim_for_tenants(self, grant: Grant, limits: Mapping[str, int]) -> list[Claim]:
        if not limits:
            return []
        try:
            worker, guards = self._claimed_as, self.admission.guards
            return self._store.claim_for_tenants(self._settings.app, worker, grant, limits, guards)
        except Conflict:
            self._has_news = self._is_stale = True
            return []
        except Exception:
            self._doubt_claim()
            raise

    def _doubt_claim(self) -> None:
        """A claim whose reply was lost may have committed."""
        self._doubt_until, self._next_reconcile = time.monotonic() + self._settings.heartbeat_timeout, 0

    def _exchange(self, demand: Demand, *, with_results: bool) -> list[Claim]:
        """If it had results, it keeps an error to itself. They are tried again later, while claims go on."""
        results, transitions = self._results.take() if with_results else ([], [])
        try:
            applied, claims, is_stale = self._feed.exchange(results, transitions, demand)
        except Exception as error:
            self._feed.forget()
            if demand.limit:
                self._doubt_claim()
                self._has_news = bool(results)
            if not results:
                raise
            self._results.failed(results, error)
            return []
        if results:
            self._results.written(results, applied)
            self._on_written(results, claims)
        if is_stale:
            self._has_news = self._is_stale = True
        return claims

    def _on_written(self, results: list[Result], claims: list[Claim]) -> None:
        self.in_flight.on_written([run for run, _ in results])
        self._paces.note(results, time.monotonic())
        own_work = shared_work = False
        enqueued, gone_on = State.ENQUEUED, {None, *[claim.order_hash for claim in claims]}
        for run, transition in results:
            if transition.follow_ups or transition.to is enqueued or run.job.batch is not None:
                shared_work = True
            elif run.claim.order_hash not in gone_on:
                own_work = True
                self._has_freed_a_row = self._has_freed_a_row or transition.origin is None
                # The next job of a direct call's key is often of another type, and so for another worker.
                shared_work = shared_work or (run.claim.binding is None and transition.origin is None)
        if shared_work:
            emitted = {(job.queue, job.name) for _, each in results for job in each.follow_ups}
            for job_type in emitted:
                self.job_types.expect(job_type)
            self._has_news = True
        if own_work or self.admission.has_limiters:
            self._next_claim = 0
        # A tenant's job that has succeeded as an entry has no row behind it, and frees no permit.
        if any(each.origin is None or run.claim.tenant is None for run, each in results):
            self._tenants.expect()
        if shared_work or (own_work and self._stopping):
            self._store.notify(self._settings.app)

    def _may_start(self) -> bool:
        return self._heartbeat.fresh and self._claimed_as == self._heartbeat.id and not self._stopping

    def _let_go(self) -> None:
        """For a worker that is stopping, or that was taken for dead and now has another id."""
        is_stopping = self._stopping
        self._batches.give_back()
        self.in_flight.give_back(math.inf)
        self._feed.forget()
        self._claimed_as, self.has_stopped = self._heartbeat.id, is_stopping

    def _check_in_flight(self) -> None:
        now, in_flight = time.monotonic(), self.in_flight
        if now >= self._next_reconcile:
            if in_flight.running or self._reconciled_at < self._doubt_until:
                in_flight.reconcile(self._heartbeat.id)
                self._reconciled_at = now
            self._next_reconcile = now + self._heartbeat.interval
        if now >= self._next_cancel_check and in_flight.running:
            in_flight.interrupt_cancelled()
            self._next_cancel_check = now + POLL / 2

    def _settle_up(self) -> None:
        self._next_reconcile = 0
        self._check_in_flight()
        self.admission.settle()
