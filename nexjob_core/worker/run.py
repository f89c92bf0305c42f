"""One attempt at one job: calling the handler, and the move that its outcome calls for."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

import msgspec

from nexjob_core.calls import Call
from nexjob_core.context import Notes, read_notes, running_job
from nexjob_core.envelope import unseal
from nexjob_core.errors import Conflict, NexJobError, StoreUnavailable
from nexjob_core.outbound.destination import Destination, Headers, Key
from nexjob_core.store import Claim, JobTransaction, Move, NewJob, Report, State
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.counts import count_moves
from nexjob_core.telemetry.trace import traced
from nexjob_core.views import unwrapped
from nexjob_core.worker.failures import add_consequences, counts_for_breaker
from nexjob_core.worker.reports import LogTail, describe
from nexjob_core.worker.traced import Traced
from nexjob_core.worker.transactions import Transactions

if TYPE_CHECKING:
    from nexjob_core.job import Job

log = logging.getLogger("nexjob")


class Stop(Enum):
    """Why a handler is told to stop."""

    RELEASE = auto()
    """The worker is shutting down, or has lost the job."""
    TIMEOUT = auto()
    CANCEL = auto()


# On Python 3.11, looking up a member costs as much as a call.
_CANCEL, _SUCCEEDED = Stop.CANCEL, State.SUCCEEDED


@dataclass
class Surroundings:
    """What a worker gives all of its runs."""

    on_progress: Callable[["Run"], None]
    transactions: Transactions | None = None
    resources: Any = None


class Run(Traced):
    # Most runs never change these, so they start as the class's and cost nothing.
    task: "asyncio.Task[None] | None" = None
    awaiting = False
    stop: Stop | None = None
    heeded = False
    """Whether the handler learnt that it should stop, and so may have left its work undone."""
    canary = False
    dependency_failed: bool | None = None
    """For the queue's breaker. None if the attempt says nothing either way."""
    open_transaction: JobTransaction | None = None
    beginning: "threading.Lock | None" = None
    """Set once the handler has asked for a transaction."""
    uncommitted = False
    """From when its transaction opens until it has ended, one way or the other."""
    written = False
    """Whether its own transaction has already recorded its outcome."""
    again = False
    """Whether the handler is to be called once more."""
    others: Sequence[Move] = ()
    """Moves that must be written along with the outcome."""
    turn = 0
    """Its place in its batch."""
    _over = False
    _follow_ups: list[NewJob] | None = None
    _logs: LogTail | None = None
    _middleware: ExitStack | None = None
    _notes: Notes | None = None

    def __init__(self, claim: Claim, job: "Job[..., Any]", surroundings: Surroundings) -> None:
        self.claim = claim
        self.job = job
        self._surroundings = surroundings
        self._began = time.perf_counter()

    @property
    def claims(self) -> Sequence[Claim]:
        return [self.claim]

    @property
    def cancelled(self) -> bool:
        self.heeded = self.stop is not None
        return self.heeded

    @property
    def resources(self) -> Any:
        return self._surroundings.resources

    @property
    def notes(self) -> Notes:
        return self._notes or read_notes(self.claim.progress)

    @notes.setter
    def notes(self, notes: Notes) -> None:
        self._notes = notes
        self._surroundings.on_progress(self)

    def notes_to_save(self) -> bytes:
        return msgspec.json.encode(self.notes)

    def replace_notes(self, saved: bytes) -> None:
        self.notes = read_notes(saved)

    def follow_with(self, call: Call) -> None:
        if self._over:
            raise NexJobError(f"Job {self.id} has already ended, so nothing can be enqueued on its success.")
        if self._follow_ups is None:
            self._follow_ups = []
        self._follow_ups.append(traced(self._following(call), self._onward_trace()))

    def publish(self, destination: Destination, body: Any, *, key: Key = None, headers: Headers = ()) -> None:
        key = self.claim.key if key is None else key
        self.follow_with(self.job.app.publication(destination, body, key, headers))

    def transaction(self) -> Any:
        if self.task is not None:
            raise NexJobError("In a coroutine, use: await current_job().atransaction()")
        return self._begun().connection(asynchronous=False)

    async def atransaction(self) -> Any:
        begun = self.open_transaction or await self._transactions.off_the_loop(self._begun)
        return begun.connection(asynchronous=True)

    def end_transaction(self, transaction: JobTransaction, move: Move) -> Move:
        """Returns the move left to write. If the commit has landed unheard, the store refuses that."""
        try:
            move = self._end_transaction(transaction, move)
        finally:
            self.end_span(move)
        return move

    def restart(self) -> None:
        self._over, self._follow_ups, self._began = False, None, time.perf_counter()

    def adopt(self, logs: LogTail | None, follow_ups: list[NewJob] | None) -> None:
        """Takes on what its batch did as a whole."""
        self._logs = logs or self._logs
        if follow_ups:
            self._follow_ups = [*(self._follow_ups or ()), *follow_ups]

    def keep(self, record: logging.LogRecord) -> None:
        if self._logs is None:
            self._logs = LogTail(self.job.app.max_log_lines)
        self._logs.append(record)

    def call(self) -> Any:
        """Calls the handler with its message or its stored arguments. The context must be this run's own."""
        running_job.set(self)
        claim, job = self.claim, self.job
        if providers.tracer is None:
            body, envelope = claim.body, None if claim.envelope is None else unseal(claim.envelope)
            self._envelope = envelope
        else:
            self.begin_span(providers.tracer)
            body, envelope = self._body, self._envelope
        if job.app.middlewares:
            self._enter_middleware()
        if envelope is None or envelope.is_call:
            args, kwargs = job.signature.decode(body or b"{}")
            return job.function(*args, **kwargs)
        return job.function(
            job.signature.view(unwrapped(body, envelope, job.app.connectors), claim.key, envelope)
        )

    def outcome(self, error: BaseException | None) -> Move:
        if error is None and self.stop is None and self._middleware is None and self.span is None:
            running_job.set(None)
            return self.success()  # as below, by a shorter way
        failed = error is not None
        error = self._conclude(error)
        if self.stop is Stop.RELEASE and (self.heeded or failed):
            move = self.release()
        else:
            move = self.success() if error is None or self.stop is Stop.CANCEL else self.failure(error)
        if self.span is not None and not self.uncommitted:
            self.end_span(move)
        return move

    def success(self) -> Move:
        if self.stop is _CANCEL:
            return self._move(State.CANCELLED)
        self.dependency_failed = False
        move = self._move(_SUCCEEDED)
        move.keep = self.job.keep_on_success
        if self._follow_ups:
            move.then = tuple(self._follow_ups)
        return move

    def failure(self, error: BaseException) -> Move:
        cause = describe(error)
        self.dependency_failed = counts_for_breaker(self, error) or None
        move = self._move(State.ENQUEUED if self.job.retry.allows(self.attempt, error) else State.FAILED)
        add_consequences(self, move, error, cause)
        return move

    def release(self) -> Move:
        """Gives the job back, with this attempt refunded."""
        return self._move(State.ENQUEUED, refund=1)

    def expire(self) -> Move:
        return self._move(State.EXPIRED, refund=1)

    def _following(self, call: Call) -> NewJob:
        return call.following(self.claim)

    def _end_transaction(self, transaction: JobTransaction, move: Move) -> Move:
        if move.to is not State.SUCCEEDED:
            transaction.rollback()
            return move
        try:
            if not transaction.commit([move]):
                raise self._lost()
        except Exception as error:
            return self.release() if self._is_not_the_jobs_fault(error) else self.failure(error)
        self.written = True
        count_moves(self.job.app.name, [(self.claim, move)])
        return move

    def _enter_middleware(self) -> None:
        self._middleware = ExitStack()
        for middleware in () if self.job.is_built_in else self.job.app.middlewares:
            self._middleware.enter_context(middleware(self))

    def _conclude(self, error: BaseException | None) -> BaseException | None:
        """Ends the handler's call, and returns the error that stands."""
        if self.stop is Stop.TIMEOUT:
            late = TimeoutError(f"The job ran for more than its timeout of {self.job.timeout:g} s.")
            error = late.with_traceback(error.__traceback__ if error else None)  # where it was stopped
        if self._middleware is not None:
            error, self._middleware = _unwind(self._middleware, error), None
        self._over = True
        running_job.set(None)
        return error

    @property
    def _transactions(self) -> Transactions:
        if self._surroundings.transactions is None:
            raise NexJobError("A job with process=True has no transaction.")
        return self._surroundings.transactions

    def _begun(self) -> JobTransaction:
        """Waiting for a transaction may outlast the job, or another of its tasks may be quicker."""
        transactions = self._transactions
        with transactions.lock:
            beginning = self.beginning = self.beginning or threading.Lock()
        with beginning:
            if self.open_transaction is None and not self._over:
                begun = transactions.begin()
                with transactions.lock:
                    if self._over:
                        transactions.end(begun.rollback)
                    else:
                        self.open_transaction, self.uncommitted = begun, True
        if self.open_transaction is None or self._over:
            raise NexJobError(f"Job {self.id} has already ended, and so has its transaction.")
        return self.open_transaction

    def _lost(self) -> Exception:
        return Conflict(f"This worker no longer holds job {self.id}.")

    def _is_not_the_jobs_fault(self, error: Exception) -> bool:
        if isinstance(error, Conflict | StoreUnavailable):
            log.warning("The transaction of job %d did not commit, or not that we heard: %s", self.id, error)
        return isinstance(error, Conflict | StoreUnavailable)

    def _move(self, to: State, refund: int = 0) -> Move:
        self._over = True
        claim = self.claim
        move = Move(claim.id, claim.fence, to, claim.attempt - refund, time.perf_counter() - self._began)
        if self._logs is not None and (lines := self._logs.lines()):
            move.report = Report(logs=lines)
        if self._notes is not None:
            move.progress = self.notes_to_save()
        return move


def _unwind(middleware: ExitStack, error: BaseException | None) -> BaseException | None:
    """The error that is left once each middleware has seen it, and may have replaced or swallowed it."""
    try:
        if error is None:
            middleware.close()
        elif not middleware.__exit__(type(error), error, error.__traceback__):
            return error
    except BaseException as raised:
        return raised
    return None
