"""Starts and stops the triggers and the worker of one process."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Self

from nexjob_core.admin.health import Alert, Reader, Vitals, judge_process
from nexjob_core.admin.health.labels import AlertLabels
from nexjob_core.admin.names import Declared
from nexjob_core.app.announcement import announcement, declared_queues, role_of
from nexjob_core.app.django_connections import watch_django
from nexjob_core.app.django_sessions import close_idle_sessions
from nexjob_core.errors import ConfigError, StoreUnavailable
from nexjob_core.fleet.heartbeat import Heartbeat
from nexjob_core.fleet.values import BindingState, WorkerState
from nexjob_core.intake.binding import Binding
from nexjob_core.intake.loop import Intake
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.maintenance.cancel import finish_cancelling
from nexjob_core.maintenance.rescue import rescue
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Store
from nexjob_core.store.log_protocol import has_log
from nexjob_core.support import validation
from nexjob_core.support.descriptors import make_room_for_bindings
from nexjob_core.support.loop import Loop
from nexjob_core.support.text import one_line
from nexjob_core.telemetry import gauges, providers
from nexjob_core.telemetry.counts import count_messages, start_at_zero
from nexjob_core.telemetry.gauges import GaugeSource
from nexjob_core.worker import Worker

log = logging.getLogger("nexjob")

UNWIND_SECONDS = 1.0
"""How long interrupted handlers get to clean up."""
LAST_WRITE_SECONDS = 5.0
"""How long the last results wait for a store that is down, once `shutdown_timeout` has passed."""


class Runtime:
    """With `async with`, coroutine handlers run on the caller's event loop."""

    def __init__(
        self,
        store: Store,
        settings: AppSettings,
        declared: Declarations,
        bindings: Mapping[str, Binding],
        started: set["Runtime"],
        *,
        unopened: Callable[[], Store],
        triggers: bool,
        workers: bool,
        queues: Sequence[str] | None,
        concurrency: int,
        program: tuple[str, ...],
    ) -> None:
        """It is in the set `started` from `start` until `stop`.

        `unopened` gives the store without connecting.
        """
        self._store = store
        self._settings = settings
        self._declared = declared
        self._bindings = bindings
        self._started = started
        self._unopened = unopened
        queues = [queues] if isinstance(queues, str) else queues
        self.queues = (
            None if queues is None else tuple(validation.queue_name(settings.app, q) for q in queues)
        )
        self._concurrency = validation.whole(concurrency, "concurrency", 1, 100_000)
        self._wants_worker = workers
        role = role_of(program, triggers=triggers, workers=workers, queues=self.queues)
        announce = partial(announcement, settings.app, declared, bindings, role)
        self._heartbeat = Heartbeat(store, settings, announce, self.describe, self._joined)
        self._rescuing = Loop("Rescuing", self._rescue)
        self._worker: Worker | None = None
        judge = AlertLabels(Reader(store, settings.app, Declared(), explained=0), self.alerts)
        self._gauges = GaugeSource(
            store, settings.app, declared_queues(declared, bindings), declared.breakers, self.describe, judge
        )
        self.intakes = [
            Intake(store, binding, declared.jobs, self._heartbeat)
            for binding in bindings.values()
            if triggers
        ]
        cancelling = Loop("Cancelling", self._finish_cancelling)
        self._loops = [self._rescuing, cancelling, *(intake.loop for intake in self.intakes)]
        self.hurry = threading.Event()
        """Set to skip what is left of the shutdown's wait."""
        self.interrupted = False
        """Whether the shutdown interrupted a job, whose threads may then still be running."""

    def __enter__(self) -> Self:
        self.prepare()
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self.prepare, asyncio.get_running_loop())
        self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.stop)

    def prepare(self, event_loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Does the steps of starting that can fail or take long. No job or message is taken until `start`."""
        self._check_store()
        needed = sum(binding.trigger.descriptors for binding in self._bindings.values())
        make_room_for_bindings(needed if self.intakes else 0)
        if self._wants_worker:
            self._worker = Worker(
                self._store,
                self._settings,
                self._declared,
                self._heartbeat,
                self.queues,
                self._concurrency,
                event_loop,
                has_log=has_log(self._unopened()),
            )
            self._worker.open_lifespan()

    def start(self) -> None:
        self._start_counters()
        if self._worker is not None:
            watch_django()
            self._worker.start()
        for loop in (self._heartbeat.loop, *self._loops):
            loop.start()
        self._started.add(self)
        gauges.add(self._gauges)

    def describe(self) -> tuple[WorkerState | None, tuple[BindingState, ...]]:
        return self._worker.state if self._worker else None, tuple(intake.state for intake in self.intakes)

    @property
    def fatal(self) -> Exception | None:
        return self._heartbeat.fatal

    def alerts(self) -> list[Alert]:
        """What keeps this process from its work, as far as it knows without asking the store."""
        worker, bindings = self.describe()
        return judge_process(
            Vitals(
                time.time(),
                bindings,
                is_stopping=self._rescuing.stopping,
                has_joined=self._heartbeat.fresh,
                failing_write=self._heartbeat.loop.failure or (worker.failure if worker else None),
                lost_store=None if self.fatal is None else one_line(self.fatal),
                is_stuck=worker is not None and worker.is_stuck,
            )
        )

    def stop_taking(self) -> None:
        """The first step of `stop`, which waits for nothing: no more intake, claiming or rescue."""
        for loop in self._loops:
            loop.stop()
        if self._worker is not None:
            self._worker.stop_claiming()

    def stop(self, *, exiting: bool = False) -> bool:
        """Shuts down, and says whether every result was written.

        A handler's thread cannot be killed. If the process is `exiting`, such a handler's job is requeued
        last of all. Otherwise this waits for the handler, and keeps its claim meanwhile.
        """
        deadline = time.monotonic() + self._settings.shutdown_timeout
        self.stop_taking()
        if self._worker is not None:
            self._end_jobs(self._worker, deadline, exiting)
        self._wait(lambda: all(loop.join(0) for loop in self._loops), deadline, least=LAST_WRITE_SECONDS)
        unwritten = 0 if self._worker is None else self._write_last(self._worker, deadline, exiting)
        self._heartbeat.loop.stop()
        self._heartbeat.loop.join(UNWIND_SECONDS)
        self._started.discard(self)
        gauges.remove(self._gauges)
        close_idle_sessions()
        return not unwritten

    def _end_jobs(self, worker: Worker, deadline: float, exiting: bool) -> None:
        running = worker.in_flight.running
        self._wait(lambda: worker.dispatcher.has_stopped and not running, deadline)
        if running:
            log.warning(
                "Interrupting the jobs that are still running (%d). They will run again.", len(running)
            )
            self.interrupted = True
            worker.in_flight.interrupt_all()
            self._wait(lambda: not running, deadline=0, least=UNWIND_SECONDS if exiting else math.inf)
        worker.lifespan.leave(
            UNWIND_SECONDS if running else max(deadline - time.monotonic(), LAST_WRITE_SECONDS)
        )

    def _write_last(self, worker: Worker, deadline: float, exiting: bool) -> int:
        claimed = worker.in_flight.claimed
        worker.in_flight.abandon()
        self._wait(lambda: not claimed, deadline, least=LAST_WRITE_SECONDS)
        if unwritten := len(claimed):
            log.error("The results of %d jobs could not be written. They will run again.", unwritten)
        worker.stop_dispatcher()
        if not (exiting and self.interrupted):
            worker.close()
        return unwritten

    def _check_store(self) -> None:
        """Raises the errors that waiting cannot fix.

        A store that is merely down is waited for in the background.
        """
        if self.intakes and not self._unopened().durable:
            raise ConfigError(
                "A trigger cannot use memory://, because acknowledged messages would be lost with the "
                "process. Use sqlite:///jobs.db or PostgreSQL."
            )
        with suppress(StoreUnavailable):
            _ = self._store.session  # any use opens it, and checks its schema

    def _start_counters(self) -> None:
        app, jobs = self._settings.app, self._declared.jobs
        for name, job in jobs.items():
            start_at_zero(app, job.settings.queue, name, None)
        for binding in self._bindings.values():
            count_messages(app, binding.name, 0, 0)
            for job in (jobs[name] for name in binding.jobs if name in jobs):
                queue = binding.queue if binding.queue and not job.is_built_in else job.settings.queue
                start_at_zero(app, queue, job.name, binding.name)

    def _joined(self) -> None:
        if self._worker is not None:
            self._worker.dispatcher.expect()

    def _rescue(self) -> float:
        providers.look()  # an idle process has gauges to report too
        if self._worker is not None:
            watch_django()
        if self._heartbeat.may_judge_others:
            rescue(self._store, self._settings.app)
        return min(self._heartbeat.interval, 2)

    def _finish_cancelling(self) -> float:
        if self._heartbeat.may_judge_others:
            finish_cancelling(self._store, self._settings.app)
        return min(self._heartbeat.interval, 2)

    def _wait(self, done: Callable[[], bool], deadline: float, least: float = 0) -> None:
        """Waits until `deadline` unless hurried, and in any case for `least` seconds."""
        began = time.monotonic()
        while not done():
            now = time.monotonic()
            if now - began >= least and (now >= deadline or self.hurry.is_set()):
                return
            time.sleep(0.005 if now - began < 1 else 0.05)
