"""Follows the jobs of a cause after an operator has retried them, since a retry clears a job's cause.

Their ids are stored in parts, each with a tally. Workers count a few parts again at a time, so a reader adds
up tallies and reads no job.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from nexjob_core.errors import Conflict
from nexjob_core.fleet.audit import new_id
from nexjob_core.fleet.shared import LAST_PASSES, SharedMap
from nexjob_core.fleet.values import Fired
from nexjob_core.store import ABSENT, LIVE, JobRow, Put, State, Store, Where

PART = 1000
PARTS_A_PASS = 10
PASS_INTERVAL = 2.0
KEPT_ONCE_DRAINED = 3600.0
LONGEST_FOLLOWED = 7 * 86400.0

Fate = Literal["waiting", "retrying", "succeeded", "failed", "gone"]


class Tally(Struct, frozen=True):
    cause: str
    error: str
    """Its type. A message might outlast the deletion of its job."""
    names: tuple[str, ...]
    at: float
    jobs: dict[Fate, int]

    @property
    def is_drained(self) -> bool:
        return not (self.jobs.get("waiting") or self.jobs.get("retrying"))


TALLIES = SharedMap("retried", Tally)
"""By `<the retry's id>/<the part's number>`, as are the ids."""
IDS = SharedMap("retried-ids", tuple[int, ...])


def fate(job: JobRow) -> Fate:
    if job.state in LIVE:
        return "waiting" if job.cause is None else "retrying"
    if job.state is State.SUCCEEDED:
        return "succeeded"
    return "failed" if job.state is State.FAILED else "gone"


class Follower:
    """Stores the ids of one retry as it goes."""

    def __init__(self, store: Store, app: str, cause: str, error: str) -> None:
        self._store, self._app, self._parts = store, app, 0
        self._tally = Tally(cause, error, (), store.info().now, {})
        self._id = new_id(self._tally.at)

    def add(self, jobs: Sequence[JobRow]) -> None:
        for start in range(0, len(jobs), PART):
            part, name = jobs[start : start + PART], f"{self._id}/{self._parts:07}"
            names = tuple(sorted({job.name for job in part}))
            tally = replace(self._tally, names=names, jobs={"waiting": len(part)})
            ids = tuple(job.id for job in part)
            self._store.put([TALLIES.put(self._app, name, tally), IDS.put(self._app, name, ids)])
            self._parts += 1


def jobs_of(store: Store, app: str, part: str) -> list[JobRow]:
    ids = IDS.get(store, app, part)
    return store.find(Where(app=app, ids=ids.value), limit=PART) if ids else []


def count_retried(store: Store, app: str) -> float:
    """One worker of the fleet makes each pass. Returns how long to wait before the next."""
    if not store.shared_values(TALLIES.key(app, ""), 1):
        return PASS_INTERVAL
    last, now = LAST_PASSES.get(store, app, "retried"), store.info().now
    if last and last.age < PASS_INTERVAL:
        return PASS_INTERVAL - last.age
    with suppress(Conflict):
        store.put([LAST_PASSES.put(app, "retried", Fired(now), last.version if last else ABSENT)])
        store.put(_recounted(store, app, now))
    return PASS_INTERVAL


def _recounted(store: Store, app: str, now: float) -> list[Put]:
    stalest_first = sorted(TALLIES.read(store, app).items(), key=lambda item: -item[1].age)
    kept = {
        part.partition("/")[0]
        for part, (tally, _, age) in stalest_first
        if (age < KEPT_ONCE_DRAINED or not tally.is_drained) and now - tally.at < LONGEST_FOLLOWED
    }
    old = [part for part, _ in stalest_first if part.partition("/")[0] not in kept]
    if old:
        return [kind.put(app, part, None) for part in old[:PART] for kind in (TALLIES, IDS)]
    puts = []
    for part, (tally, version, _) in [each for each in stalest_first if not each[1].value.is_drained][
        :PARTS_A_PASS
    ]:
        fates = Counter(map(fate, jobs_of(store, app, part)))
        fates["gone"] += sum(tally.jobs.values()) - fates.total()
        puts.append(TALLIES.put(app, part, replace(tally, jobs=dict(+fates)), version))
    return puts
