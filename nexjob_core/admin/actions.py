"""What an operator does to a selection of jobs: retry, replay, cancel and delete."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from operator import add
from typing import NamedTuple

from msgspec import structs

from nexjob_core.admin.overtaken import Overtaken
from nexjob_core.admin.search import with_bodies
from nexjob_core.admin.selection import Selection
from nexjob_core.fleet.shared import CANCELS
from nexjob_core.fleet.values import Flag
from nexjob_core.store import FINAL, LIVE, JobDetails, JobRow, NewJob, State, Store, Transition, Where
from nexjob_core.support.text import counted
from nexjob_core.telemetry.counts import count_enqueued

COPY_TAG = "replay-of:"
"""Each job that a replay makes has this tag, followed by the id of its original."""
IN_BACK_OFF: dict[str, object] = {"states": (State.SCHEDULED,), "attempted": True}

Spare = Callable[[list[JobRow]], set[int]]
"""Takes each page of a selection, and returns the ids of the jobs that are to be left alone."""


class Agreed(NamedTuple):
    """What an operator confirmed: the time at which the jobs were counted, and the count that was shown."""

    at: float
    jobs: int | None = None

    def covers(self, where: Where, job: JobRow) -> bool:
        """False for an old job that has finished since it was counted, or has come to match by running."""
        by_outcome = where.states is not None or where.cause is not None
        return (job.finished_at or (by_outcome and job.started_at) or 0) <= self.at


class Done(NamedTuple):
    """How many jobs an action tried, how many of those it took, and how many more it spared."""

    tried: int = 0
    taken: int = 0
    spared: int = 0
    unblocked: int = 0
    """Those of the taken jobs that stay failed, and have only let their keys go on."""
    stopping: int = 0
    """Running jobs that were asked to stop. They are not among the taken, since each may yet finish."""

    @property
    def refused(self) -> int:
        return self.tried - self.taken - self.stopping

    def plus(self, other: "Done") -> "Done":
        return Done(*map(add, self, other))


@dataclass(frozen=True)
class Action:
    """Something done to the jobs of a selection that it applies to."""

    verb: str
    done: str
    applies_to: str
    parts: tuple[dict[str, object], ...]
    """The jobs that it applies to, as sets of fields for a Where."""
    act: Callable[[Store, str, list[JobRow]], Done]
    newest_first: bool = False
    spares: Callable[[Store, Selection], Spare] | None = None
    """Picks out the jobs that it would be a mistake to take."""
    why_spared: str = ""
    foresee: Callable[[State, int], Done] = lambda state, jobs: Done(jobs, jobs)
    """What it would do to so many jobs in that state."""

    def sentence(self, taken: int, unblocked: int = 0, stopping: int = 0, *, would: bool = False) -> str:
        """What it did, or would do, with no full stop."""
        verb, free, ask = (self.verb, "free", "ask") if would else (self.done.lower(), "freed", "asked")
        parts = [
            (taken - unblocked, f"{verb} {counted(taken - unblocked, 'job')}"),
            (unblocked, f"{free} {counted(unblocked, 'key')}"),
            (stopping, f"{ask} {counted(stopping, 'running job')} to stop"),
        ]
        *first, last = [text for count, text in parts if count] or [parts[0][1]]
        return ("would " * would + (f"{', '.join(first)} and {last}" if first else last)).capitalize()

    def preview(self, store: Store, selection: Selection, limit: int | None = None) -> Done:
        """What `apply` would do."""
        if self.spares is not None:
            return replace(self, act=lambda store, app, jobs: Done(len(jobs), len(jobs))).apply(
                store, selection, limit=limit
            )
        total = Done()
        for part in self.narrowed(selection):
            # Running jobs are counted apart. That is quick, since there are few.
            states, left = part.where.states or (), None if limit is None else limit - total.tried
            count = part.count(store, left)
            running = (
                part.narrowed(states=(State.PROCESSING,)).count(store, count)
                if State.PROCESSING in states
                else 0
            )
            total = total.plus(self.foresee(State.PROCESSING, running))
            total = total.plus(self.foresee(states[0], count - running))
        return total

    def apply(
        self, store: Store, selection: Selection, agreed: Agreed | None = None, limit: int | None = None
    ) -> Done:
        """Jobs that are stored while it runs are left alone."""
        total = Done()
        for step, _ in self.steps(store, selection, agreed, limit):
            total = total.plus(step)
        return total

    def steps(
        self, store: Store, selection: Selection, agreed: Agreed | None = None, limit: int | None = None
    ) -> Iterator[tuple[Done, list[JobRow]]]:
        """As `apply`, a page at a time, each with the jobs that it tried."""
        left = min((most for most in (limit, agreed and agreed.jobs) if most is not None), default=None)
        selection = (selection.as_of(agreed.at) if agreed else selection).so_far(store)
        spare = self.spares(store, selection) if self.spares else lambda jobs: set[int]()
        began = store.info().now
        for index, part in enumerate(self.narrowed(selection) if left != 0 else ()):
            for page in part.pages(store, newest_first=self.newest_first, size=left and max(left, 50)):
                page = [job for job in page if not agreed or agreed.covers(selection.where, job)]
                if index:  # a job that has started meanwhile may be one that an earlier part took
                    page = [job for job in page if (job.started_at or 0) <= began]
                # No job beyond the limit is looked at, or it might be counted as spared.
                while True:
                    some, page = page[:left], page[left or len(page) :]
                    spared = spare(some)
                    some = [job for job in some if job.id not in spared]
                    done = self._take(store, selection.app, some)
                    yield done._replace(spared=len(spared)), some
                    if left is not None and not (left := left - done.tried):
                        return
                    if not page:
                        break

    def _take(self, store: Store, app: str, jobs: list[JobRow]) -> Done:
        if not jobs:
            return Done()
        done = self.act(store, app, jobs)
        store.notify(app)
        return done

    def narrowed(self, selection: Selection) -> Iterator[Selection]:
        for fields in self.parts:
            part = selection.narrowed(**fields)
            if selection.where.cause is not None:
                # A job with a cause has run, even if it was put off and so has no attempt counted.
                part = part.narrowed(attempted=None)
            if selection.where.holds_key is False and part.where.holds_key:
                continue
            wanted = State if selection.where.states is None else selection.where.states
            if states := tuple(state for state in part.where.states or () if state in wanted):
                yield part.narrowed(states=states)


def _retry(store: Store, app: str, jobs: list[JobRow]) -> Done:
    if jobs[0].state is State.FAILED:
        return Done(len(jobs), len(store.retry(app, [job.id for job in jobs])))
    made = store.transition([Transition(job.id, job.claim_token, State.ENQUEUED, 0) for job in jobs])
    return Done(len(jobs), sum(made))


def _overtaken(store: Store, selection: Selection) -> Spare:
    return Overtaken(store, selection).among


def _replay(store: Store, app: str, jobs: list[JobRow]) -> Done:
    made = 0
    for originals in _replayable(store, app, jobs):
        if copies := [_copy(app, details) for details in originals]:
            count_enqueued(copies, store.enqueue(copies))
            made += len(copies)
    return Done(len(jobs), made)


def _replayable(store: Store, app: str, jobs: list[JobRow]) -> Iterator[list[JobDetails]]:
    for found in with_bodies(store, app, jobs):
        yield [details for details in found if details.job.state in FINAL and not details.trimmed]


def _copy(app: str, old: JobDetails) -> NewJob:
    job = old.job
    copy = NewJob(
        app, job.queue, job.name, old.body, old.envelope, job.key, job.order_hash, job.binding, job.priority
    )
    tags = (*(tag for tag in job.tags if not tag.startswith(COPY_TAG)), f"{COPY_TAG}{job.id}")
    return structs.replace(copy, tags=tags, broker_ref=old.broker_ref, tenant=job.tenant)


def _repeats(store: Store, selection: Selection) -> Spare:
    """Spares the copies that earlier replays made, and the jobs that a replayed job will emit again."""
    where = selection.where
    wants_copies = (where.tag or "").startswith(COPY_TAG)

    def spare(jobs: list[JobRow]) -> set[int]:
        parents = selection.narrowed(ids=tuple({job.follows for job in jobs if job.follows}))
        pages = parents.pages(store) if parents.where.ids else ()
        chunks = chain.from_iterable(_replayable(store, selection.app, page) for page in pages)
        selected = {each.job.id for chunk in chunks for each in chunk}
        copies = {job.id for job in jobs if any(tag.startswith(COPY_TAG) for tag in job.tags)}
        return {job.id for job in jobs if job.follows in selected} | (set() if wants_copies else copies)

    return (lambda jobs: set()) if selection.by_id else spare


def _cancel(store: Store, app: str, jobs: list[JobRow]) -> Done:
    if jobs[0].state is State.FAILED:
        freed = store.unblock(app, [job.id for job in jobs])
        return Done(len(jobs), freed, unblocked=freed)
    resting = [job for job in jobs if job.state is not State.PROCESSING]
    made = store.transition(
        [Transition(job.id, job.claim_token, State.CANCELLED, job.attempt) for job in resting]
    )
    cancelled = {job.id for job, was_made in zip(resting, made, strict=True) if was_made}
    # The rest were running, or have been claimed since they were read. Some will have finished by now.
    rest = tuple(job.id for job in jobs if job.id not in cancelled)
    running = store.find(Where(app=app, ids=rest, states=LIVE), limit=len(rest)) if rest else []
    store.put([CANCELS.put(app, str(job.id), Flag()) for job in running])
    return Done(len(jobs), len(cancelled), stopping=len(running))


def _foresee_cancel(state: State, jobs: int) -> Done:
    if state is State.PROCESSING:
        return Done(jobs, stopping=jobs)
    return Done(jobs, jobs, unblocked=jobs if state is State.FAILED else 0)


def asked_to_stop(store: Store, app: str, jobs: Iterable[JobRow]) -> set[int]:
    """The ids of those that an operator has cancelled while they ran, and that have yet to stop."""
    live = {job.id for job in jobs if job.state in LIVE}
    return live.intersection(map(int, CANCELS.read(store, app))) if live else live


# Jobs in back-off come first. Otherwise a retried job that failed again meanwhile would be taken twice.
RETRY_OUT_OF_ORDER = Action(
    "retry",
    "Retried",
    "jobs in back-off, and failed ones whose idempotency key no other job has taken",
    (IN_BACK_OFF, {"states": (State.FAILED,)}),
    _retry,
)
RETRY = replace(
    RETRY_OUT_OF_ORDER,
    spares=_overtaken,
    why_spared="a later job of the same key has run, is waiting, or may have run and been purged",
)
REPLAY = Action(
    "replay",
    "Replayed",
    "finished jobs that still have their body",
    ({"states": FINAL},),
    _replay,
    spares=_repeats,
    why_spared="they are copies from an earlier replay, or a replayed job will create them again",
)
# These two take a key's last job first. Otherwise each job that they removed would let the next one start.
CANCEL = Action(
    "cancel",
    "Cancelled",
    "unfinished jobs, and failed ones that hold their key",
    ({"states": LIVE}, {"states": (State.FAILED,), "holds_key": True}),
    _cancel,
    newest_first=True,
    foresee=_foresee_cancel,
)
DELETE = Action(
    "delete",
    "Deleted",
    "jobs that are not running",
    ({"states": tuple(state for state in State if state is not State.PROCESSING)},),
    lambda store, app, jobs: Done(len(jobs), store.delete(app, [job.id for job in jobs])),
    newest_first=True,
)
