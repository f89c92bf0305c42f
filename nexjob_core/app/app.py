"""The App: where jobs, connectors and bindings are declared."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload
from zoneinfo import ZoneInfo

from nexjob_core.admin.filters import Filters
from nexjob_core.admin.found import FoundJobs
from nexjob_core.admin.names import Declared
from nexjob_core.admin.operator import Operator
from nexjob_core.admin.recording import Actor
from nexjob_core.app.announcement import declared_queues
from nexjob_core.app.lifespan import lifespan_manager
from nexjob_core.app.opener import StoreOpener, lazy_store
from nexjob_core.app.reimport import APP_OF_JOB, reimport
from nexjob_core.app.runtime import Runtime
from nexjob_core.brokers import Destination, Trigger
from nexjob_core.brokers.connector import Connector
from nexjob_core.errors import ConfigError
from nexjob_core.intake.binding import Binding, Tombstones, bound_targets
from nexjob_core.intake.field import Field
from nexjob_core.intake.route import Route, Target
from nexjob_core.jobs.calls import Call
from nexjob_core.jobs.client import Client
from nexjob_core.jobs.context import JobContext
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.jobs.handle import JobHandle
from nexjob_core.jobs.job import Job, JobOptions
from nexjob_core.jobs.schedule import Schedule
from nexjob_core.jobs.sender import Sender
from nexjob_core.messages.encoding import Headers, Key, key_bytes
from nexjob_core.messages.properties import Properties
from nexjob_core.policies.breaker import Breaker
from nexjob_core.policies.cron import Cron
from nexjob_core.policies.retention import DEFAULT_RETENTION, Retention
from nexjob_core.policies.settings import AppSettings
from nexjob_core.policies.throttle import Throttle
from nexjob_core.store import Keep, Store
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds
from nexjob_core.support.text import tenant_text

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=Connector)
M = TypeVar("M", bound=Callable[[JobContext], Iterator[None]])


class JobDecorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Job[P, R]: ...


class App:
    """A set of jobs and bindings that share a name and a store. Making one opens no connection."""

    def __init__(
        self,
        name: str,
        store: str | Store | None = None,
        *,
        heartbeat_interval: Duration = 5,
        heartbeat_timeout: Duration = 60,
        shutdown_timeout: Duration | None = None,
        batch_ack: bool = True,
        retention: Retention = DEFAULT_RETENTION,
        max_log_lines: int = 200,
        max_transactions: int = 10,
        migrate: bool = True,
        store_password: Callable[[], str] | None = None,
        lifespan: Callable[..., Any]
        | AbstractContextManager[Any]
        | AbstractAsyncContextManager[Any]
        | None = None,
    ) -> None:
        self.name = validation.identifier(name, "An app's name")
        interval = seconds(heartbeat_interval, "heartbeat_interval")
        timeout = seconds(heartbeat_timeout, "heartbeat_timeout")
        if not 0 < interval < timeout:
            raise ConfigError(
                f"heartbeat_interval ({interval:g} s) must be above zero and shorter than "
                f"heartbeat_timeout ({timeout:g} s)."
            )
        self.settings = AppSettings(
            app=self.name,
            heartbeat_interval=interval,
            heartbeat_timeout=timeout,
            shutdown_timeout=_shutdown_seconds(shutdown_timeout),
            batch_ack=batch_ack,
            max_log_lines=validation.whole(max_log_lines, "max_log_lines", 0, 10_000),
            max_transactions=validation.whole(max_transactions, "max_transactions", 1),
            retention=validation.instance(retention, Retention, "retention").over(DEFAULT_RETENTION),
        )
        self.lifespan = lifespan
        self.jobs: dict[str, Job[..., Any]] = {}
        self.connectors: dict[str, Connector] = {}
        self.bindings: dict[str, Binding] = {}
        self.breakers: dict[str, Breaker] = {}
        self.throttles: dict[str, Throttle] = {}
        self.schedules: dict[str, Schedule] = {}
        self.middlewares: list[Callable[[JobContext], Iterator[None]]] = []
        self.modules: dict[str, None] = {}
        """The modules that have declared something, in order. A job's child process imports them all."""
        self.program: tuple[str, ...] = ()
        """The target that a command loaded it from, and the only bindings that it was told to run."""
        self.runtimes: set[Runtime] = set()
        self.opener = StoreOpener(store, migrate=migrate, password=store_password, heartbeat_timeout=timeout)
        self.lazy_store = lazy_store(lambda: self.opener.ready())
        """What the app's parts are given in place of `store`, since making them must open no connection."""
        self.client = Client(self.name, self.lazy_store, self.connectors)

    def __repr__(self) -> str:
        return f"App({self.name!r})"

    @property
    def store(self) -> Store:
        """The store, which is opened and migrated on first use."""
        return self.opener.ready()

    @property
    def declared_queues(self) -> set[str]:
        return declared_queues(self.declarations, self.bindings)

    @property
    def declarations(self) -> Declarations:
        return Declarations(
            jobs=self.jobs,
            breakers=self.breakers,
            throttles=self.throttles,
            schedules=self.schedules,
            middlewares=self.middlewares,
            lifespan=None
            if self.lifespan is None
            else functools.partial(lifespan_manager, self.lifespan, self),
            reimport=functools.partial(reimport, self.modules, self.name, self.opener.url),
        )

    @property
    def declared(self) -> Declared:
        return Declared(
            jobs=self.jobs,
            queues=self.declared_queues,
            bindings={name: binding.settings for name, binding in self.bindings.items()},
            schedules={name: schedule.settings for name, schedule in self.schedules.items()},
            breakers=self.breakers,
            throttles=self.throttles,
        )

    def close(self) -> None:
        """Closes the store's connections."""
        self.opener.close()

    @overload
    def job(self, function: Callable[P, R], /) -> Job[P, R]: ...
    @overload
    def job(self, /, **options: Unpack[JobOptions]) -> JobDecorator: ...
    def job(self, function: Any = None, /, **options: Unpack[JobOptions]) -> Any:
        """Declares a `def` or `async def` function as a job. A higher `priority` runs first."""
        if function is None:
            return functools.partial(self.job, **options)
        if not callable(function):
            raise ConfigError(f"@app.job takes its options by name, as in @app.job(name={function!r}).")
        self._declaring("a job")
        job = Job(self.client, self.settings.retention, self.job, function, **options)
        if job.throttle and self.throttles.setdefault(job.throttle.name, job.throttle) != job.throttle:
            raise ConfigError(
                f"Two different throttles are named {job.throttle.name}. Give both jobs the same Throttle, "
                "or rename one of the throttles."
            )
        self._add(job)
        return job

    def queue(self, name: str, *, breaker: Breaker) -> None:
        """Gives a queue a circuit breaker. A queue needs no declaring otherwise."""
        self._declaring("a breaker")
        name = validation.queue_name(self.name, name)
        if self.breakers.setdefault(name, validation.instance(breaker, Breaker, "breaker")) is not breaker:
            raise ConfigError(f"The queue {name} already has a breaker. Call app.queue only once for it.")

    def schedule(
        self,
        cron: str,
        call: Call,
        *,
        zone: str | ZoneInfo = "UTC",
        name: str | None = None,
        overlap: bool = False,
    ) -> Schedule:
        """Enqueues a prepared call at each occurrence, once across all workers.

        Unless `overlap` is set, an occurrence is skipped while the last one's job is unfinished.
        """
        self._declaring("a schedule")
        if not isinstance(call, Call):
            raise ConfigError(f"schedule takes what job.prepare(...) returns, not {call!r:.80}.")
        schedule = Schedule(
            validation.label(name or call.job.name, "A schedule's name"), Cron(cron, str(zone)), call, overlap
        )
        if self.schedules.setdefault(schedule.name, schedule) is not schedule:
            raise ConfigError(
                f"{self.name} already has a schedule named {schedule.name}. "
                "Pass another name= to app.schedule."
            )
        return schedule

    def middleware(self, function: M) -> M:
        """Declares a generator that yields once, around every attempt. The first declared is outermost."""
        self._declaring("a middleware")
        generator: Any = function
        if not inspect.isgeneratorfunction(generator):
            raise ConfigError("A middleware must be a plain `def` that yields once. The job runs at `yield`.")
        self.middlewares.append(generator)
        return function

    def connector(self, name: str, connector: C) -> C:
        """Names a connection to a broker. Positions are stored under this name, so keep it."""
        if name in self.connectors:
            raise ConfigError(f"{self.name} already has a connector named {name}.")
        connector.name = validation.identifier(name, "A connector's name")
        self._declaring("a connector")
        self.connectors[name] = connector
        self._add(Sender(self.client, self.settings.retention, self.job, connector))
        return connector

    def bind(
        self,
        trigger: Trigger,
        target: Target | Route | Sequence[Target],
        *,
        name: str | None = None,
        queue: str | None = None,
        ordered: bool | str | Field = True,
        dedupe: str | Field | None = None,
        tenant: str | Field | None = None,
        decode: Callable[[bytes], Any] | None = None,
        encoding: str = "utf-8",
        tombstones: Tombstones = "deliver",
        max_backlog: int | None = 1_000_000,
        dead_letters: Destination | None = None,
    ) -> Binding:
        """Makes a job of each message, or one for each job in a list. A destination forwards it.

        A job may be given by its name, if its code is in another process. `ordered` is True for the
        broker's key, "partition", a Field, the name of a header, or False. `dedupe` and `tenant` are each a
        Field or the name of a header. `decode` makes the job's argument of the body.
        """
        self._declaring("a binding")
        if not isinstance(trigger, Trigger):
            raise ConfigError(f"bind takes a trigger first, such as a KafkaTrigger, not {trigger!r}.")
        binding = Binding(
            app=self.name,
            name=name or ",".join(trigger.sources)[: validation.LONGEST_NAME],
            trigger=trigger,
            targets=bound_targets(self.client, self.jobs, target),
            route=target.routing if isinstance(target, Route) else None,
            dead_letters=None if dead_letters is None else self.client.address_of(dead_letters),
            queue=None if queue is None else validation.queue_name(self.name, queue),
            ordered=ordered,
            encoding=encoding,
            tombstones=tombstones,
            max_backlog=max_backlog,
            dedupe=dedupe,
            tenant=tenant,
            decode=decode,
        )
        binding.refuse_rivals(self.bindings.values())
        if binding.name in self.bindings:
            raise ConfigError(
                f"{self.name} already has a binding named {binding.name}. Pass another name= to app.bind."
            )
        for bound in filter(self.jobs.__contains__, binding.jobs):
            binding.prepare(self.jobs[bound])
        self.bindings[binding.name] = binding
        return binding

    def enqueue_many(self, calls: Iterable[Call]) -> list[JobHandle]:
        """Stores prepared calls in order, one transaction for every 5,000 calls or 16 MiB."""
        return self.client.enqueue(calls)

    def publish(
        self,
        destination: Destination,
        body: Any,
        *,
        key: Key = None,
        headers: Headers = (),
        properties: Properties | None = None,
        connection: Any = None,
    ) -> JobHandle:
        """Stores a message for a worker to send. Bytes and text go as they are, and most else as JSON."""
        return self.enqueue_many([self.publication(destination, body, key, headers, connection, properties)])[
            0
        ]

    async def apublish(
        self,
        destination: Destination,
        body: Any,
        *,
        key: Key = None,
        headers: Headers = (),
        properties: Properties | None = None,
        connection: Any = None,
    ) -> JobHandle:
        return await self.client.aenqueue(
            self.publication(destination, body, key, headers, connection, properties)
        )

    def publication(
        self,
        destination: Destination,
        body: Any,
        key: Key = None,
        headers: Headers = (),
        connection: Any = None,
        properties: Properties | None = None,
    ) -> Call:
        """A message as a prepared call, for `enqueue_many` or `schedule`."""
        return self.client.publication(destination, body, key, headers, properties, connection)

    def handle(self, id: int) -> JobHandle[Any]:
        """The handle of a stored job, in any process."""
        return self.client.look_up(id)

    def find(self, **filters: Unpack[Filters]) -> FoundJobs:
        """The jobs that match every filter: to go through, count, retry, replay, cancel or delete."""
        return self.operator().find(filters)

    def pause_queue(self, name: str, *, by: str | None = None) -> None:
        """Once it returns, no worker starts another of the queue's jobs. `by` is for the audit trail."""
        self.operator(by).set_queue_paused(name, True)

    def resume_queue(self, name: str, *, by: str | None = None) -> None:
        self.operator(by).set_queue_paused(name, False)

    def reset_breaker(self, queue: str, *, tenant: Key = None, by: str | None = None) -> None:
        """Closes a queue's breaker, for one tenant or for all."""
        self.operator(by).reset_breaker(queue, None if tenant is None else tenant_text(key_bytes(tenant)))

    def pause_binding(self, name: str, *, by: str | None = None) -> None:
        """Its triggers stop taking messages within a few seconds. Stored jobs go on."""
        self.operator(by).set_binding_paused(name, True)

    def resume_binding(self, name: str, *, by: str | None = None) -> None:
        self.operator(by).set_binding_paused(name, False)

    def acknowledge_gaps(self, binding: str, *, by: str | None = None) -> None:
        """Ends the alert about a binding's gaps. The audit trail keeps what they were."""
        self.operator(by).acknowledge_gaps(binding)

    def pause_schedule(self, name: str, *, by: str | None = None) -> None:
        """Occurrences that fall in the pause are not made up for."""
        self.operator(by).set_schedule_paused(name, True)

    def resume_schedule(self, name: str, *, by: str | None = None) -> None:
        self.operator(by).set_schedule_paused(name, False)

    def run_schedule(self, name: str, *, by: str | None = None) -> JobHandle[Any]:
        """Enqueues a schedule's job now, even while it is paused."""
        return self.client.handle(*self.operator(by).run_schedule(name))

    def operator(self, by: str | None = None, via: str = "python") -> Operator:
        return Operator(self.lazy_store, self.name, self.declared, Actor.of_this_process(via).named(by))

    def running(
        self,
        *,
        triggers: bool = True,
        workers: bool = True,
        queues: Sequence[str] | None = None,
        concurrency: int = 32,
    ) -> Runtime:
        """Runs triggers and workers in the background for the length of a `with` or `async with` block."""
        return Runtime(
            self.lazy_store,
            self.settings,
            self.declarations,
            self.bindings,
            self.runtimes,
            unopened=lambda: self.opener.unchecked(),
            triggers=triggers,
            workers=workers,
            queues=queues,
            concurrency=concurrency,
            program=self.program,
        )

    def _add(self, job: Job[..., Any]) -> None:
        names = (job.name, *job.aliases)
        for name in self.jobs.keys() & names:
            raise ConfigError(f"{self.name} already has a job named {name}. Pass another name= to @app.job.")
        self.jobs.update(dict.fromkeys(names, job))
        for binding in self.bindings.values():  # it may have been bound by its name
            binding.prepare(job)
        if job.process:
            APP_OF_JOB.update({(self.name, name): self for name in names})
        self.client.result_codecs.update(dict.fromkeys(names, job.result_codec))
        if job.keep_on_success is Keep.NOTHING:
            self.client.purged_on_success.update(names)

    def _declaring(self, what: str) -> None:
        if self.runtimes:
            raise ConfigError(
                f"{self.name} is already running, so {what} cannot be added. "
                "Declare everything before app.running() starts."
            )
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        declarer = next((name for name in modules if not name.startswith("nexjob_core.")), "__main__")
        self.modules[declarer] = None


def _shutdown_seconds(given: Duration | None) -> float:
    """The default comes from the environment, so that a deployment can set it beside its own grace period."""
    if given is not None:
        return seconds(given, "shutdown_timeout")
    text = os.environ.get("NEXJOB_SHUTDOWN_TIMEOUT") or "30"
    try:
        return seconds(float(text), "NEXJOB_SHUTDOWN_TIMEOUT")
    except ValueError:
        raise ConfigError(f"NEXJOB_SHUTDOWN_TIMEOUT must be a number of seconds, not {text!r}.") from None
