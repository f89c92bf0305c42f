"""Reads the gauges of the apps that are running in this process."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.shared import JOBS
from nexjob_core.fleet.values import BindingState, Phase, WorkerState
from nexjob_core.policies.breaker import Stage
from nexjob_core.store import LIVE, JobCount, Store
from nexjob_core.telemetry.cached_query import CachedQuery
from nexjob_core.telemetry.instruments import (
    ACTIVE,
    ALERT,
    ALERTS,
    CIRCUIT,
    DEPTH,
    LAG,
    PHASE,
    TOTAL,
    Labels,
    Readings,
    Series,
)

STORE_REST = 5.0


class Judged(NamedTuple):
    kind: str
    severity: str
    subject: str


class Judge(Protocol):
    """Gives the alerts, which are judged in a higher layer."""

    severities: Collection[str]

    def of_app(self, job_counts: list[JobCount]) -> list[Judged]: ...

    def of_process(self, *, store_answers: bool) -> list[Judged]:
        """It makes no query."""


@dataclass(frozen=True, eq=False)
class GaugeSource:
    """What the gauges read of one running app."""

    store: Store
    app: str
    queues: Collection[str]
    """Those that the app declares. They get a depth even while they are empty."""
    queues_with_breakers: Collection[str]
    describe: Callable[[], tuple[WorkerState | None, tuple[BindingState, ...]]]
    judge: Judge


_sources: dict[GaugeSource, CachedQuery[tuple[Readings, list[Judged]]]] = {}


def add(source: GaugeSource) -> None:
    _sources[source] = CachedQuery(partial(_read_store, source), rest=STORE_REST, longest=30)


def remove(source: GaugeSource) -> None:
    _sources.pop(source, None)


def local() -> Readings:
    """The gauges of this process alone. They need no query."""
    readings: Readings = defaultdict(float)
    for source in list(_sources):
        of_app, (worker, bindings) = (("app", source.app),), source.describe()
        if worker is not None:
            readings[Series(ACTIVE, of_app)] += min(worker.running, worker.concurrency)
            readings[Series(TOTAL, of_app)] += worker.concurrency
        for binding in bindings:
            labels = (*of_app, ("binding", binding.name))
            readings |= _one_of(PHASE, labels, Phase, binding.phase)
            if binding.lag is not None:
                readings[Series(LAG, labels)] += binding.lag
    return readings


def fleet() -> Readings:
    """The gauges that come from the store. While it is down there is an alert, and no old figure."""
    readings: Readings = {}
    for source, query in list(_sources.items()):
        of_store, alerts = (answer := query.get()) or ({}, [])
        alerts = [*{*alerts, *source.judge.of_process(store_answers=answer is not None)}]
        of_app = (("app", source.app),)
        readings |= of_store | {Series(ALERT, (*of_app, *each._asdict().items())): 1 for each in alerts}
        for severity in source.judge.severities:
            count = sum(each.severity == severity for each in alerts)
            readings[Series(ALERTS, (*of_app, ("severity", severity)))] = count
    return readings


def _read_store(source: GaugeSource) -> tuple[Readings, list[Judged]]:
    store, app = source.store, source.app

    def depth(queue: str, state: str) -> Series:
        return Series(DEPTH, (("app", app), ("queue", queue), ("state", str(state))))

    counts = store.job_counts(app, LIVE)
    queues = {*source.queues, *(each.queue for each in counts)}
    queues |= {job.queue for job in JOBS.values(store, app).values()}
    readings = {depth(queue, state): 0.0 for queue in queues for state in LIVE}
    for each in counts:
        readings[depth(each.queue, each.state)] += each.count
    now, stages = store.info().now, dict.fromkeys(source.queues_with_breakers, Stage.CLOSED)
    stages |= {queue: circuit.at(now).stage for queue, circuit in Census(store, app).circuits().items()}
    for queue, stage in stages.items():
        readings |= _one_of(CIRCUIT, (("app", app), ("queue", queue)), Stage, stage)
    return readings, source.judge.of_app(counts)


def _one_of(gauge: str, labels: Labels, states: Iterable[str], present: str) -> Readings:
    return {Series(gauge, (*labels, ("state", str(state)))): float(state == present) for state in states}
