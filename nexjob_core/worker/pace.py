"""How quickly a worker gets through the jobs of each name."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

from nexjob_core.policies.throttle import Throttle
from nexjob_core.worker.results import Result

HORIZON = 0.02
"""Jobs are claimed ahead of the free slots only if they are likely to start within this many seconds."""
FAR_HORIZON = 0.05
"""The same, unless so late a start could break a throttle's rate. It makes for fewer commits."""
MOST_AHEAD = 1000
MOST_BYTES = 16 * 2**20
"""A claim that goes ahead ends with the job that takes its bodies past this size."""
LEAST_RATE = 500
"""A worker that could not run this many jobs a second gains nothing from a log, and would only hoard it."""
LEAST_RATE_FOR_TENANTS = 2500
"""Below this, tenants' jobs lose little as rows, and so can take exact turns."""
_MEMORY = 0.1
_NOISE_MEMORY = 5.0


def horizon_under(throttles: Iterable[Throttle]) -> float:
    """All jobs wait for slots in one line, so the strictest throttle sets its length."""
    return max(min([FAR_HORIZON, *(each.longest_delay for each in throttles)]), HORIZON)


class Pace:
    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self._duration: float | None = None
        self._recent: deque[tuple[float, int]] = deque()
        self._finished = 0
        self.noisy_until = -math.inf
        self.commits_alone = False
        """Whether the last job had its own transaction.

        As entries, such jobs would queue for their segment.
        """

    @property
    def is_slow(self) -> bool:
        """Whether its jobs are better off as rows, claimed only for free slots."""
        return self.commits_alone or (self._duration or 0) * LEAST_RATE > self._concurrency

    @property
    def is_quick(self) -> bool:
        """Whether its jobs are known to run so quickly that tenants need not take turns."""
        duration = math.inf if self._duration is None or self.commits_alone else self._duration
        return duration * LEAST_RATE_FOR_TENANTS < self._concurrency

    @property
    def in_a_row(self) -> int:
        """How many jobs are likely to start within the horizon, if each waits for the one before."""
        return 1 if self._duration is None else 1 + int(HORIZON / max(self._duration, HORIZON / MOST_AHEAD))

    def note(self, jobs: int, seconds: float, now: float) -> None:
        """So many jobs have ended, after running for so long in all."""
        mean, weight = seconds / jobs, min(jobs / 20, 1)
        self._duration = mean if self._duration is None else self._duration + (mean - self._duration) * weight
        self._recent.append((now, jobs))
        self._finished += jobs
        self._forget(now)

    def note_stall(self) -> None:
        """Jobs are waiting, and none has ended that could say how long they take."""
        self._duration = max(self._duration or 0, 1.5 * self._concurrency / LEAST_RATE)

    def note_noise(self, now: float) -> None:
        """Most of what is in the log has to be spilled, and would be better stored as rows to begin with."""
        self.noisy_until = now + _NOISE_MEMORY

    def ahead(self, now: float, horizon: float = HORIZON) -> int:
        """How many jobs are likely to start within the horizon."""
        self._forget(now)
        span = _MEMORY
        # A burst that has just begun is measured over its own length. Not so with one slot, where rows are
        # never claimed ahead, and entries with such an early lead would crowd them out.
        if self._recent and self._concurrency > 1:
            span = min(now - self._recent[0][0] + (self._duration or 0) + HORIZON, _MEMORY)
        return min(int(self._finished * horizon / span), MOST_AHEAD)

    def _forget(self, now: float) -> None:
        while self._recent and self._recent[0][0] < now - _MEMORY:
            self._finished -= self._recent.popleft()[1]


class Paces(defaultdict[str, Pace]):
    def __init__(self, concurrency: int) -> None:
        super().__init__(lambda: Pace(concurrency))

    def note(self, results: Iterable[Result], now: float) -> None:
        durations, written = defaultdict(list), set()
        for run, transition in results:
            claim = run.claim
            if run.job.batch is not None:
                self[claim.name].note(len(run.committed) + len(run.others) + 1, transition.duration, now)
            elif transition.attempt == claim.attempt:  # a job that was given back has not run
                durations[claim.name].append(transition.duration)
                if run.written:
                    written.add(claim.name)
        for name, each in durations.items():
            self[name].commits_alone = name in written
            self[name].note(len(each), sum(each), now)
