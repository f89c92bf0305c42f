"""What `app.find` returns: the jobs that match, to go through or to act on."""

import heapq
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Self

from nexjob_core.admin import actions, effects
from nexjob_core.admin.actions import Action, Agreed, Done
from nexjob_core.admin.filters import MOST_DESCRIBED
from nexjob_core.admin.found_job import DetailsReader, FoundJob
from nexjob_core.admin.recording import Actor, recorded
from nexjob_core.admin.retried import following
from nexjob_core.admin.selection import Selection
from nexjob_core.errors import ConfigError
from nexjob_core.store import JobRow, State, Store
from nexjob_core.support import validation


@dataclass(frozen=True, slots=True)
class Outcome:
    """How many jobs an action took, could not take, and left alone because taking them would do harm."""

    taken: int
    refused: int = 0
    skipped: int = 0
    stopping: int = 0
    """Running jobs that `cancel` asked to stop. They are not among the taken, since each may yet finish."""
    unblocked: int = 0
    """Those of the taken jobs that stay failed, since `cancel` only freed their keys."""


@dataclass(frozen=True, eq=False)
class FoundJobs:
    """It holds no jobs: each use of it searches the store again, a page at a time."""

    filters: dict[str, str]
    """As the audit trail has them."""
    selection: Selection = field(repr=False)
    _store: Store = field(repr=False)
    _actor: Actor = field(repr=False)
    _limit: int | None = None
    _oldest_first: bool = False

    def __iter__(self) -> Iterator[FoundJob]:
        """Jobs that are stored meanwhile are left out."""
        read = DetailsReader(self._store, self.selection.app).read
        for page in self.pages():
            for index, row in enumerate(page):
                yield FoundJob._of(row, partial(read, page, index))

    def __bool__(self) -> bool:
        return self._limit != 0 and any(replace(self, _limit=1).pages())

    def limit(self, count: int) -> Self:
        """A loop gives only that many, and an action takes only that many of those that it applies to.

        A retry or a replay takes the oldest, so that no key runs out of order.
        """
        return replace(self, _limit=validation.whole(count, "limit", 0, sys.maxsize))

    def oldest_first(self) -> Self:
        return replace(self, _oldest_first=True)

    def count(self) -> int:
        return self.selection.count(self._store, self._limit)

    def retry(self, *, out_of_order: bool = False, dry_run: bool = False, by: str | None = None) -> Outcome:
        """Runs failed jobs, and those in back-off, again now.

        Unless `out_of_order`, it skips each job that a later one of its key has overtaken.
        """
        return self.perform(actions.RETRY_OUT_OF_ORDER if out_of_order else actions.RETRY, dry_run, by)

    def replay(self, *, dry_run: bool = False, by: str | None = None) -> Outcome:
        """Makes new jobs from the stored bodies of finished ones."""
        return self.perform(actions.REPLAY, dry_run, by)

    def cancel(self, *, dry_run: bool = False, by: str | None = None) -> Outcome:
        """Cancels unfinished jobs, interrupting those that run, and frees the keys that failed ones hold."""
        return self.perform(actions.CANCEL, dry_run, by)

    def delete(self, *, dry_run: bool = False, by: str | None = None) -> Outcome:
        """Deletes jobs that are not running, with their bodies, logs and errors."""
        return self.perform(actions.DELETE, dry_run, by)

    # The rest is for the commands and the dashboard.

    def asked_to_stop(self, jobs: list[JobRow]) -> set[int]:
        return actions.asked_to_stop(self._store, self.selection.app, jobs)

    def pages(self) -> Iterator[list[JobRow]]:
        selection = self.selection.so_far(self._store) if self._oldest_first else self.selection
        return selection.first(self._store, self._limit, newest_first=not self._oldest_first)

    def proposal(self, action: Action) -> Agreed:
        """What to ask the operator. The time is fixed, so that no job that is stored meanwhile is taken."""
        now = self._store.info().now
        counted = replace(self, selection=self.selection.as_of(now)).perform(action, dry_run=True)
        return Agreed(now, counted.taken + counted.stopping)

    def consequences(self, action: Action) -> list[str]:
        """What else would follow from the action, in sentences."""
        selection = self.selection
        if self._limit is not None:
            parts = (
                part.first(self._store, self._limit, newest_first=True) for part in action.narrowed(selection)
            )
            oldest = min((page[-1].id for pages in parts for page in pages), default=1)
            selection = replace(selection, above=oldest - 1)
        return effects.consequences(
            self._store, action, selection, effects.sample(self._store, action, selection)
        )

    def left_in_back_off(self) -> int:
        """How many jobs in back-off would match, if it were not for the filters that ask how a job ended."""
        states = self.selection.where.states
        if states is None or State.SCHEDULED in states:
            return 0
        return self.selection.narrowed(finished_since=None, **actions.IN_BACK_OFF).count(self._store)

    def perform(
        self,
        action: Action,
        dry_run: bool = False,
        by: str | None = None,
        *,
        agreed: Agreed | None = None,
        on_progress: Callable[[Done], None] = lambda done: None,
    ) -> Outcome:
        """Every action on jobs comes through here, so none goes without its checks or its record."""
        store, actor = self._store, self._actor.named(by)
        if not self.filters:
            raise ConfigError(
                f"Say which jobs to {action.verb}: give ids, or a filter such as the state failed."
            )
        selection = self._within_limit(action)
        if dry_run:
            return self._outcome(action.preview(store, selection, self._limit))
        target = self.filters | ({} if self._limit is None else {"limit": str(self._limit)})
        if action is actions.RETRY_OUT_OF_ORDER:
            target["out_of_order"] = "True"
        done = Done()
        with recorded(store, selection.app, actor, f"jobs {action.verb}", target, takes_jobs=True) as record:
            cause = selection.where.cause if action.verb == "retry" else None
            follow = following(store, selection.app, cause) if cause else None
            for step, jobs in action.steps(store, selection, agreed, self._limit):
                done = done.plus(step)
                counts = {
                    "refused": done.refused,
                    "skipped": done.spared,
                    "unblocked": done.unblocked,
                    "asked to stop": done.stopping,
                }
                record.note = ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
                record.jobs = [*record.jobs, *(job.id for job in jobs)][:MOST_DESCRIBED]
                record.took(step.taken)
                if follow:
                    follow(jobs, step.taken)
                on_progress(done)
        return self._outcome(done)

    def _within_limit(self, action: Action) -> Selection:
        """Keeps an action that goes from the newest job to the oldest ones, if those were asked for."""
        if self._limit is None or not (self._oldest_first and action.newest_first):
            return self.selection
        parts = (
            part.first(self._store, self._limit, newest_first=False)
            for part in action.narrowed(self.selection)
        )
        ids = heapq.merge(*((job.id for page in pages for job in page) for pages in parts))
        return replace(self.selection, below=max(islice(ids, self._limit), default=0) + 1)

    def _outcome(self, done: Done) -> Outcome:
        """A job that was named by its id counts as refused even if the action never met it."""
        is_named = self.selection.by_id and self._limit is None
        asked = len(self.selection.where.ids or ()) - done.spared if is_named else done.tried
        refused = done.refused + max(asked - done.tried, 0)
        return Outcome(done.taken, refused, done.spared, done.stopping, done.unblocked)
