"""The Harness: an app on a store of its own, with no broker and a clock that the test moves."""

import asyncio
import copy
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count
from typing import Any, Self
from unittest.mock import patch

from nexjob_core.app import App
from nexjob_core.brokers import Delivery, Destination
from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.intake.binding import Binding
from nexjob_core.intake.job_maker import JobMaker, declared_settings
from nexjob_core.jobs.handle import JobHandle
from nexjob_core.jobs.job import Job
from nexjob_core.jobs.outbound import sender_name
from nexjob_core.messages.encoding import Headers, Key, body_bytes, header_pairs, key_bytes
from nexjob_core.messages.properties import Properties, stored_properties
from nexjob_core.store import State, Where, sql_store
from nexjob_core.store.clock import StillClock
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds
from nexjob_core.support.text import did_you_mean
from nexjob_core.testing.django_database import aconnections_of_test, connections_of_test
from nexjob_core.testing.drain import Drain, Tolerated, keep_up
from nexjob_core.testing.resources import Resources
from nexjob_core.testing.scratch import scratch_store
from nexjob_core.testing.stand_in import StandIn, standing_in
from nexjob_core.testing.stored import Published, StoredJob, arguments, every_job, publications, stored_job
from nexjob_core.worker.runners import Coroutines


class Harness:
    """For the length of a `with` or `async with` block, the app's jobs run only when the test drains.

    `store` is memory://, sqlite:// for a temporary file, or a PostgreSQL or MySQL URL, on whose server a
    database is created, as a copy of `template` if that is given. The clock starts at `now`.
    """

    url: str
    """Of the test's own store, for the test's own connections."""

    def __init__(
        self,
        app: App,
        store: str = "memory://",
        *,
        template: str | None = None,
        now: datetime | None = None,
        concurrency: int = 1,
    ) -> None:
        if now is not None and (not isinstance(now, datetime) or now.utcoffset() is None):
            raise ConfigError(f"now must be a datetime with a time zone, not {now!r}.")
        self.app = validation.instance(app, App, "app")
        self.errors: list[BaseException] = []
        """The exception of each attempt that has failed."""
        self._store, self._template = store, template
        self._clock = StillClock(int(time.time()) if now is None else now.timestamp())
        self._concurrency = validation.whole(concurrency, "concurrency", 1, 100_000)
        self._resources = Resources(app)
        self._numbers = count()
        self._opened: ExitStack | None = None
        self._is_async = self._draining = False

    def __enter__(self) -> Self:
        app = self.app
        if app.runtimes or isinstance(app.opener, StandIn):
            raise ConfigError(f"{app.name} is already running, or in another Harness. End that first.")
        with ExitStack() as opened:
            store, self.url = opened.enter_context(scratch_store(self._store, self._template, self._clock))
            opened.enter_context(standing_in(app, store, self.url))
            # A web app under test may embed its workers and triggers.
            opened.enter_context(patch.object(app, "running", lambda **_: nullcontext()))
            self._own_loop = opened.enter_context(closing(Coroutines(lambda *_: None, None))).loop
            opened.callback(self._resources.close)
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        opened, self._opened, self._is_async = self._opened, None, False
        if opened is not None:
            opened.close()

    async def __aenter__(self) -> Self:
        self.__enter__()
        self._is_async = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.__exit__)

    @property
    def now(self) -> datetime:
        """The store's time. Python's own clock is left alone."""
        return datetime.fromtimestamp(self._clock.now, UTC)

    def send(
        self,
        binding: str | Binding,
        body: Any,
        *,
        key: Key = None,
        headers: Headers = (),
        properties: Properties | None = None,
        wrapped: bool = False,
        **coordinates: Any,
    ) -> list[JobHandle]:
        """Stores a message as its trigger would. Bytes and text go as they are, and anything else as JSON.

        `binding` is a binding, its name, or a topic or queue that it reads. If its trigger unwraps messages,
        `body` is the one inside, unless it is said to be `wrapped`. A duplicate or a skipped message
        makes no job.
        """
        app = self._open_app()
        bound, source = _find_binding(app, binding)
        trigger = copy.copy(bound.trigger)
        trigger.unwrap = trigger.unwrap if wrapped else None
        number = next(self._numbers)
        usual: dict[str, Any] = {
            trigger.ref_coordinate: str(number) if trigger.ref_coordinate.endswith("_id") else number
        }
        usual |= {"partition": 0} if trigger.partitioned else {}
        stored_key, pairs = None if key is None else key_bytes(key), header_pairs(headers)
        delivery = Delivery(
            source, body_bytes(body), stored_key, pairs, self._clock.now, usual | coordinates, stored_key
        )
        delivery.properties = None if properties is None else stored_properties(properties)
        jobs = JobMaker(replace(bound, trigger=trigger), declared_settings(app.store, bound, app.jobs)).jobs(
            [delivery]
        )
        ids = app.store.enqueue(jobs)
        return [
            app.client.handle(id, job.name) for job, id in zip(jobs, ids, strict=True) if isinstance(id, int)
        ]

    def drain(self, *, over: Duration = 0, tolerate: Tolerated = (), timeout: Duration = 30) -> None:
        """Runs jobs until none can start. With `over`, that much time passes, and each runs as it falls due.

        It raises the first error of a job that is not of a kind to `tolerate`, or DrainTimeout after
        `timeout` real seconds.
        """
        __tracebackhide__ = True
        if self._is_async:
            raise NexJobError("Under `async with`, use: await harness.adrain()")
        drain = self._begin_drain(over, tolerate, timeout)
        self._run(drain, self._own_loop, connections_of_test(), leave=False)
        if drain.unexpected:
            raise drain.unexpected[0]

    async def adrain(self, *, over: Duration = 0, tolerate: Tolerated = (), timeout: Duration = 30) -> None:
        """`drain`, with coroutine handlers on the caller's event loop."""
        __tracebackhide__ = True
        loop, connections = asyncio.get_running_loop(), await aconnections_of_test()
        drain = self._begin_drain(over, tolerate, timeout)
        # Without `async with`, this loop may be gone by the time that the harness closes.
        work = asyncio.to_thread(self._run, drain, loop, connections, leave=not self._is_async)
        running = asyncio.ensure_future(work)
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            drain.give_up()
            await asyncio.gather(running, return_exceptions=True)
            raise
        if drain.unexpected:
            raise drain.unexpected[0]

    def advance(self, duration: Duration) -> None:
        """Moves the clock and runs no job, as if the workers had been down for that long."""
        keep_up(self._open_app())  # a schedule counts from when it is first seen
        self._clock.advance(seconds(duration, "The time to advance by"))
        keep_up(self.app)

    def jobs(self, job: Job[..., Any] | str | None = None, *, state: str | None = None) -> list[StoredJob]:
        """The jobs of that name and state, or else all but outbound messages, oldest first."""
        app = self._up_to_date()
        if state is not None and state not in tuple(State):
            raise ConfigError(f"There is no state {state!r}. {did_you_mean(str(state), map(str, State))}")
        where = Where(
            app=app.name,
            names=None if job is None else (_job_name(app, job),),
            states=None if state is None else (State(state),),
        )
        hidden = set(map(sender_name, app.connectors)) if job is None else set()
        return [stored_job(found) for found in every_job(app, where) if found.job.name not in hidden]

    def enqueued(self, job: Job[..., Any] | str) -> list[dict[str, Any]]:
        """The arguments of each call of a job, oldest first, whether or not it has run."""
        app = self._up_to_date()
        if (name := _job_name(app, job)) not in app.jobs:
            raise ConfigError(
                f"The code of {name} is not in this app. Look at the messages of jobs({name!r})."
            )
        return [arguments(app, found) for found in every_job(app, Where(app=app.name, names=(name,)))]

    def published(self, destination: Destination | None = None) -> list[Published]:
        """The messages committed for a destination, or for any, oldest first. They need no drain."""
        app = self._up_to_date()
        if destination is not None:
            app.publication(destination, None)  # refuses what is no destination of this app
        found = publications(app, {sender_name(name): name for name in app.connectors})
        return [message for message in found if destination in (None, message.destination)]

    def sql(self, statement: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        """Runs and commits a statement in the database that `transaction()` uses, and returns its rows."""
        store = sql_store(self._open_app().store, "sql()")
        if self.url.startswith("mysql://"):
            from nexjob_core.testing.scratch_mysql import run_sql

            return run_sql(self.url, statement, parameters)
        transaction = store.begin()
        try:
            connection = transaction.connection(asynchronous=False)
            cursor = (
                connection.execute(statement, parameters) if parameters else connection.execute(statement)
            )
            rows: list[tuple[Any, ...]] = cursor.fetchall() if cursor.description else []
        except BaseException:
            transaction.rollback()
            raise
        transaction.commit([])
        return rows

    def _open_app(self) -> App:
        if self._opened is None:
            raise NexJobError("The harness is not open. Write: with Harness(app) as harness:")
        return self.app

    def _up_to_date(self) -> App:
        keep_up(self._open_app())
        return self.app

    def _begin_drain(self, over: Duration, tolerate: Tolerated, timeout: Duration) -> Drain:
        kinds = tolerate if isinstance(tolerate, tuple) else (tolerate,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ConfigError(f"tolerate must be an exception class or a tuple of them, not {tolerate!r}.")
        if self._draining:
            raise NexJobError("A drain is already under way. Wait for it to return before starting another.")
        span, limit = seconds(over, "over"), seconds(timeout, "timeout", above_zero=True)
        drain = Drain(self._open_app(), self._clock, self._concurrency, span, tolerate, limit)
        self._draining = True
        return drain

    def _run(
        self, drain: Drain, loop: asyncio.AbstractEventLoop, connections: list[Any], *, leave: bool
    ) -> None:
        try:
            drain.run(loop, self._resources.on(loop), connections)
        finally:
            self.errors += drain.errors
            self._draining = False
            if leave:
                self._resources.close()


def _find_binding(app: App, wanted: str | Binding) -> tuple[Binding, str]:
    """The binding, and the source that the message is to come from."""
    name = wanted.name if isinstance(wanted, Binding) else str(wanted)
    readers = (each for each in app.bindings.values() if each.settings.reads(name))
    if (binding := app.bindings.get(name) or next(readers, None)) is None:
        known = {source for each in app.bindings.values() for source in (each.name, *each.trigger.sources)}
        raise ConfigError(f"There is no binding {name!r}. {did_you_mean(name, known)}")
    return binding, binding.source_for(name)


def _job_name(app: App, job: Job[..., Any] | str) -> str:
    """A misspelt name must not pass for a job that was never enqueued."""
    known = app.jobs.keys() | {name for binding in app.bindings.values() for name in binding.jobs}
    name = job.name if isinstance(job, Job) and job.client is app.client else job
    if not isinstance(name, str) or name not in known:
        raise ConfigError(f"{app.name} has no job {name!r}. {did_you_mean(str(name), known)}")
    return name
