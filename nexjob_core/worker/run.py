"""One attempt at one job: calls the handler, and turns its outcome into a transition."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from nexjob_core.brokers import Destination
from nexjob_core.errors import BadArguments, Conflict, NexJobError, causes, traceback_of
from nexjob_core.jobs.calls import Call
from nexjob_core.jobs.context import Notes, read_notes, running_job
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.jobs.job import Job
from nexjob_core.messages.decoding import unwrapped
from nexjob_core.messages.encoding import Headers, Key
from nexjob_core.messages.envelope import decode_envelope, trimmed
from nexjob_core.messages.properties import Properties
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Claim, DedupeKey, JobTransaction, Keep, NewJob, Report, State, Transition
from nexjob_core.store.rules import lapses_at
from nexjob_core.support.durations import seconds
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.counts import count_transitions
from nexjob_core.telemetry.trace import traced
from nexjob_core.worker.error_reports import examine
from nexjob_core.worker.failures import add_consequences, asked_wait, counts_for_breaker, log_refund, put_off
from nexjob_core.worker.lending import LendingRun
from nexjob_core.worker.log_capture import LogTail
from nexjob_core.worker.middleware import Middleware
from nexjob_core.worker.refunds import MOST_REFUNDS, Refunds, is_store_error
from nexjob_core.worker.run_context import Stop
from nexjob_core.worker.transactions import Transactions

log = logging.getLogger("nexjob")

LEAST_COUNTED = 60.0
"""Each time that a job is put off counts as at least this long, which bounds how often it can be."""


# On Python 3.11, looking up a member costs as much as a call.
_CANCEL, _SUCCEEDED, _NO_BODY = Stop.CANCEL, State.SUCCEEDED, Keep.NO_BODY


@dataclass
class RunEnvironment:
    """What a worker gives all of its runs."""

    settings: AppSettings
    declared: Declarations
    on_progress: Callable[["Run"], None]
    transactions: Transactions | None = None
    resources: Any = None
    refunds: Refunds = field(default_factory=Refunds)
    context: Context = field(default_factory=copy_context)
    """The context that the worker started in. A run's own is empty."""


class Run(LendingRun):
    # These defaults are on the class because most runs never change them, which saves setting them each time.
    awaiting = False
    thread: int | None = None
    """The thread that its handler is running on, unless that is the event loop's."""
    saw_stop = False
    """Whether the handler learnt that it should stop, and so may have left its work undone."""
    written = False
    """Whether its own transaction has already recorded its outcome."""
    committed: Sequence[Transition] = ()
    """The transitions that its own transactions have written."""
    after_commit: Callable[[], None] | None = None
    """The app's own code, to run once its transaction has committed. It must not raise."""
    has_slot = False
    followers: "deque[Run] | None" = None
    """With `run_ahead`: the jobs of its key that were claimed with it, and have yet to start."""
    again = False
    """Whether the handler is to be called once more."""
    others: Sequence[Transition] = ()
    """The transitions of a batch's other jobs, which must be written along with its own."""
    position = 0
    """Its place in its batch."""
    _ending: JobTransaction | None = None
    """Its transaction, while that is being committed."""
    _follow_ups: list[NewJob] | None = None
    _logs: LogTail | None = None
    _middleware: Middleware | None = None
    _notes: Notes | None = None
    _result: str | None = None

    def __init__(self, claim: Claim, job: Job[..., Any], environment: RunEnvironment) -> None:
        self.claim = claim
        self.job = job
        self._environment = environment
        self.began = time.monotonic()
        """When it was claimed, and later when it was started."""

    @property
    def claims(self) -> Sequence[Claim]:
        return [self.claim]

    @property
    def cancelled(self) -> bool:
        self.saw_stop = self.stop is not None
        return self.saw_stop

    @property
    def has_returned(self) -> bool:
        return self._over

    @property
    def keeps_logs(self) -> bool:  # type: ignore[override]
        return self._environment.settings.max_log_lines > 0 and not self._over

    @property
    def keep_on_success(self) -> Keep:  # type: ignore[override]
        return self.job.keep_on_success

    @property
    def workers_context(self) -> Context:
        return self._environment.context

    @property
    def resources(self) -> Any:
        return self._environment.resources

    @property
    def notes(self) -> Notes:
        return self._notes or read_notes(self.claim.progress)

    @notes.setter
    def notes(self, notes: Notes) -> None:
        self._notes = notes
        self._environment.on_progress(self)

    def notes_to_save(self) -> bytes:
        return msgspec.json.encode(self.notes)

    def replace_notes(self, saved: bytes) -> None:
        self.notes = read_notes(saved)

    def follow_with(self, call: Call) -> None:
        if self._over:
            raise NexJobError(f"Job {self.id} has already ended, so nothing can be enqueued on its success.")
        if call.job.dedupe_key is not None and call.job.name == self.job.name:
            self._refuse_own_key(call.job.dedupe_key)
        if self._follow_ups is None:
            self._follow_ups = []
        self._follow_ups.append(traced(self._following(call), self._onward_trace()))

    def publish(
        self,
        destination: Destination,
        body: Any,
        *,
        key: Key = None,
        headers: Headers = (),
        properties: Properties | None = None,
    ) -> None:
        key = self.claim.key if key is None else key
        self.follow_with(self.job.client.publication(destination, body, key, headers, properties))

    def end_transaction(self, transaction: JobTransaction, transition: Transition) -> Transition:
        """Returns the transition left to write.

        If the commit succeeded and its reply was lost, the store refuses that for its stale claim token.
        """
        try:
            self._ending = transaction
            transition = self._end_transaction(transaction, transition)
        finally:
            self._ending = None
            self.end_span(transition)
        return transition

    @property
    def middleware(self) -> Middleware:
        """What is to be left when the handler's call ends."""
        self._middleware = self._middleware or Middleware()
        return self._middleware

    def restart(self) -> None:
        self._over, self._follow_ups, self.began = False, None, time.monotonic()

    def adopt(self, logs: LogTail | None, follow_ups: list[NewJob] | None) -> None:
        """Takes on the logs and follow-ups of its batch as a whole."""
        self._logs = logs or self._logs
        if follow_ups:
            self._follow_ups = [*(self._follow_ups or ()), *follow_ups]

    def keep_log(self, line: str) -> None:
        if (logs := self._logs) is None:
            self._logs = [line]
        else:
            logs.append(line)
            del logs[: -self._environment.settings.max_log_lines]

    def call(self) -> Any:
        """Calls the handler with its message or its stored arguments. The context must be this run's own."""
        running_job.set(self)
        claim, job = self.claim, self.job
        if providers.sentry is not None:
            self.sentry_scope = providers.sentry.begin(job.client.app, claim, self.workers_context)
        if providers.tracer is None:
            body, envelope = claim.body, None if claim.envelope is None else decode_envelope(claim.envelope)
            self._envelope = envelope
        else:
            self.begin_span(providers.tracer)
            body, envelope = self._body, self._envelope
        if self._environment.declared.middlewares:
            self._enter_middleware()
        if envelope is None or envelope.is_call:
            args, kwargs = job.signature.decode(body or b"{}", envelope.keywords if envelope else ())
            return job.function(*args, **kwargs)
        view = job.signature.view_of(claim.binding, envelope.source)
        return job.function(view(unwrapped(body, envelope, job.client.connectors), claim.key, envelope))

    def returned(self, value: object) -> None:
        """Takes what the handler returned. If this raises, it is as if the handler had."""
        if self.job.result_codec is not None:
            self._result = self.job.result_codec.encode(value)

    def outcome(self, error: BaseException | None) -> Transition:
        if (
            error is None
            and self.stop is None
            and self._middleware is None
            and self.span is None
            and self.orm is None
        ):
            running_job.set(None)
            transition = self.success()  # a shortcut for the usual case
            if self.beginning is None and not transition.follow_ups:  # or it may yet fail
                # It is quicker to free these now, while they are in this processor's cache.
                self._envelope = self._logs = None
            return transition
        failed = error is not None
        error = self._conclude(error)
        if self.stop is Stop.REQUEUE and (self.saw_stop or failed):
            transition = self.requeue()
        elif error is None or self.stop is Stop.CANCEL:
            transition = self.success()
        else:
            transition = self._refund(error) if self._is_the_stores_fault(error) else self.failure(error)
        if self.span is not None and not self.uncommitted:
            self.end_span(transition)
        return transition

    def success(self) -> Transition:
        if self.stop is _CANCEL:
            return self._transition(State.CANCELLED)
        self.dependency_failed = False
        transition = self._transition(_SUCCEEDED)
        transition.keep = self.job.keep_of(self._envelope)
        if transition.keep is _NO_BODY:
            transition.envelope, transition.report, transition.progress = (
                trimmed(self.claim.envelope),
                None,
                None,
            )
        if self._follow_ups:
            transition.follow_ups = tuple(self._follow_ups)
        return transition

    def failure(self, error: BaseException, *, is_final: bool = False) -> Transition:
        examined = examine(error, self.job.function)
        self.dependency_failed = (
            counts_for_breaker(self, self._environment.declared.breakers.get(self.queue), error) or None
        )
        asked = None if is_final else asked_wait(self, error)
        if asked is not None and self.may_wait(asked):
            self._notes = replace(self.notes, put_off=self._put_off_with(asked))
            return put_off(self, self.requeue(asked), examined.cause)
        again = not is_final and self.job.retry.allows(self.attempt, error)
        if not again and self.notes.put_off:
            self._notes = replace(self.notes, put_off=0.0)  # an operator's retry starts afresh
        transition = self._transition(State.ENQUEUED if again else State.FAILED)
        add_consequences(self, transition, error, examined, min(asked or 0, self._later_for))
        return transition

    def may_wait(self, asked: float) -> bool:
        """Whether the job can be put off for that long, within its limit."""
        return self._put_off_with(asked) <= self._later_for

    def requeue(self, delay: float = 0) -> Transition:
        """Sends the job back to its queue, with this attempt refunded."""
        transition = self._transition(State.ENQUEUED, refund=1)
        transition.delay = delay
        return transition

    def give_up(self) -> Transition:
        """For a handler that is still running as its process ends. One past its timeout is charged."""
        if self.stop is Stop.TIMEOUT and not self._awaits_transaction:
            return self.failure(self._timeout())
        return self.requeue()

    def refused(self, transition: Transition, error: Exception) -> Transition:
        """What to write in place of a result that the store refuses, as it may a large follow-up."""
        if transition.to is not State.SUCCEEDED or not transition.follow_ups:
            return transition
        return self.failure(
            error, is_final=self.job.run_ahead
        )  # a retry would come after its key's later jobs

    def why_stopped(self) -> Exception:
        if self.stop is Stop.TIMEOUT:
            return self._timeout()
        return Conflict(f"Job {self.id} was told to stop, and its transaction was rolled back.")

    def expire(self) -> Transition:
        return self._transition(State.EXPIRED, refund=1)

    @property
    def _later_for(self) -> float:
        return seconds(self.job.retry.later_for, "later_for")

    def _put_off_with(self, asked: float) -> float:
        return self.notes.put_off + max(asked, LEAST_COUNTED)

    def _following(self, call: Call) -> NewJob:
        return call.following(self.claim)

    def _end_transaction(self, transaction: JobTransaction, transition: Transition) -> Transition:
        if transition.to is not State.SUCCEEDED:
            transaction.rollback()
            return transition
        try:
            if not transaction.commit([transition]):
                raise self._lost()
        except Exception as error:
            return self._spared(error) or self.failure(error)
        self.written, self.committed = True, [transition]
        count_transitions(self.job.client.app, [(self.claim, transition)])
        return transition

    def _enter_middleware(self) -> None:
        self._middleware = Middleware()
        self._middleware.enter(() if self.job.is_built_in else self._environment.declared.middlewares, self)

    def _conclude(self, error: BaseException | None) -> BaseException | None:
        """Ends the handler's call, and returns the error that stands."""
        error = self._flushed(error)  # first, so that the timeout covers it and the middleware sees its error
        if self.stop is Stop.TIMEOUT:
            # The traceback shows where it was stopped.
            error = self._timeout().with_traceback(None if error is None else traceback_of(error))
        if self._middleware is not None:
            error, self._middleware = self._middleware.leave(error), None
            error = self._flushed(error)  # it may have added to the session
        if self.orm is not None:
            self.orm.close()
        self._over, self.orm = True, None
        running_job.set(None)
        return error

    def _timeout(self) -> TimeoutError:
        return TimeoutError(f"The job ran for more than its timeout of {self.job.timeout:g} s.")

    def _refuse_own_key(self, dedupe_key: DedupeKey) -> None:
        """Refuses a follow-up with this job's own idempotency key, which would be dropped as a duplicate."""
        if lapses_at(dedupe_key, State.SUCCEEDED, now=1):
            owner = self.job.client.store.owners([dedupe_key.digest]).get(dedupe_key.digest)
            if any(claim.id == owner for claim in self.claims):
                raise BadArguments(
                    f"The follow-up has the idempotency key of job {owner} itself, so it would never be "
                    "stored. Give it a key of its own."
                )

    @property
    def _transactions(self) -> Transactions:
        if self._environment.transactions is None:
            raise NexJobError("A job with process=True cannot use a transaction. Write in a follow-up job.")
        return self._environment.transactions

    def _lost(self) -> Exception:
        return Conflict(f"This worker no longer holds job {self.id}.")

    def _spared(self, error: Exception) -> Transition | None:
        """For a commit that failed: the transition that requeues the job, or None if the job was at fault."""
        if isinstance(error, Conflict):
            log.warning("The transaction of job %d did not commit: %s", self.id, error)
            return self.requeue()
        return self._refund(error) if self._is_the_stores_fault(error) else None

    def _is_the_stores_fault(self, error: BaseException) -> bool:
        if self._awaits_transaction:
            return True
        if self._ending is not None:  # it no longer has its connection, so only the error can tell
            is_outage = is_store_error(error)
        elif (transaction := self.open_transaction) is not None:
            is_outage = any(map(transaction.is_outage, causes(error)))
        else:
            is_outage = is_store_error(error)
        return is_outage and self._environment.refunds.count(self.id) < MOST_REFUNDS

    def _refund(self, error: BaseException) -> Transition:
        delay = self._environment.refunds.add(self.id)
        log_refund(self, error, delay)
        return self.requeue(delay)

    def _transition(self, to: State, refund: int = 0) -> Transition:
        self._over = True
        claim = self.claim
        transition = Transition(
            claim.id, claim.claim_token, to, claim.attempt - refund, time.monotonic() - self.began
        )
        transition.origin = claim.origin
        if self._result is not None and to is _SUCCEEDED:
            transition.report = Report(None, tuple(self._logs or ()), self._result)
        elif self._logs:
            transition.report = Report(None, tuple(self._logs))
        if self._notes is not None:
            transition.progress = self.notes_to_save()
        return transition
