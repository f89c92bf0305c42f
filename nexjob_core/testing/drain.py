"""Runs a test's jobs until none can start, and moves the clock from each due time to the next."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from typing import Any
from unittest.mock import patch

from nexjob_core.app import App
from nexjob_core.brokers import SENT, Outcome, Publisher
from nexjob_core.errors import NexJobError, StoreUnavailable, leaves
from nexjob_core.fleet.shared import CIRCUITS, TENANT_THROTTLES, THROTTLES, tenant_circuits
from nexjob_core.jobs.django_commits import release_held_calls
from nexjob_core.maintenance.cancel import finish_cancelling
from nexjob_core.maintenance.promote import promote
from nexjob_core.maintenance.schedules import fire_schedules
from nexjob_core.maintenance.unstage import unstage
from nexjob_core.policies.retry import Retry
from nexjob_core.store import Keep
from nexjob_core.store.clock import StillClock
from nexjob_core.testing.django_database import sharing
from nexjob_core.testing.worker import SteppedWorker

Tolerated = type[BaseException] | tuple[type[BaseException], ...]

ROUNDING = 1e-5
"""Times that differ by less than this count as equal, since they differ only by rounding."""
LOOK_AGAIN = 0.05


class DrainTimeout(NexJobError):
    """A drain did not end in time. The jobs that were running have been given back."""


def keep_up(app: App) -> None:
    """Does the maintenance that a worker does in the background, until none is left."""
    store, name = app.store, app.name
    release_held_calls()
    while unstage(store, name):
        pass
    finish_cancelling(store, name)
    while promote(store, name, lambda: None) == 0:
        pass
    if app.schedules:
        fire_schedules(store, name, app.schedules.values())


class _Nowhere(Publisher):
    """Confirms every message. What was published is read from its job."""

    def send(self, address: str, items: Any) -> list[Outcome]:
        return [SENT] * len(items)

    def close(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class _Watched(Retry):
    """A job's Retry that also reports each failure: of a handler, a batch's item, a decoding or a commit."""

    name: str
    tell: Callable[[str, int, BaseException], None]

    def allows(self, attempt: int, error: BaseException) -> bool:
        self.tell(self.name, attempt, error)
        return super().allows(attempt, error)


class Drain:
    def __init__(
        self,
        app: App,
        clock: StillClock,
        concurrency: int,
        over: float,
        tolerate: Tolerated,
        timeout: float,
    ) -> None:
        self._app = app
        self._clock = clock
        self._concurrency = concurrency
        self._end = clock.now + over
        self._tolerate = tolerate
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._claimed: Counter[str] = Counter()
        self.errors: list[BaseException] = []
        self.unexpected: list[BaseException] = []

    def run(self, loop: asyncio.AbstractEventLoop, resources: Any, django_connections: list[Any]) -> None:
        """It stops early, with the clock where it is, once there is an `unexpected` error."""
        with self._adapted(), sharing(django_connections) as between_jobs:
            while True:
                with closing(SteppedWorker(self._app, self._concurrency, loop, resources)) as worker:
                    worker.start()
                    self._run_what_is_due(worker, between_jobs)
                self._claimed += worker.claimed
                if self.unexpected:
                    return
                wait, left = min(self._waits(), default=None), self._end - self._clock.now
                if wait is None or wait > left + ROUNDING:
                    self._clock.advance(max(left, 0))
                    return
                self._clock.advance(max(wait, ROUNDING / 10))

    def give_up(self) -> None:
        self._deadline = 0

    def _run_what_is_due(self, worker: SteppedWorker, between_jobs: Callable[[], None]) -> None:
        while worker.in_flight.claimed or not self.unexpected:
            if time.monotonic() > self._deadline:
                raise self._too_long(worker)
            if not worker.in_flight.claimed:
                between_jobs()
                keep_up(self._app)
                if worker.step():
                    return
            elif not worker.wait(LOOK_AGAIN) and self._concurrency > 1 and not self.unexpected:
                # A running job may be waiting for one that it enqueued. In SQLite, it may also have the write
                # lock.
                with suppress(StoreUnavailable):
                    keep_up(self._app)
                    worker.step()

    def _waits(self) -> Iterator[float]:
        """How far the clock must move for each thing that waits for it."""
        app, store, now = self._app, self._app.store, self._clock.now
        if (due_in := store.promote(app.name, 0).next_in) is not None:
            yield due_in
        for schedule in app.schedules.values():
            if (occurrence := next(schedule.cron.after(now), None)) is not None:
                yield occurrence - now
        circuits = [CIRCUITS, *map(tenant_circuits, app.breakers)]
        rests = [each.until - now for kind in circuits for each in kind.values(store, app.name).values()]
        for name, usage in THROTTLES.read(store, app.name).items():
            rests.append(app.throttles[name].rest(usage.value, now))
        for name, usages in TENANT_THROTTLES.values(store, app.name).items():
            rests += (app.throttles[name].rest(usage, now) for usage, _ in usages)
        yield from (rest for rest in rests if rest > 0)

    @contextmanager
    def _adapted(self) -> Iterator[None]:
        with ExitStack() as patches:
            for connector in self._app.connectors.values():
                patches.enter_context(patch.object(connector, "publisher", _Nowhere))
            for job in dict.fromkeys(self._app.jobs.values()):
                retry = {each.name: getattr(job.retry, each.name) for each in fields(Retry)}
                settings: dict[str, Any] = {
                    "retry": _Watched(**retry, name=job.name, tell=self._note),
                    # All that could join a batch is there already.
                    "batch": job.batch and replace(job.batch, wait=0),
                    # A child would import the app afresh, with neither the test's store nor its mocks.
                    "process": False,
                    "keep_on_success": Keep.ALL,
                }
                patches.enter_context(patch.multiple(job, **settings))
            yield

    def _note(self, name: str, attempt: int, error: BaseException) -> None:
        self.errors.append(error)
        untolerated = [type(each) for each in leaves(error) if not issubclass(type(each), self._tolerate)]
        if untolerated and not issubclass(type(error), self._tolerate):
            with suppress(Exception):  # it may be frozen
                error.add_note(
                    f"Raised by the job {name} on attempt {attempt}. If the test expects that, "
                    f"drain with tolerate={untolerated[0].__name__}."
                )
            self.unexpected.append(error)

    def _too_long(self, worker: SteppedWorker) -> DrainTimeout:
        running = ", ".join(sorted({run.name for run in worker.in_flight.running.copy()})) or "none"
        started = (self._claimed + worker.claimed).most_common(3)
        most = ", ".join(f"{name} ({count:,})" for name, count in started) or "none"
        return DrainTimeout(
            f"The drain did not end in {self._timeout:g} s. Running: {running}. Started most often: {most}. "
            "A job may be stuck, enqueuing without end, or waiting for another, which needs a concurrency "
            "above 1. If it is only slow, give a longer timeout."
        )
