"""Which queues and names a worker asks for."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any, TypeVar

from nexjob_core.fleet.shared import BINDINGS
from nexjob_core.jobs.job import Job
from nexjob_core.store import Ready, Store

T = TypeVar("T")

BINDINGS_INTERVAL = 10.0
TENANTS_LINGER = 60.0
"""For this long after a job type last had a tenant's job ready, its next is claimed without a look first."""

JobType = tuple[str, str]
"""A queue and a job's name."""


class JobTypes:
    """A job can be sent to any queue. So besides the declared job types, this tracks all that have work."""

    def __init__(
        self,
        store: Store,
        app: str,
        jobs: Mapping[str, Job[..., Any]],
        serves: Callable[[str, str], bool],
        find_ready: Callable[[], Iterable[Ready]],
    ) -> None:
        self._find_ready = find_ready
        self._store = store
        self._app = app
        self._jobs = jobs
        self._serves = serves
        self._names: dict[str, list[str]] = {}
        self._calls = count()
        self._batch_calls = count()
        self._likely_until: dict[JobType, float] = {}
        self.has_news = False
        """Whether a batch's job type has been added since the last call of `for_batches`."""
        self._looked = -math.inf
        self.ready: set[JobType] = set()
        """The job types that have a job ready with no tenant."""
        self.ready_for_tenants: set[JobType] = set()
        self.of_tenants: dict[JobType, float] = {}
        """Those that have lately been ready for tenants, each with when it is to be forgotten."""
        self.bound: set[str] = set()
        """The names of the jobs that a binding makes. Each takes turns with the other jobs of its queue."""
        self._read_bindings_at = -math.inf

    @property
    def age(self) -> float:
        return time.monotonic() - self._looked

    def look(self) -> bool:
        """Asks the store where there is work, and says whether any of it is for this worker."""
        found, now = (
            [each for each in self._find_ready() if self._serves(each.queue, each.name)],
            time.monotonic(),
        )
        self.ready = {(each.queue, each.name) for each in found if not each.has_tenant}
        self.ready_for_tenants = {(each.queue, each.name) for each in found if each.has_tenant}
        self.of_tenants |= dict.fromkeys(self.ready_for_tenants, now + TENANTS_LINGER)
        self.of_tenants = {job_type: until for job_type, until in self.of_tenants.items() if until > now}
        declared = {(job.settings.queue, name) for name, job in self._jobs.items()}
        self._names = {}
        for queue, name in sorted(self.ready | declared):
            if name in self._jobs and self._serves(queue, name) and self._jobs[name].batch is None:
                self._names.setdefault(queue, []).append(name)
        for job_type in self.ready:
            self.expect(job_type)
        self._looked = time.monotonic()
        shares_a_queue = len({queue for queue, _ in self.ready}) < len(self.ready)
        if shares_a_queue and self._looked - self._read_bindings_at > BINDINGS_INTERVAL:
            bindings = BINDINGS.values(self._store, self._app).values()
            self.bound, self._read_bindings_at = (
                {name for each in bindings for name in each.jobs},
                self._looked,
            )
        return bool(found)

    def job_of(self, job_type: JobType) -> Job[..., Any]:
        return self._jobs[job_type[1]]

    def expect(self, job_type: JobType) -> None:
        """Notes that a job type is likely to have work.

        A batch needs a claim of its own, so only the job types noted here in the last second are tried.
        """
        if self._serves(*job_type) and self._jobs[job_type[1]].batch is not None:
            self.has_news = self.has_news or job_type not in self._likely_until
            self._likely_until[job_type] = time.monotonic() + 1

    def for_batches(self) -> list[JobType]:
        self.has_news = False
        for job_type, until in list(self._likely_until.items()):
            if until < time.monotonic():
                del self._likely_until[job_type]
        return rotated(list(self._likely_until), next(self._batch_calls))

    def in_turn(self) -> list[JobType]:
        """Each call puts another job type first, so that none starves when slots come free one at a time."""
        rounds, position = divmod(next(self._calls), len(self._names) or 1)
        queues = rotated(list(self._names), position)
        return [(queue, name) for queue in queues for name in rotated(self._names[queue], rounds)]


def rotated(items: list[T], by: int) -> list[T]:
    by %= len(items) or 1
    return items[by:] + items[:by]
