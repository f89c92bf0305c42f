"""One batch of jobs, which takes one slot and may take several calls of its handler."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from nexjob_core.brokers import Destination
from nexjob_core.errors import NexJobError, Undeliverable
from nexjob_core.jobs.calls import Call
from nexjob_core.jobs.context import BatchContext, running_job
from nexjob_core.jobs.job import Job
from nexjob_core.messages.encoding import Headers, Key
from nexjob_core.messages.properties import Properties
from nexjob_core.store import FINAL, Claim, JobTransaction, NewJob, State, Transition
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.counts import count_transitions
from nexjob_core.telemetry.trace import Trace, shared
from nexjob_core.worker.error_reports import describe
from nexjob_core.worker.failures import asked_wait
from nexjob_core.worker.run import Run, RunEnvironment
from nexjob_core.worker.run_context import Stop

FAILURES_FOR_A_BREAKER = 2
"""Once this many jobs in a row have failed alone, the breaker counts a failure of the dependency."""
TIMEOUTS_FOR_ALL = 2
"""Once this many one-job calls in a row have timed out, the rest are charged a timeout without being run."""
ERRORS_IN_A_SPAN = 10


class BatchRun(Run, BatchContext):
    """A handler that raises is called again with each half, so only a job that fails alone is charged."""

    def __init__(self, claims: list[Claim], job: Job[..., Any], environment: RunEnvironment) -> None:
        super().__init__(claims[0], job, environment)
        self.parts: list[Run] = []
        self._pending: list[list[Run]] = [self.parts]
        """The groups of jobs that the handler is still to be called with. The last in the list is next."""
        self._group: list[Run] = []
        self._owners: list[Run] = []
        """The job behind each item of the handler's list."""
        self._failures: dict[Run, BaseException] = {}
        self._unfit: list[tuple[Run, BaseException]] = []
        """The jobs of this call whose input the handler cannot take."""
        self._decided: dict[Run, Transition] = {}
        self._written: set[Run] = set()
        self._stopped_keys: dict[int, Run] = {}
        """For each key in which a job has failed, that job. The key's later jobs are requeued."""
        self._lone_failures = self._lone_timeouts = 0
        self._has_one_key = self._has_one_tenant = False
        self._shared_origin: list[Trace | None] = []
        """A cache of the trace that all jobs of this call share, as a list of one."""
        self.size = 0
        """The bytes of its jobs' bodies."""
        self.add(claims)

    def add(self, claims: list[Claim]) -> None:
        for claim in claims:
            part = Run(claim, self.job, self._environment)
            part.position = len(self.parts)
            self.parts.append(part)
            self.size += len(claim.body or b"")

    @property
    def claims(self) -> Sequence[Claim]:
        return [part.claim for part in self.parts if part not in self._written]

    @property
    def may_commit(self) -> bool:
        return super().may_commit and not self._failures

    def attempt_of(self, index: int) -> int:
        return self._owners[index].attempt

    def fail(self, index: int, error: BaseException) -> None:
        if not issubclass(type(error), BaseException):
            raise NexJobError(f"fail takes an item's index and an exception, not {error!r:.80}.")
        self._failures.setdefault(self._owners[index], error)

    def publish(
        self,
        destination: Destination,
        body: Any,
        *,
        key: Key = None,
        headers: Headers = (),
        properties: Properties | None = None,
        item: int | None = None,
    ) -> None:
        if item is None:
            self.follow_with(self.job.client.publication(destination, body, key, headers, properties))
        else:
            self._owners[item].publish(destination, body, key=key, headers=headers, properties=properties)

    def call(self) -> Any:
        running_job.set(self)
        self.began, self._over, self._follow_ups, self._logs = time.monotonic(), False, None, None
        self._failures, self._owners, self._group, items = {}, [], [], []
        self.span, self._unfit = None, []
        for part in self._runnable(self._pending.pop()):
            if part.claim.order_hash in self._stopped_keys and self._is_behind(part):
                self._decided[part] = part.requeue()
                continue
            try:
                own = self.job.items_of(part.claim, part.open_envelope())
            except Exception as error:
                self._fail(part, error, seen=False)
                self._unfit.append((part, error))
                continue
            part.restart()
            self._group.append(part)
            self._owners += [part] * len(own)
            items += own
        self._shared_origin = []
        if providers.tracer is not None and (parts := self._group + [part for part, _ in self._unfit]):
            origins, sends = [part.trace for part in parts], self.job.is_built_in
            self.span = providers.tracer.begin_batch(
                self.job.client.app, parts[0].claim, origins, sends=sends
            )
        if not self._group:
            return None
        self.claim = self._group[0].claim
        if providers.sentry is not None:
            self.sentry_scope = providers.sentry.begin(self.job.client.app, self.claim, self.workers_context)
        self._has_one_key = len({(part.claim.order_hash, part.claim.key) for part in self._group}) == 1
        self._has_one_tenant = len({part.claim.tenant for part in self._group}) == 1
        self._enter_middleware()
        return self.job.function(items)

    def outcome(self, error: BaseException | None) -> Transition:
        failed = error is not None
        error = self._conclude(error)
        if self.stop is Stop.REQUEUE and (self.saw_stop or failed):
            transition = self.requeue()
        elif error is not None and self._is_the_stores_fault(error):
            transition = self._refund(error)
        else:
            self._judge(error)
            transition = self._next()
        # Each error's traceback leads back to this object, and that cycle would keep the handler's locals
        # alive.
        self._failures, self._unfit = {}, []
        if not self.uncommitted:
            self.end_span(transition)
        return transition

    def end_span(self, transition: Transition) -> None:
        if self.span is not None:
            self.span.end()

    def give_up(self) -> Transition:
        if self.stop is Stop.TIMEOUT and not self._awaits_transaction:
            self._fail_all([part for part in self._group if part not in self._decided], self._timeout())
            self.uncommitted = False
        return self.requeue()

    def refused(self, transition: Transition, error: Exception) -> Transition:
        """It is not known whose follow-up was refused, so every job that succeeded is charged an attempt."""
        succeeded = [
            p for p in self.parts if p not in self._written and self._decided[p].to is State.SUCCEEDED
        ]
        if not any(self._decided[part].follow_ups for part in succeeded):
            return transition
        self._stopped_keys = {}
        self._fail_all(succeeded, error)
        return self._next()

    def requeue(self, delay: float = 0) -> Transition:
        self._pending, self.again = [], False
        undone = set(self._group if self.uncommitted else ())
        # It is replaced in one step, since a commit may be reading it on another thread.
        self._decided = self._decided | {
            part: part.requeue(delay) for part in self.parts if part not in self._decided or part in undone
        }
        return self._next()

    def _end_transaction(self, transaction: JobTransaction, transition: Transition) -> Transition:
        decided = self._decided
        succeeded = [part for part in self._group if part in decided and decided[part].to is State.SUCCEEDED]
        if not succeeded:
            transaction.rollback()
            return transition
        # The jobs that finished earlier go in the same commit, so that no key's jobs are recorded out of
        # order.
        finished = [
            p for p in self.parts if p in decided and p not in self._written and decided[p].to in FINAL
        ]
        try:
            if not transaction.commit([decided[part] for part in finished]):
                raise self._lost()
            self._written.update(finished)
            self.committed = [*self.committed, *(decided[part] for part in finished)]
            count_transitions(self.job.client.app, ((part.claim, decided[part]) for part in finished))
            self._lone_failures = 0
        except Exception as error:
            for part in succeeded:
                del self._decided[part]
            if spared := self._spared(error):
                return spared
            self._judge(error)
            self._failures = {}
        return self._next()

    def _following(self, call: Call) -> NewJob:
        """A follow-up of the whole batch inherits a key or a tenant only if all its jobs have the same."""
        tenant = self.claim.tenant if self._has_one_tenant else None
        return (
            call.following(replace(self.claim, tenant=tenant))
            if self._has_one_key
            else call.for_tenant(tenant)
        )

    def _origin(self) -> Trace | None:
        self._shared_origin = self._shared_origin or [shared([part.trace for part in self._group])]
        return self._shared_origin[0]

    def _runnable(self, group: list[Run]) -> list[Run]:
        for part in group:
            if part.claim.overdue or part.stop is Stop.CANCEL:
                self._decided[part] = part.expire() if part.claim.overdue else part.success()
        return [part for part in group if part not in self._decided]

    def _judge(self, error: BaseException | None) -> None:
        if self.span is not None:
            errors = [*(each for _, each in self._unfit), *self._failures.values()]
            for each in errors[:ERRORS_IN_A_SPAN] if error is None else [error]:
                self.span.fail(describe(each))
        group = [part for part in self._group if part not in self._decided]
        asked = None if error is None else asked_wait(self, error)
        if error is not None and asked is not None and all(part.may_wait(asked) for part in group):
            return self._fail_all(group, error)  # halving would call again what has just asked for a pause
        if error is not None and len(group) > 1:
            self._pending += [group[len(group) // 2 :], group[: len(group) // 2]]
            return None
        if error is not None and group:
            self._failures = {group[0]: error}
        # The batch's transaction and follow-ups may include the failed job's work, so the others must run
        # again.
        undone = self._failures and (self.uncommitted or self._follow_ups)
        survivors = []
        for part in group:
            if part.claim.order_hash in self._stopped_keys and self._is_behind(part):
                self._decided[part] = part.requeue()
            elif part in self._failures:
                self._fail(part, self._failures[part], seen=True)
            else:
                survivors.append(part)
        if error is not None and group and group[0].dependency_failed:
            self._lone_failures += 1
        if error is not None and group and self.stop is Stop.TIMEOUT:
            self._lone_timeouts += 1
        if survivors and undone:
            self._pending.append(survivors)
        elif survivors:
            self._succeed(survivors)
        return None

    def _succeed(self, parts: list[Run]) -> None:
        self.dependency_failed, self._lone_timeouts = False, 0
        self._lone_failures = self._lone_failures if self.uncommitted else 0
        parts[0].adopt(self._logs, None)
        parts[-1].adopt(None, self._follow_ups)
        for part in parts:
            part.stop = None  # a cancel came too late, since its work cannot be parted from the others'
            self._decided[part] = part.success()

    def _fail_all(self, parts: list[Run], error: BaseException) -> None:
        for part in parts:
            if part.claim.order_hash in self._stopped_keys and self._is_behind(part):
                self._decided[part] = part.requeue()
            else:
                self._fail(part, error, seen=True)

    def _fail(self, part: Run, error: BaseException, *, seen: bool) -> None:
        part.canary, part.sentry_scope = self.canary, self.sentry_scope if seen else None
        part.adopt(self._logs if seen and not self.job.is_built_in else None, None)
        transition = self._decided[part] = part.failure(error)
        if self.dependency_failed is None:
            self.dependency_failed = part.dependency_failed
        # A handler that fails an item may have skipped that key's later ones, so those must run again.
        goes_on = (
            transition.to in FINAL and not transition.hold and (not seen or type(error) is Undeliverable)
        )
        if part.claim.order_hash is not None and not goes_on:
            self._stopped_keys[part.claim.order_hash] = part

    def _is_behind(self, part: Run) -> bool:
        assert part.claim.order_hash is not None
        return part.position > self._stopped_keys[part.claim.order_hash].position

    def _next(self) -> Transition:
        """Sets `again` if the handler is to be called again, or else gathers the transitions to write."""
        if is_down := self._lone_failures >= FAILURES_FOR_A_BREAKER:
            self.dependency_failed = True
        if self._pending and (is_down or self.stop is Stop.REQUEUE):
            self._pending = []
            self._decided |= {part: part.requeue() for part in self.parts if part not in self._decided}
        elif self._pending and self._lone_timeouts >= TIMEOUTS_FOR_ALL:
            self._pending, self._logs = [], None
            self._fail_all([part for part in self.parts if part not in self._decided], self._timeout())
        self.again = bool(self._pending)
        left = [] if self.again else [self._decided[part] for part in self.parts if part not in self._written]
        self.written, self.others = not self.again and not left, left[1:]
        return left[0] if left else Transition(self.id, self.claim.claim_token, State.SUCCEEDED, self.attempt)
