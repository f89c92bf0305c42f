"""Starts and stops a worker's threads: dispatching, listening, and maintenance."""

import asyncio
import time

from msgspec.structs import replace

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.retries import count_retried
from nexjob_core.fleet.values import WorkerState
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.maintenance.promote import promote
from nexjob_core.maintenance.purge import Purger
from nexjob_core.maintenance.schedules import fire_schedules
from nexjob_core.maintenance.unstage import unstage
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Listener, Store
from nexjob_core.support.loop import Loop
from nexjob_core.worker.dispatcher import POLL, Dispatcher
from nexjob_core.worker.lifespan import Lifespan
from nexjob_core.worker.log_capture import capture_job_logs

SHORTEST_GAP = 0.05
"""The least time between two steps of a loop that notifications wake. Hundreds may come in a second."""


class Worker:
    def __init__(
        self,
        store: Store,
        settings: AppSettings,
        declared: Declarations,
        heartbeat: Membership,
        queues: tuple[str, ...] | None,
        concurrency: int,
        event_loop: asyncio.AbstractEventLoop | None,
        *,
        has_log: bool,
    ) -> None:
        self._store = store
        self._app = app = settings.app
        job_settings = {name: job.settings for name, job in declared.jobs.items()}
        self._offer = WorkerState(
            tuple(declared.jobs),
            queues,
            concurrency,
            settings=job_settings,
            audit_seconds=settings.retention.audit_seconds,
        )
        self.dispatcher = Dispatcher(
            store, settings, declared, heartbeat, self._offer, event_loop, has_log=has_log
        )
        self.in_flight = self.dispatcher.in_flight
        self.lifespan = Lifespan(app, declared.lifespan, self.in_flight.coroutines.loop)
        self._last_woken = 0.0
        self._listener: Listener | None = None
        purger = Purger(app, settings.retention)
        self._promoting = Loop("Promoting", self._promote)
        self._unstaging = Loop("Enqueuing staged calls", self._unstage)
        self._maintenance = [
            self._promoting,
            self._unstaging,
            Loop("Listening", self._listen, finish=self._stop_listening),
            Loop("Counting retried jobs", lambda: count_retried(store, app)),
            # Purging waits for the first heartbeat, which declares how long our jobs are kept.
            Loop("Purging", lambda: purger.step(store) if heartbeat.fresh else POLL, longest_wait=60),
        ]
        if schedules := list(declared.schedules.values()):
            self._maintenance.append(Loop("Scheduling", lambda: fire_schedules(store, app, schedules)))

    @property
    def state(self) -> WorkerState:
        running = self.in_flight.slots_wanted - self.in_flight.slots.waiting
        return replace(self._offer, running=running, failure=self.dispatcher.failure, is_stuck=self.is_stuck)

    @property
    def is_stuck(self) -> bool:
        return len(self.in_flight.timeouts.stuck) >= self._offer.concurrency

    def open_lifespan(self) -> None:
        try:
            self.in_flight.environment.resources = self.lifespan.enter()
        except BaseException:
            self.in_flight.close()
            raise

    def start(self) -> None:
        capture_job_logs()
        for loop in (*self.in_flight.loops, *self._maintenance, self.dispatcher.loop):
            loop.start()

    def stop_claiming(self) -> None:
        self.dispatcher.stop_claiming()
        for loop in self._maintenance:
            loop.stop()

    def stop_dispatcher(self) -> None:
        self.dispatcher.loop.stop()
        self.dispatcher.loop.join(1)

    def close(self) -> None:
        for loop in self.in_flight.loops:
            loop.stop()
        self.in_flight.close()
        for loop in (*self.in_flight.loops, *self._maintenance):
            loop.join(1)

    def _promote(self) -> float:
        return _after_a_pause(promote(self._store, self._app, self.dispatcher.expect))

    def _unstage(self) -> float:
        wait = 0 if unstage(self._store, self._app) else POLL
        # A call is staged before its caller commits, so after a notification it looks again, ever less often.
        return _after_a_pause(min(wait, max(time.monotonic() - self._last_woken, SHORTEST_GAP)))

    def _listen(self) -> float:
        if self._listener is None:
            self._listener = self._store.listen(self._app)
            self.dispatcher.expect()
        if self._listener.wait(0.25):
            self._last_woken = time.monotonic()
            self.dispatcher.expect()
            self._promoting.wake()
            self._unstaging.wake()
        return 0

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.close()


def _after_a_pause(wait: float) -> float:
    """Sleeps through the start of the wait, so that no notification can cut that part short."""
    time.sleep(pause := min(wait, SHORTEST_GAP))
    return wait - pause
