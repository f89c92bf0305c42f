"""Runs Django's ORM on a job's own transaction."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from typing import Any, cast

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from nexjob_core.app.django_connections import (
    connections_of_its_own,
    lend,
    lent_to,
    test_connections,
    watch_django,
)
from nexjob_core.django.borrowed import borrow
from nexjob_core.django.client import DjangoClient
from nexjob_core.django.config import project_app
from nexjob_core.django.opener import is_in_database
from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.jobs.context import current_job, running_job
from nexjob_core.jobs.django_commits import in_transaction
from nexjob_core.store import JobTransaction, Transition
from nexjob_core.worker.run import Run

log = logging.getLogger("nexjob")


def join_job_transaction(using: str = DEFAULT_DB_ALIAS) -> None:
    """From here on, what the ORM writes to that database commits with the job's success, or not at all."""
    run = _running(using)
    if run.task is not None:
        raise NexJobError("In a coroutine, use: await ajoin_job_transaction()")
    _refuse_open_block(run, using)
    run.transaction()
    _join(run, using)


async def ajoin_job_transaction(using: str = DEFAULT_DB_ALIAS) -> None:
    """`join_job_transaction`, for a coroutine."""
    run = _running(using)
    await sync_to_async(_refuse_open_block)(run, using)
    await run.atransaction()
    await sync_to_async(_join)(run, using)


def _refuse_open_block(run: Run, alias: str) -> None:
    if not lent_to(run, alias) and in_transaction(connections[alias]):
        raise NexJobError("Join the job's transaction before any atomic() block, which commits by itself.")


def _running(using: str) -> Run:
    run, app = cast(Run, current_job()), project_app()
    if run.job.client is not app.client:
        raise ConfigError(
            f"The ORM can join only a job of nexjob_core.django.app, and {run.name} is not one."
        )
    if not (is_in_database(app) or test_connections):
        raise ConfigError(
            "The ORM cannot join the job's transaction, because the store is not in Django's database. "
            "If NEXJOB['STORE'] does name that database, set NEXJOB['DATABASE'] to its alias. "
            "Start the worker from manage.py, not from a bindings file."
        )
    if using != (alias := cast(DjangoClient, app.client).alias):
        raise ConfigError(
            f"Writes to the database {using!r} cannot join the job's transaction, which is in {alias!r} with "
            f"the store. Keep the store in {using!r}, or give using={alias!r} to join only that database."
        )
    watch_django()
    return run


def _join(run: Run, alias: str) -> None:
    if lent_to(run, alias):
        return
    if (begun := run.open_transaction) is None:
        raise NexJobError(f"Job {run.id} has already ended, and so has its transaction.")
    lent = begun.connection(asynchronous=False)
    if connection := test_connections.get(alias):
        run.wrap_transaction(lambda own: cast(JobTransaction, _JoinedInTest(own, connection, run)))
    else:
        connection = borrow(alias, lent)
        run.wrap_transaction(lambda own: cast(JobTransaction, _Joined(own, connection, run)))
    lend(run, connection)


class _Shared:
    """A job's transaction, in which the ORM has a part."""

    def __init__(self, own: JobTransaction, connection: Any, run: Run) -> None:
        self._own, self._connection, self._run = own, connection, run
        self._depth = len(connection.atomic_blocks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def _unfinished(self) -> NexJobError | None:
        """Django would silently roll such a transaction back, and so the job must not succeed."""
        if self._connection.needs_rollback or len(self._connection.atomic_blocks) != self._depth:
            error = NexJobError(
                "The job returned, but Django's transaction had failed or was left in an atomic() block. "
                "Put a query whose error you catch in an atomic() block of its own."
            )
            error.__cause__ = self._connection.rollback_exc
            return error
        return None


class _Joined(_Shared):
    """Cancelling a coroutine does not stop its query, so a thread may still be using the connection."""

    def __init__(self, own: JobTransaction, connection: Any, run: Run) -> None:
        super().__init__(own, connection, run)
        # psycopg holds this for each statement. The other stores' transactions have a guard of their own.
        self._in_use = getattr(connection.connection, "lock", None) or threading.Lock()

    def commit(self, transitions: Sequence[Transition]) -> bool:
        if error := self._unfinished():
            self.rollback()
            raise error
        if not self._in_use.acquire(blocking=False):
            self._own.abort()
            raise NexJobError(
                "The job returned while one of its queries was still running. "
                "Wait for every query before returning."
            )
        try:
            committed = self._own.commit(transitions)
        finally:
            self._in_use.release()
        if committed and self._connection.run_on_commit:
            self._run.after_commit = self._call_back
        return committed

    def rollback(self) -> None:
        if not self._in_use.acquire(blocking=False):
            return self._own.abort()
        try:
            return self._own.rollback()
        finally:
            self._in_use.release()

    def _call_back(self) -> None:
        """The job has succeeded by now, so a callback's error is only logged."""
        with connections_of_its_own():
            for _, callback, _ in self._connection.run_on_commit:
                try:
                    callback()
                except BaseException:
                    log.exception(
                        "An on_commit callback of job %d (%s) has failed.", self._run.id, self._run.name
                    )


class _JoinedInTest(_Shared):
    """A test's store is not in Django's database. So a block on the test's connection ends with the job."""

    def __init__(self, own: JobTransaction, connection: Any, run: Run) -> None:
        self._block = transaction.atomic(connection.alias)
        self._block.__enter__()
        super().__init__(own, connection, run)

    def commit(self, transitions: Sequence[Transition]) -> bool:
        try:
            if error := self._unfinished():
                raise error
            self._connection.check_constraints()  # as a real commit would
            committed = self._own.commit(transitions)
        except BaseException:
            self.rollback()
            raise
        self._end_block(keep=committed)
        return committed

    def rollback(self) -> None:
        self._own.rollback()
        self._end_block(keep=False)

    def abort(self) -> None:
        self._own.abort()
        with suppress(Exception):
            self._end_block(keep=False)

    def _end_block(self, *, keep: bool) -> None:
        context = Context()
        context.run(running_job.set, self._run)  # so that Django finds the test's connection on this thread
        for block in reversed(self._connection.atomic_blocks[self._depth - 1 :]):
            context.run(block.__exit__, None if keep else Exception, None, None)
