"""What has become of the groups that were retried by their cause."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby

from msgspec import Struct

from nexjob_core.admin import causes
from nexjob_core.fleet.retries import TALLIES, Fate, Follower, fate, jobs_of
from nexjob_core.store import JobRow, State, Store, Where

LABELS: dict[Fate, str] = {
    "waiting": "still to run",
    "retrying": "retrying again",
    "succeeded": "succeeded",
    "failed": "failed again",
    "gone": "cancelled, expired or no longer stored",
}
MOST_PARTS_READ = 3


class Retried(Struct):
    id: str
    cause: str
    error: str
    names: list[str]
    at: float
    jobs: dict[Fate, int]
    is_drained: bool
    counted_seconds_ago: float
    """The age of its oldest count that may yet change."""


def following(store: Store, app: str, cause: str) -> Callable[[Sequence[JobRow], int], None]:
    """Call it before the retry. Give the result each page of jobs that was tried, and how many were taken."""
    latest = store.find(Where(app=app, cause=cause), limit=1, newest_first=True)
    example = causes.example_among(store, app, cause, latest)
    follower = Follower(store, app, cause, example.title if example else "")

    def follow(tried: Sequence[JobRow], taken: int) -> None:
        if 0 < taken < len(tried):  # a job that was refused has not failed again
            failed = Where(app=app, ids=tuple(job.id for job in tried), states=(State.FAILED,))
            unchanged = {(job.id, job.finished_at) for job in store.find(failed, limit=len(tried))}
            tried = [job for job in tried if (job.id, job.finished_at) not in unchanged]
        follower.add(tried if taken else ())

    return follow


def retried(store: Store, app: str) -> list[Retried]:
    """Those that have yet to drain come first, and then the newest."""
    found = []
    for id, items in groupby(TALLIES.read(store, app).items(), lambda item: item[0].partition("/")[0]):
        entries, jobs = [entry for _, entry in items], Counter[Fate]()
        for entry in entries:
            jobs.update(entry.value.jobs)
        ages = [entry.age for entry in entries if not entry.value.is_drained]
        first, names = entries[0].value, sorted({name for entry in entries for name in entry.value.names})
        counts = {each: jobs[each] for each in LABELS}
        age = round(max(ages, default=0), 1)
        found.append(Retried(id, first.cause, first.error, names, first.at, counts, not ages, age))
    return sorted(found, key=lambda each: each.is_drained)


def retried_jobs(
    store: Store, app: str, id: str, wanted: Fate | None, start: tuple[int, int], size: int
) -> tuple[list[JobRow], tuple[int, int] | None]:
    """A page of a retry's jobs, and where the next begins. A place is a part's number and a job's id."""
    parts = [
        (number, part)
        for part, tally in TALLIES.values(store, app).items()
        if part.partition("/")[0] == id
        and (number := int(part.partition("/")[2])) >= start[0]
        and (wanted is None or tally.jobs.get(wanted))
    ]
    page: list[JobRow] = []
    for index, (number, part) in enumerate(parts):
        if index == MOST_PARTS_READ:
            return page, (number, 0)
        for job in jobs_of(store, app, part):
            if (number, job.id) >= start and wanted in (None, fate(job)):
                if len(page) == size:
                    return page, (number, job.id)
                page.append(job)
    return page, None
