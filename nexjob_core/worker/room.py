"""How many jobs a worker may claim: for its free slots, and ahead of those if the jobs are quick."""

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from nexjob_core.jobs.job import Job
from nexjob_core.worker.job_types import JobTypes
from nexjob_core.worker.pace import MOST_AHEAD, Paces
from nexjob_core.worker.slots import Slots


class Room(NamedTuple):
    slots: int = 0
    """How many jobs may be claimed that must start at once."""
    limit: int = 0
    """How many in all."""
    idle_slots: int = 0
    ahead: Mapping[str, int] = {}
    """How many jobs of each name may be claimed ahead."""

    def less(self, taken: int) -> "Room":
        if not taken:
            return self
        limit = self.limit - taken
        return Room(max(min(self.slots, limit), 0), limit, max(self.idle_slots - taken, 0), self.ahead)


def allowances(
    jobs: Mapping[str, Job[..., Any]], job_types: JobTypes, paces: Paces, horizon: float
) -> dict[str, int]:
    """How many jobs of each name are likely to start so soon that they may wait for a slot."""
    now = time.monotonic()
    ahead = {
        name: count
        for name, pace in paces.items()
        if (count := pace.ahead(now, horizon)) and not pace.is_slow and jobs[name].batch is None
    }
    # A job that has only one attempt needs a slot that is really free, so none may be waiting for one.
    if ahead and any(
        jobs[name].retry.attempts == 1 for _, name in job_types.ready | job_types.ready_for_tenants
    ):
        return {}
    return {name: count for name, count in ahead.items() if jobs[name].retry.attempts > 1}


def room_for(slots: Slots, free: int, ahead: Mapping[str, int], *, is_writing: bool) -> Room:
    """`free` is below zero by the number of runs that wait.

    A few jobs are not worth a commit, unless the worker `is_writing` results anyway.
    """
    allowance = min(sum(ahead.values()), MOST_AHEAD)
    if (slots.waiting > allowance // 2 and not is_writing) or (limit := free + allowance) <= 0:
        return Room()
    # While runs wait, slots are freed all the time, and a job that goes before those runs starts at once.
    next_freed = min(max(slots.count // 2, 1) - slots.urgent, limit)
    return Room(max(next_freed if slots.waiting else free, 0), limit, max(free, 0), ahead)
