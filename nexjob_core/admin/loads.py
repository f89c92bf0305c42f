"""How many jobs of each job type are unfinished or failed, and how fast they are finishing."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from nexjob_core.fleet.processes import live_processes
from nexjob_core.store import LIVE, JobCount, State, Store


@dataclass
class Load:
    unfinished: int = 0
    failed: int = 0
    rate: float = 0.0
    """Successes a second, over the present minute and the one before."""
    errors: float = 0.0
    """Failed attempts a second, likewise."""

    def __add__(self, other: "Load") -> "Load":
        return Load(
            self.unfinished + other.unfinished,
            self.failed + other.failed,
            self.rate + other.rate,
            self.errors + other.errors,
        )


def loads(
    store: Store, app: str, job_counts: list[JobCount], now: float
) -> defaultdict[tuple[str, str], Load]:
    """By queue and name."""
    found: defaultdict[tuple[str, str], Load] = defaultdict(Load)
    for job_count in job_counts:
        load = found[job_count.queue, job_count.name]
        load.unfinished += job_count.count if job_count.state in LIVE else 0
        load.failed += job_count.count if job_count.state is State.FAILED else 0
    earliest = now // 60 * 60 - 60
    # The counts of a minute cannot be split. So rates are measured from a process's start, as a
    # binding's is, only if that process saw that none were from before.
    starts = [process.started_at for process in live_processes(store, app).values() if process.found_idle]
    seconds = max(now - max([earliest, *starts]), 1)
    for minute in store.minutes(app, earliest):
        load = found[minute.queue, minute.name]
        load.rate += minute.count / seconds if minute.state is State.SUCCEEDED else 0
        load.errors += minute.count / seconds if minute.state in (State.FAILED, State.ENQUEUED) else 0
    return found


def totals(
    by_job_type: dict[tuple[str, str], Load], part: Literal["queue", "name"]
) -> defaultdict[str, Load]:
    found: defaultdict[str, Load] = defaultdict(Load)
    for (queue, name), load in by_job_type.items():
        found[queue if part == "queue" else name] += load
    return found
