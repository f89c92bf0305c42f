"""What an action would take, and what else would follow, for the question that is asked first."""

from itertools import islice
from typing import NamedTuple

from nexjob_core.admin.actions import CANCEL, DELETE, Action
from nexjob_core.admin.search import with_bodies
from nexjob_core.admin.selection import Selection
from nexjob_core.store import LIVE, JobRow, State, Store, Where
from nexjob_core.support.text import counted

MOST_TRIED = 100
MOST_OF_A_KIND = 1000
MOST_WAITING = 400
MOST_READS = 4
"""Only a job's details name its parents, and they come with its body. So the search for children is short."""


class Sample(NamedTuple):
    """The first jobs that an action would take, and how many it would leave alone on the way."""

    jobs: list[JobRow]
    spared: int
    is_all: bool


def sample(store: Store, action: Action, selection: Selection) -> Sample:
    spare = action.spares(store, selection) if action.spares else lambda jobs: set[int]()
    jobs: list[JobRow] = []
    seen = 0
    for part in action.narrowed(selection):
        for page in part.first(store, MOST_TRIED + 1 - seen, newest_first=action.newest_first):
            spared, seen = spare(page), seen + len(page)
            jobs += [job for job in page if job.id not in spared]
    return Sample(jobs, seen - len(jobs), seen <= MOST_TRIED)


def consequences(store: Store, action: Action, selection: Selection, found: Sample) -> list[str]:
    """A sentence for each thing that happens besides what the action's verb says."""
    if action not in (CANCEL, DELETE):
        return []
    parts = list(action.narrowed(selection))

    if found.is_all:
        running = _text(sum(job.state is State.PROCESSING for job in found.jobs), True, "running job")
        keys = _text(sum(job.holds_key for job in found.jobs), True, "held key")
    else:
        running = _text(*_among(store, parts, State.PROCESSING), "running job")
        keys = _text(*_among(store, parts, State.FAILED, holds_key=True), "held key")
    sentences = []
    if running:
        sentences.append(f"It asks {running} to stop. A job may finish first.")
    if keys:
        stays = " A job that has failed stays failed." if action is CANCEL else ""
        sentences.append(f"It frees {keys}, so the jobs that are left waiting can run.{stays}")
    if not any(state in LIVE for part in parts for state in part.where.states or ()):
        return sentences
    children, is_all = _children(store, selection.app, found.jobs) if found.is_all else (0, False)
    if children:
        waiting = _text(children, is_all, "other job")
        sentences.append(f"It also cancels {waiting} that cannot run without these jobs.")
    elif not is_all:
        sentences.append("If another job waits for one of these to succeed, it is cancelled too.")
    return sentences


def _text(count: int, is_all: bool, noun: str) -> str:
    return f"{'' if is_all else 'at least '}{counted(count, noun)}" if count else ""


def _among(
    store: Store, parts: list[Selection], state: State, holds_key: bool | None = None
) -> tuple[int, bool]:
    """How many of the app's few jobs of this kind are selected, and whether it has looked at them all.

    It lists them first, since a search by a common tag would read the whole history.
    """
    for part in parts:
        if state in (part.where.states or ()):
            few = store.find(Where(app=part.app, states=(state,), holds_key=holds_key), limit=MOST_OF_A_KIND)
            ids = {job.id for job in few}
            named = ids if part.where.ids is None else ids.intersection(part.where.ids)
            return part.narrowed(ids=tuple(named)).count(store), len(few) < MOST_OF_A_KIND
    return 0, True


def _children(store: Store, app: str, jobs: list[JobRow]) -> tuple[int, bool]:
    """How many jobs wait for the unfinished ones, directly or not, and whether it has found them all."""
    ending = {job.id for job in jobs if job.state in LIVE}
    if not ending:
        return 0, True
    taken, later = len(ending), Selection(Where(app=app, states=(State.WAITING,)), above=min(ending))
    waiting = later.oldest(store, MOST_WAITING + 1)
    direct = [job for job in waiting if job.binding is None]  # a broker's message has no parent
    read = 0
    for chunk in islice(with_bodies(store, app, direct), MOST_READS):
        read += len(chunk)
        for details in chunk:  # a child is stored after its parents
            if not ending.isdisjoint(details.parents):
                ending.add(details.job.id)
    return len(ending) - taken, len(waiting) <= MOST_WAITING and read == len(direct)
