"""The part of a run that begins its transaction, and lends that to the handler or to an ORM."""

import asyncio
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nexjob_core.errors import NexJobError
from nexjob_core.store import JobTransaction
from nexjob_core.worker.refunds import is_store_error
from nexjob_core.worker.run_context import RunContext, Stop
from nexjob_core.worker.transactions import Aborted, Transactions

if TYPE_CHECKING:
    from nexjob_core.worker.orm.sessions import Factory, JobSession


class LendingRun(RunContext):
    task: "asyncio.Task[None] | None" = None
    open_transaction: JobTransaction | None = None
    beginning: "threading.Lock | None" = None
    """Set once the handler has asked for a transaction. It lets only one of its tasks begin one."""
    orm: "JobSession | None" = None
    uncommitted = False
    """True from when its transaction opens until it has committed or rolled back."""
    _awaits_transaction = False

    @property
    @abstractmethod
    def _transactions(self) -> Transactions: ...

    def transaction(self) -> Any:
        if self.task is not None:
            raise NexJobError("In a coroutine, use: await current_job().atransaction()")
        return self._begun().connection(asynchronous=False)

    async def atransaction(self) -> Any:
        begun = self.open_transaction or await self._transactions.off_the_loop(self._begun)
        return begun.connection(asynchronous=True)

    def session(self, factory: "Factory | None" = None) -> Any:
        from nexjob_core.worker.orm.sessions import JobSession

        if self.task is not None:
            raise NexJobError("In a coroutine, use: await current_job().asession()")
        begun = self._begun("session()")
        if self.orm is None:
            orm = JobSession(begun, factory)
            orm.open(self._transactions.identity)
            self.orm = orm
        return self.orm.session_from(factory, asynchronous=False)

    async def asession(self, factory: "Factory | None" = None) -> Any:
        from nexjob_core.worker.orm.async_sessions import AsyncJobSession

        begun = self.open_transaction or await self._transactions.off_the_loop(
            lambda: self._begun("asession()")
        )
        if self.orm is None:
            orm = AsyncJobSession(begun, factory)
            await orm.aopen(self._transactions.identity)
            # Meanwhile the job may have ended, or another of its tasks made the session.
            if self.orm is None and self.open_transaction is begun and not self._over:
                self.orm = orm
            else:
                orm.close()
        if self.orm is None:
            raise self._has_ended()
        return self.orm.session_from(factory, asynchronous=True)

    @property
    def may_commit(self) -> bool:
        """Whether the call's work will stand, if its handler returns."""
        return self.stop is None or self.stop is Stop.REQUEUE

    def wrap_transaction(self, wrap: Callable[[JobTransaction], JobTransaction]) -> None:
        """Lets a library that writes in the open transaction take part in ending it."""
        with self._transactions.lock:
            if self.open_transaction is not None and not isinstance(self.open_transaction, Aborted):
                self.open_transaction = wrap(self.open_transaction)

    def _flushed(self, error: BaseException | None) -> BaseException | None:
        try:
            if error is None and self.orm is not None and self.may_commit:
                self.orm.flush()
        except BaseException as raised:
            return raised
        return error

    def _begun(self, feature: str = "transaction()") -> JobTransaction:
        """Begins the job's transaction once.

        The job may end, or another of its tasks begin one, while this waits.
        """
        transactions = self._transactions
        if self.job.run_ahead:
            raise NexJobError(
                f"{self.name} has run_ahead=True, so it cannot have a transaction: the next job would "
                "start before it had committed. Remove run_ahead, or use a connection of your own."
            )
        with transactions.lock:
            beginning = self.beginning = self.beginning or threading.Lock()
        with beginning:
            if self.stop in (Stop.TIMEOUT, Stop.CANCEL) and self.open_transaction is None:
                raise NexJobError(
                    f"Job {self.id} has been told to stop, so nothing that it writes can commit."
                )
            if self.open_transaction is None and not self._over:
                self._awaits_transaction = True
                try:
                    begun = transactions.begin(feature, lambda: self.stop is None and not self._over)
                except Exception as error:
                    self._awaits_transaction = is_store_error(error)
                    raise
                self._awaits_transaction = False
                with transactions.lock:
                    if self._over:
                        transactions.end(begun.rollback)
                    else:
                        self.open_transaction, self.uncommitted = begun, True
        if self.open_transaction is None or self._over:
            raise self._has_ended()
        return self.open_transaction

    def _has_ended(self) -> Exception:
        return NexJobError(f"Job {self.id} has already ended, and so has its transaction.")
