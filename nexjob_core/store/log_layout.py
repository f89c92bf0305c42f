"""Decides which new jobs go to a log, and cuts those into segments."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nexjob_core.store.log_protocol import SEGMENT_SIZE, SHARDS
from nexjob_core.store.values import NewJob


class Named(NamedTuple):
    """New jobs that have one app and name. Their keys may have entries in any log of that name."""

    app: str
    name: str
    streams: set[int | None] | None
    """None if one of the jobs has no stream. Otherwise, only logs of these streams can share their keys."""
    jobs: list[NewJob]
    goes_to_log: bool


class NewSegment(NamedTuple):
    first: NewJob
    """It has the job type, priority and binding of them all."""
    shard: int
    largest_input: int
    positions: list[int]


class Layout:
    def __init__(self, jobs: Sequence[NewJob], *, to_log: bool = True, with_tenants: bool = False) -> None:
        """`with_tenants` says whether the store's logs can hold jobs that have a tenant."""
        self.jobs = jobs
        self.names: list[Named] = []
        """Of the jobs that go to a log or have a key."""
        self.segments: list[NewSegment] = []
        by_name = defaultdict(list)
        for position, job in enumerate(jobs):
            by_name[job.app, job.name].append(position)
        rows: list[int] = []
        for (app, name), positions in by_name.items():
            alike = [jobs[position] for position in positions]
            if goes_to_log := to_log and _fit_one_log(alike, with_tenants):
                self._cut(positions, alike)
            else:
                rows += positions
            if goes_to_log or any(job.order_hash is not None for job in alike):
                streams = {job.stream for job in alike}
                self.names.append(Named(app, name, None if None in streams else streams, alike, goes_to_log))
                # What a log still has under a former name becomes rows too, so that it stays ahead.
                aliases = {alias for job in alike for alias in job.aliases}
                self.names += [Named(app, alias, None, alike, False) for alias in aliases]
        self.order = [position for segment in self.segments for position in segment.positions] + sorted(rows)
        """The jobs' positions, in the order in which they get ids. A segment's ids are consecutive."""

    def _cut(self, positions: list[int], jobs: list[NewJob]) -> None:
        shards: defaultdict[int | None, list[int]] = defaultdict(list)
        for position, job in zip(positions, jobs, strict=True):
            shards[None if job.order_hash is None else job.order_hash % SHARDS].append(position)
        sizes = {
            position: len(job.body or b"") + len(job.envelope or b"")
            for position, job in zip(positions, jobs, strict=True)
        }
        for shard, members in shards.items():
            for start in range(0, len(members), SEGMENT_SIZE):
                segment = members[start : start + SEGMENT_SIZE]
                its_shard = random.randrange(SHARDS) if shard is None else shard
                self.segments.append(
                    NewSegment(jobs[0], its_shard, max(map(sizes.__getitem__, segment)), segment)
                )


def _fit_one_log(jobs: list[NewJob], with_tenants: bool) -> bool:
    """Jobs of one name may share keys, so either all of them go to one log or none does."""
    queue, binding, priority = jobs[0].queue, jobs[0].binding, jobs[0].priority
    has_tenant = with_tenants and jobs[0].tenant is not None
    return not any(
        job.stream is None
        or (job.tenant is not None) != has_tenant
        or job.aliases
        or job.queue != queue
        or job.binding != binding
        or job.priority != priority
        or job.delay
        or job.run_at is not None
        or job.expires_after is not None
        or job.parents
        or (job.dedupe_key and job.dedupe_key.policy)
        for job in jobs
    )
