"""Failed and retrying jobs, grouped by the cause of their latest error."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from nexjob_core.store import LIVE, Error, JobCount, JobRow, State, Store, Where
from nexjob_core.support.frames import is_library

_FRAME = re.compile(r'^[ |]*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_CODE = re.compile(r"\nCode: (\S+)\n$")


@dataclass
class Group:
    cause: str
    sampled: JobCount
    """The job type and state in which to look for an example."""
    failed: int = 0
    retrying: int = 0
    names: Counter[str] = field(default_factory=Counter)


class Example(NamedTuple):
    job: int
    error: Error

    @property
    def title(self) -> str:
        """The error's type, and its code unless the message has that."""
        code = _CODE.search(self.error.traceback[-100:])
        return f"{self.error.type} ({code[1]})" if code else self.error.type

    @property
    def place(self) -> str | None:
        """The app's own innermost frame, which tells apart causes that have the same message."""
        frames = [frame for frame in _FRAME.findall(self.error.traceback) if not is_library(frame[0])]
        if not frames:
            return None
        file, line, function = frames[-1]
        return f"{function}, {PurePath(file).name} line {line}"


def groups(by_cause: list[JobCount]) -> list[Group]:
    """The largest group comes first."""
    found: dict[str, Group] = {}
    for job_count in sorted(by_cause, key=lambda t: (t.state is not State.FAILED, -t.count)):
        if job_count.cause and job_count.state in (*LIVE, State.FAILED):
            group = found.setdefault(job_count.cause, Group(job_count.cause, job_count))
            group.failed += job_count.count if job_count.state is State.FAILED else 0
            group.retrying += job_count.count if job_count.state in LIVE else 0
            group.names[job_count.name] += job_count.count
    return sorted(found.values(), key=lambda group: (-group.names.total(), group.cause))


def example(store: Store, app: str, group: Group) -> Example | None:
    newest = store.find(jobs_like(app, group.sampled), limit=1, newest_first=True)
    return example_among(store, app, group.cause, newest)


def jobs_like(app: str, sample: JobCount) -> Where:
    """A job that is being retried moves among the unfinished states, so it is looked for in them all."""
    states = LIVE if sample.state in LIVE else (sample.state,)
    return Where(app=app, cause=sample.cause, states=states, names=(sample.name,), queues=(sample.queue,))


def example_among(store: Store, app: str, cause: str, jobs: list[JobRow]) -> Example | None:
    for details in store.details(app, [job.id for job in jobs]):
        for attempt in reversed(details.attempts):
            if attempt.error and attempt.error.fingerprint == cause:
                return Example(details.job.id, attempt.error)
    return None
