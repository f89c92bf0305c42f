"""The jobs that an operator's filters select, including by what the store cannot search for itself."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter

from msgspec import structs

from nexjob_core.admin import paging
from nexjob_core.admin.search import envelopes
from nexjob_core.fleet.shared import BINDINGS
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.store import JobCount, JobRow, State, Store, Where


@dataclass(frozen=True)
class Selection:
    where: Where
    former_bindings: tuple[str, ...] = ()
    """The earlier names of `where.binding`."""
    source: str | None = None
    by_id: bool = False
    """Whether the operator has named the jobs, as opposed to a filter that came to a list of ids."""
    below: int | None = None
    """Leaves out the jobs from this id on."""
    above: int = 0
    """Leaves out the jobs up to this id."""

    @property
    def app(self) -> str:
        return self.where.app

    @property
    def wheres(self) -> list[Where]:
        return [self.where, *(structs.replace(self.where, binding=name) for name in self.former_bindings)]

    def narrowed(self, **fields: object) -> "Selection":
        return replace(self, where=structs.replace(self.where, **fields))

    def as_of(self, now: float) -> "Selection":
        """Leaves out the jobs that were stored after that time."""
        return self.narrowed(until=now if self.where.until is None else min(self.where.until, now))

    def so_far(self, store: Store) -> "Selection":
        """Leaves out the jobs that are yet to be stored. It goes by id, since a clock may not have ticked."""
        if self.below is not None or self.where.ids is not None:
            return self
        last = paging.newest_job(store, self.app)
        return replace(self, below=last.id + 1 if last else 0)

    def count(self, store: Store, limit: int | None = None) -> int:
        unsearchable = (self.source, self.below, self.above or None, self.where.ids, limit)
        if any(each is not None for each in unsearchable):
            return sum(map(len, self.first(store, limit, newest_first=True)))
        return sum(_count(store, where) for where in self.wheres)

    def first(self, store: Store, limit: int | None, *, newest_first: bool) -> Iterator[list[JobRow]]:
        """As `pages`, but up to `limit` jobs in all, and with no empty page."""
        left = math.inf if limit is None else limit
        pages = self.pages(store, newest_first=newest_first, size=limit)
        while left and (page := next(filter(None, pages), None)):
            yield (page := page[: int(min(left, len(page)))])
            left -= len(page)

    def newest(self, store: Store, limit: int) -> list[JobRow]:
        return [job for page in self.first(store, limit, newest_first=True) for job in page]

    def oldest(self, store: Store, limit: int) -> list[JobRow]:
        return [job for page in self.first(store, limit, newest_first=False) for job in page]

    def pages(
        self, store: Store, *, newest_first: bool = False, size: int | None = None
    ) -> Iterator[list[JobRow]]:
        """In order of id. A page may be short or empty, and more may still follow."""
        size = size if size and size < 2 * paging.PAGE else paging.PAGE  # 1,001 jobs take one query
        each = [
            paging.matching(
                store, where, newest_first=newest_first, size=size, below=self.below, above=self.above
            )
            for where in self._searches(store)
        ]
        jobs = heapq.merge(*each, key=attrgetter("id"), reverse=newest_first)
        while page := list(islice(jobs, size)):
            if self.source is not None:
                of_brokers = envelopes(store, self.app, [job for job in page if job.binding is not None])
                ids = {details.job.id for details, envelope in of_brokers if envelope.source == self.source}
                page = [job for job in page if job.id in ids]
            yield page

    def _searches(self, store: Store) -> list[Where]:
        if self.where.binding is None or self.where.names is not None or paging.has_few_jobs(self.where):
            return self.wheres
        # Bindings have no index. In one search, every page would read all the jobs of other names again.
        names = {each.name for each in store.job_counts(self.app, self.where.states or tuple(State))}
        return [structs.replace(where, names=(name,)) for where in self.wheres for name in names]


def is_counted(where: Where) -> bool:
    """Whether the store's counts by job type, state and cause can tell how many jobs match."""
    return structs.replace(where, states=None, names=None, queues=None, cause=None) == Where(app=where.app)


def by_state(job_counts: list[JobCount], where: Where) -> Counter[State]:
    """How many jobs would match in each state, for a Where that `is_counted`."""
    counts: Counter[State] = Counter()
    for each in job_counts:
        is_of_type = (where.names is None or each.name in where.names) and (
            where.queues is None or each.queue in where.queues
        )
        counts[each.state] += each.count if is_of_type and each.cause == where.cause else 0
    return counts


def former_bindings(
    store: Store, app: str, name: str, declared: BindingSettings | None = None
) -> dict[str, BindingSettings]:
    """The binding's earlier names: the older bindings all of whose sources it now reads."""
    known = BINDINGS.read(store, app)
    own = known.pop(name, None)
    if (now := declared or (own and own.value)) is None:
        return {}
    return {
        other: settings
        for other, (settings, _, age) in known.items()
        if (own is None or age > own.age)
        and settings.connector == now.connector
        and (settings.sources == now.sources or all(map(now.reads, settings.sources)))
    }


def _count(store: Store, where: Where) -> int:
    if not is_counted(where):
        return store.count(where)
    states = tuple(State) if where.states is None else where.states
    return by_state(store.job_counts(where.app, states, by_cause=where.cause is not None), where).total()
