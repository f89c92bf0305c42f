"""Goes through the jobs that a Where selects, a page at a time, without scanning the store for each page.

The time of storing has no index. It rises with the id, so a period is turned into a range of ids: bisecting
finds where to begin, and the paging stops once it has left the period.
"""

from collections.abc import Iterator
from itertools import takewhile

from msgspec.structs import replace

from nexjob_core.store import JobRow, Store, Where

PAGE = 1000
CLOSE_ENOUGH = 2000
"""Bisecting stops at this many jobs, since the store scans them as fast as it answers one more query."""
DISORDER = 10.0
"""Writers that overlap store a little out of order. A range of ids has this many seconds to spare."""


def matching(
    store: Store, where: Where, *, newest_first: bool, size: int, below: int | None = None, above: int = 0
) -> Iterator[JobRow]:
    """In order of id, and only those between the ids `above` and `below`. It first asks for `size` jobs."""
    if where.ids is not None:
        ids = sorted(
            {id for id in where.ids if above < id and (below is None or id < below)}, reverse=newest_first
        )
        for start in range(0, len(ids), PAGE):
            some = replace(where, ids=tuple(ids[start : start + PAGE]))
            yield from store.find(some, limit=PAGE, newest_first=newest_first)
    elif newest_first:
        yield from takewhile(lambda job: job.id > above, _backwards(store, where, size, below))
    else:
        yield from _forwards(store, where, size, below, above)


def newest_job(store: Store, app: str) -> JobRow | None:
    return next(iter(store.find(Where(app=app), limit=1, newest_first=True)), None)


def has_few_jobs(where: Where) -> bool:
    """Whether an index leads straight to its jobs, however large the store is."""
    return any(each is not None for each in (where.ids, where.key, where.broker_ref, where.follows))


def _forwards(store: Store, where: Where, size: int, below: int | None, above: int) -> Iterator[JobRow]:
    after, until = above or None, where.until
    if where.since is not None and not has_few_jobs(where):
        after = max(above, _ids_around(store, where.app, where.since - DISORDER)[0])
    for page in _pages(store, replace(where, until=None), size, after, newest_first=False):
        within = [job for job in page if below is None or job.id < below]
        yield from (job for job in within if until is None or job.created_at < until)
        if len(within) < len(page) or (
            until is not None and all(j.created_at > until + DISORDER for j in page)
        ):
            return


def _backwards(store: Store, where: Where, size: int, below: int | None) -> Iterator[JobRow]:
    since, where = where.since, replace(where, since=None)
    if where.until is not None and not has_few_jobs(where):
        _, end = _ids_around(store, where.app, where.until + DISORDER)
        below = end if below is None else min(below, end)
    if where.tag is not None and where.states:
        # The store tests jobs for a tag one by one, so start at the newest job that is in these states.
        first = store.find(replace(where, tag=None), limit=1, after=below, newest_first=True)
        below = first[0].id + 1 if first else 0
    for page in _pages(store, where, size, below, newest_first=True):
        yield from (job for job in page if since is None or job.created_at >= since)
        if since is not None and all(job.created_at < since - DISORDER for job in page):
            return


def _pages(
    store: Store, where: Where, size: int, after: int | None, *, newest_first: bool
) -> Iterator[list[JobRow]]:
    while page := store.find(where, limit=size, after=after, newest_first=newest_first):
        yield page
        if len(page) < size:
            return
        after, size = page[-1].id, min(4 * size, PAGE)


def _ids_around(store: Store, app: str, moment: float) -> tuple[int, int]:
    """Jobs up to the first id were stored before that time, and those from the second one on were not."""
    last = newest_job(store, app)
    low, high = 0, last.id if last else 0
    if last and last.created_at < moment and high > CLOSE_ENOUGH:
        return high, high + 1
    while high - low > CLOSE_ENOUGH:
        middle = (low + high) // 2
        found = store.find(Where(app=app), limit=1, after=middle)
        low, high = (found[0].id, high) if found and found[0].created_at < moment else (low, middle)
    return low, max(low, high) + 1
