"""The jobs that a worker has claimed: starts them, interrupts them, and submits their results."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Container, Sequence

from nexjob_core.errors import STORE_ERRORS
from nexjob_core.fleet.shared import CANCELS
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Claim, JobTransaction, Progress, State, Store, Transition
from nexjob_core.support.loop import Loop
from nexjob_core.support.text import one_line
from nexjob_core.telemetry import providers
from nexjob_core.worker.admission import Admission
from nexjob_core.worker.batch_run import BatchRun
from nexjob_core.worker.child_processes import Processes
from nexjob_core.worker.followers import Followers
from nexjob_core.worker.results import Result
from nexjob_core.worker.run import Run, RunEnvironment
from nexjob_core.worker.run_context import Stop
from nexjob_core.worker.runners import Coroutines, Threads
from nexjob_core.worker.slots import Slots, core_count
from nexjob_core.worker.suspects import Suspects
from nexjob_core.worker.timeouts import GRACE, Timeouts
from nexjob_core.worker.transactions import Aborted, Transactions

log = logging.getLogger("nexjob")

SAVE_INTERVAL = 0.25
PAUSE = 0.0001
"""Lets the dispatcher have the GIL, so that the store works on the next claim while waiting jobs run."""
WORTH_A_PAUSE = 100
"""A thread pauses only if more jobs than this are waiting."""
SUSPECT_DELAY = 1.0
"""How long a suspect that finds another running is put off for."""


class InFlight:
    def __init__(
        self,
        store: Store,
        settings: AppSettings,
        declared: Declarations,
        admission: Admission,
        concurrency: int,
        event_loop: asyncio.AbstractEventLoop | None,
        may_start: Callable[[], bool],
        add_result: Callable[[Result], None],
        wake: Callable[[], None],
    ) -> None:
        self._store = store
        self._app = settings.app
        self._jobs = declared.jobs
        self._admission = admission
        self._may_start = may_start
        self._add_result = add_result
        self._wake = wake
        self.running: set[Run] = set()
        self.claimed: set[Run] = set()
        """Each run from its claim until its result is written.

        `running` has it only until its handler returns.
        """
        self.slots = Slots(concurrency, core_count())
        self.low_water = 0
        """The dispatcher is woken by a job's end only if no more runs than this wait for a slot."""
        self._followers = Followers(self.decline)
        self._suspects = Suspects(store, settings.app, self.running)
        self._unsaved: set[Run] = set()
        self._committing: set[Run] = set()
        self._transactions = Transactions(store, settings.max_transactions)
        self.environment = RunEnvironment(settings, declared, self._note_progress, self._transactions)
        self.coroutines = Coroutines(self._end, event_loop)
        self._processes = Processes(settings, declared)
        self._threads = Threads(self._end, self.coroutines, self._processes)
        self.timeouts = Timeouts(self.interrupt, self._abort_transaction)
        self.saving = Loop("Saving progress", self._save_progress)
        self.loops = [self.timeouts.loop, self.saving]

    @property
    def slots_wanted(self) -> int:
        """A follower wants none, since it will have that of the job before it."""
        return len(self.running) - len(self._followers)

    @property
    def is_ahead(self) -> bool:
        return bool(self.slots.waiting or self._followers)

    def take(self, claims: list[Claim], slots: int, ahead: Container[str], *, has_rows_ahead: bool) -> int:
        """Starts the jobs, or has them wait. Only first attempts of the names in `ahead` may wait for long.

        It gives back any others for which there are no `slots`, and says how many.
        """
        if not claims:
            return 0
        jobs, environment = self._jobs, self.environment
        runs = [Run(claim, jobs[claim.name], environment) for claim in claims]
        self.add(runs)
        if any(jobs[name].run_ahead for name in {claim.name for claim in claims}):
            runs = self._followers.line_up(runs)
        if unusual := [run for run in runs if run.claim.attempt > 1 or run.claim.overdue]:
            set_aside = self._set_aside(unusual)
            runs = [run for run in runs if run not in set_aside]
        urgent: list[Run] = []
        patient: list[Run] = []
        for run in runs:
            claim = run.claim
            may_wait = (
                claim.attempt == 1 and claim.name in ahead and (has_rows_ahead or claim.origin is not None)
            )
            (patient if may_wait else urgent).append(run)
        surplus = urgent[slots:] if has_rows_ahead else []
        for run in surplus:
            self.decline(run)
        providers.look()
        self._launch(self.slots.add(urgent[: len(urgent) - len(surplus)], patient))
        return len(surplus)

    def add(self, runs: Sequence[Run]) -> None:
        self.claimed.update(runs)
        self.running.update(runs)
        self._admission.admit(runs)

    def start_batch(self, run: Run) -> None:
        providers.look()
        self._launch([run] if run.job.is_built_in else self.slots.add([run]))

    def decline(self, run: Run) -> None:
        self._submit(run, run.requeue())

    def give_back(self, claimed_before: float) -> None:
        """Requeues, uncharged, the runs that have been waiting to start since before that time."""
        self._followers.give_back(claimed_before)
        for run in self.slots.withdraw(claimed_before):
            self.decline(run)

    def on_written(self, runs: list[Run]) -> None:
        self._admission.leave(runs)
        self.claimed.difference_update(runs)

    def interrupt(self, run: Run, why: Stop) -> None:
        if run.stop is None:
            run.stop = why
            self.coroutines.cancel(run)
            if why is not Stop.REQUEUE and run in self.running:
                self.timeouts.allow(run, GRACE)

    def interrupt_all(self) -> None:
        """A job whose handler stops for this is requeued, uncharged."""
        for run in self.running.copy():
            self.interrupt(run, Stop.REQUEUE)

    def abandon(self) -> None:
        """Requeues the jobs whose handlers will not stop. The process must end right after."""
        for run in self.running.copy():
            self._submit(run, run.give_up())
            self._abort_transaction(run)

    def interrupt_cancelled(self) -> None:
        asked = CANCELS.read(self._store, self._app)
        for run in self.running.copy() if asked else ():
            for job in run.parts if isinstance(run, BatchRun) else [run]:
                if str(job.id) in asked:
                    self.interrupt(job, Stop.CANCEL)

    def close(self) -> None:
        self._threads.close()
        self._processes.close()
        self._transactions.close()
        for job in self._jobs.values():
            job.close()
        self.coroutines.close()

    def reconcile(self, worker: str) -> None:
        """Requeues the jobs that only the store thinks are ours, and interrupts those that we have lost.

        Only the dispatching thread may call this, so that `claimed` cannot change during the query.
        """
        known = {(claim.id, claim.claim_token) for run in self.claimed.copy() for claim in run.claims}
        stored = {(job.id, job.claim_token): job for job in self._store.in_flight(self._app, worker)}
        if strays := [job for claim, job in stored.items() if claim not in known]:
            self._store.transition(
                [Transition(job.id, job.claim_token, State.ENQUEUED, job.attempt - 1) for job in strays]
            )
            self._store.notify(self._app)
        for run in self.running.copy():
            self.coroutines.report_if_dropped(run)
            is_lost = any((claim.id, claim.claim_token) not in stored for claim in run.claims)
            # A run that is committing its own transaction finds out from that commit whether it has lost the
            # job.
            if is_lost and run.stop is None and run not in self._committing and run in self.running:
                log.warning("Job %d was taken away from this worker, so its handler is told to stop.", run.id)
                self.interrupt(run, Stop.REQUEUE)

    def _end(self, run: Run, transition: Transition) -> None:
        """Called when the handler has returned."""
        self.timeouts.forget(run)
        if run.beginning is not None and (transaction := self._transaction_of(run)):
            self._committing.add(run)
            if isinstance(transaction, Aborted):
                self._commit(run, transaction, transition)
            else:
                is_own_thread = run.thread == threading.get_ident()
                self._transactions.end(lambda: self._commit(run, transaction, transition), here=is_own_thread)
        elif run.again:
            run.stop, run.saw_stop = None if run.stop is Stop.TIMEOUT else run.stop, False
            run.awaiting = False
            run.restart()
            self._launch([run])
        else:
            self._submit(run, transition)

    def _abort_transaction(self, run: Run) -> None:
        """Rolls back a stuck handler's transaction, whose locks would stay for as long as it hangs."""
        with self._transactions.lock:
            if (transaction := run.open_transaction) is None or isinstance(transaction, Aborted):
                return
            run.open_transaction = Aborted(run.why_stopped())
        self._transactions.end(transaction.abort)

    def _transaction_of(self, run: Run) -> JobTransaction | None:
        """Takes it from the run, so that it is ended only once."""
        with self._transactions.lock:
            transaction, run.open_transaction = run.open_transaction, None
        return transaction

    def _commit(self, run: Run, transaction: JobTransaction, transition: Transition) -> None:
        try:
            transition = run.end_transaction(transaction, transition)
        except Exception as error:
            log.warning("The transaction of job %d did not end cleanly: %s", run.id, one_line(error))
        run.uncommitted = False
        if run.after_commit is None:
            self._end_committed(run, transition)
        else:
            # It may hang, so it keeps the job's slot but none of the few places for transactions.
            name = "nexjob: after commit"
            threading.Thread(
                target=self._end_committed, args=[run, transition], name=name, daemon=True
            ).start()

    def _end_committed(self, run: Run, transition: Transition) -> None:
        after_commit, run.after_commit = run.after_commit, None
        if after_commit is not None:
            after_commit()
        self._end(run, transition)
        self._committing.discard(run)

    def _submit(self, run: Run, transition: Transition) -> None:
        """Passes on the run's result, and then its slot."""
        following = self._after(run, transition)
        while following is not None and not self._may_start():  # in a loop, since a thousand may be waiting
            following = self._after(following, following.requeue())
        if following is not None:
            self._start(following)

    def _after(self, run: Run, transition: Transition) -> Run | None:
        trips = (
            self._admission.has_limiters and run in self.running and self._admission.judge(run, transition)
        )
        try:
            self.running.remove(run)
        except KeyError:
            return None  # it was abandoned
        if trips:
            for waiting in self.slots.withdraw(math.inf):
                self.decline(waiting)
        following = self._followers.after(run, transition) if run.followers else None
        self._add_result((run, transition))
        if following is None:
            following = self.slots.free(run) if run.has_slot else None
            if (left := self.slots.waiting) <= self.low_water or trips:
                self._wake()
                if left == self.low_water > WORTH_A_PAUSE:
                    time.sleep(PAUSE)
        return following

    def _launch(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if self._may_start():
                self._start(run)
            else:
                self.decline(run)

    def _start(self, run: Run) -> None:
        job, run.began = run.job, time.monotonic()
        if job.timeout is not None:
            self.timeouts.allow(run, job.timeout)
        (self.coroutines if job.runs_on_loop else self._threads).start(run)

    def _set_aside(self, runs: list[Run]) -> set[Run]:
        """Ends the runs that are not to start, and returns them."""
        overdue = {run for run in runs if run.claim.overdue}
        try:
            put_off = self._suspects.to_put_off([run for run in runs if run not in overdue])
        except STORE_ERRORS:
            put_off = set(runs) - overdue
        for run in overdue | put_off:
            self._submit(run, run.expire() if run in overdue else run.requeue(SUSPECT_DELAY))
        return overdue | put_off

    def _note_progress(self, run: Run) -> None:
        self._unsaved.add(run)
        self.saving.wake()

    def _save_progress(self) -> float:
        unsaved = [self._unsaved.pop() for _ in range(len(self._unsaved))]
        if runs := [run for run in unsaved if run in self.claimed or run.job.batch]:
            try:
                self._store.save(
                    [Progress(run.id, run.claim.claim_token, run.notes_to_save()) for run in runs]
                )
            except Exception:
                self._unsaved.update(self.running.intersection(runs))
                raise
            time.sleep(SAVE_INTERVAL)  # all the progress that is reported meanwhile goes in one write
        return 60
