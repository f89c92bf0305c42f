"""The state of an app at a glance. It reads counters and live jobs, and never the history."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.shared import (
    BINDINGS,
    GAPS,
    JOBS,
    PAUSED_BINDINGS,
    PAUSED_QUEUES,
    PROCESSES,
    THROTTLES,
    Entry,
)
from nexjob_core.fleet.values import BindingSettings, BindingState, Kind, Phase, Process
from nexjob_core.jobs.context import Notes
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import LIVE, JobCount, State, Store, Where
from nexjob_core.support import validation


class QueueOverview(Struct):
    name: str
    jobs: dict[State, int]
    paused: bool
    breaker: Stage | None
    """None until the queue's breaker has had a failure to count, and once the breaker has been removed."""
    removed: bool = False
    breaker_since: float | None = None
    """Since when its breaker has not been closed."""
    breaker_error: str | None = None
    """The error that last opened it."""


class BindingOverview(Struct):
    name: str
    sources: tuple[str, ...]
    jobs: tuple[str, ...]
    state: str
    """A phase. If no live process runs it, "removed" or "stopped"."""
    reason: str | None
    lag: int | None
    triggers: int
    last_gap: str | None
    rate: float
    """Messages stored a second, over about the last minute."""
    paused: bool
    """Whether a pause has been asked for. Its triggers take a few seconds to follow."""
    skipped: int
    """How many messages its live triggers have skipped since they started."""
    job_rates: dict[str, float] = {}
    """How much of its rate goes to each job. Only a route splits it."""


class WorkerOverview(Struct):
    id: str
    host: str
    pid: int
    queues: tuple[str, ...] | None
    running: int
    concurrency: int
    seen_seconds_ago: float
    silent: bool


class Unserved(Struct):
    """Unfinished jobs that no live worker would claim."""

    queue: str
    name: str
    count: int


class Removed(Struct):
    """Something that the app's processes no longer declare."""

    kind: Kind
    name: str
    since: float | None


class Overview(Struct):
    app: str
    jobs: dict[State, int]
    queues: list[QueueOverview]
    bindings: list[BindingOverview]
    workers: list[WorkerOverview]
    unserved: list[Unserved]
    throttles: dict[str, int]
    """How many permits of each are in use. Removed ones are left out."""
    held_keys: int
    removed: list[Removed] = []


def overview(
    store: Store, app: str, declared: dict[str, BindingSettings], job_counts: list[JobCount] | None = None
) -> Overview:
    """`declared` are bindings to show even if no trigger has run them yet."""
    job_counts = store.job_counts(app) if job_counts is None else job_counts
    of_queue = defaultdict(list)
    for job_count in job_counts:
        of_queue[job_count.queue].append(job_count)
    beats = PROCESSES.read(store, app)
    live = [beat.value for beat in beats.values() if beat.age <= beat.value.timeout]
    pause = PAUSED_QUEUES.get(store, app, "")
    paused, now = pause.value.queues if pause else frozenset(), store.info().now
    census = Census(store, app, beats)
    queues = {
        validation.queue_name(app, None),
        *(name for kind, name, _ in census.removed() if kind is Kind.QUEUE),
    }
    queues |= {
        job.queue for name, job in JOBS.values(store, app).items() if not census.is_removed(Kind.JOB, name)
    }
    circuits = {queue: circuit.at(now) for queue, circuit in census.circuits().items()}
    return Overview(
        app=app,
        jobs=_by_state(job_counts),
        queues=[
            _queue(queue, of_queue[queue], queue in paused, circuits.get(queue), census)
            for queue in sorted(queues | paused | circuits.keys() | of_queue.keys())
        ],
        bindings=_bindings(store, app, declared, beats.values(), census),
        workers=[
            WorkerOverview(
                id,
                process.host,
                process.pid,
                process.worker.queues,
                process.worker.running,
                process.worker.concurrency,
                round(age, 1),
                age > process.timeout,
            )
            for id, (process, _, age) in beats.items()
            if process.worker is not None
        ],
        unserved=_unserved(job_counts, live),
        throttles={
            name: sum(entry.value.permits.among(beats).in_use.values())
            for name, entry in THROTTLES.read(store, app).items()
            if not census.is_removed(Kind.THROTTLE, name)
        },
        held_keys=store.count(Where(app=app, states=(State.FAILED,), holds_key=True)),
        removed=[Removed(*each) for each in census.removed()],
    )


def progress_text(notes: Notes) -> str | None:
    if notes.done is None:
        return None
    total = "" if notes.total is None else f" of {notes.total:,.10g}"
    return f"{notes.done:,.10g}{total}" + (f": {notes.text}" if notes.text else "")


def _queue(
    name: str, job_counts: list[JobCount], paused: bool, circuit: Circuit | None, census: Census
) -> QueueOverview:
    queue = QueueOverview(name, _by_state(job_counts), paused, None, census.is_removed(Kind.QUEUE, name))
    if circuit is not None:
        queue.breaker, queue.breaker_since = circuit.stage, circuit.opened_at
        queue.breaker_error = circuit.error or None
    return queue


def _by_state(job_counts: list[JobCount]) -> dict[State, int]:
    return {
        state: sum(job_count.count for job_count in job_counts if job_count.state is state) for state in State
    }


def _bindings(
    store: Store,
    app: str,
    declared: dict[str, BindingSettings],
    beats: Iterable[Entry[Process]],
    census: Census,
) -> list[BindingOverview]:
    known = declared | {name: entry.value for name, entry in BINDINGS.read(store, app).items()}
    gaps, paused = GAPS.read(store, app), PAUSED_BINDINGS.read(store, app)
    states: defaultdict[str, list[BindingState]] = defaultdict(list)
    for process, _, age in beats:
        for state in process.bindings if age <= process.timeout else ():
            states[state.name].append(replace(state, lag=None, rate=0) if process.is_late(age) else state)
            known.setdefault(state.name, state.settings)
    overviews = []
    for name, settings in sorted(known.items()):
        worst = max(states[name], key=lambda state: list(Phase).index(state.phase), default=None)
        lags = [state.lag for state in states[name] if state.lag is not None]
        overviews.append(
            BindingOverview(
                name,
                settings.sources,
                settings.jobs,
                state=worst.phase if worst else census.of(Kind.BINDING, name),
                reason=worst.reason if worst else None,
                lag=sum(lags) if lags else None,
                triggers=len(states[name]),
                last_gap=gaps[name].value.text if name in gaps else None,
                rate=round(sum(state.rate for state in states[name]), 3),
                paused=name in paused,
                skipped=sum(state.skipped for state in states[name]),
                job_rates={job: _rate_to(job, states[name]) for job in settings.jobs},
            )
        )
    return overviews


def _rate_to(job: str, states: list[BindingState]) -> float:
    return round(sum(each.routed_rates.get(job, 0) if each.routed else each.rate for each in states), 3)


def _unserved(job_counts: list[JobCount], live: list[Process]) -> list[Unserved]:
    workers = [process.worker for process in live if process.worker is not None]
    counts: Counter[tuple[str, str]] = Counter()
    for job_count in job_counts:
        if job_count.state in LIVE and not any(
            worker.serves(job_count.queue, job_count.name) for worker in workers
        ):
            counts[job_count.queue, job_count.name] += job_count.count
    return [Unserved(queue, name, count) for (queue, name), count in sorted(counts.items())]
