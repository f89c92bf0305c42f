"""The results that wait to be written. Any thread adds one, and the dispatching thread takes them."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from itertools import compress, islice

from nexjob_core.errors import STORE_ERRORS
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Claim, Transition
from nexjob_core.support.backoff import Backoff
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.counts import count_transitions
from nexjob_core.worker.run import Run

log = logging.getLogger("nexjob")

LARGEST_WRITE = 2000
WORTH_A_WRITE = 300
"""Once this many results wait, they are written at once.

More would keep too many keys from their next jobs.
"""
LINGER = 0.02
"""How long after a write results may gather, if no free slot is waiting for them."""

Result = tuple[Run, Transition]


class Results:
    def __init__(self, settings: AppSettings) -> None:
        self._settings = settings
        self.unwritten: deque[Result] = deque()
        self._largest = self._size = LARGEST_WRITE if settings.batch_ack else 1
        self._next_write = 0.0
        self.writes = 0
        self._backoff = Backoff("Writing results")
        self._maybe_written: set[Run] = set()

    @property
    def is_troubled(self) -> bool:
        """Whether the last write failed. Until one works, results are written apart from claims."""
        return self._backoff.cause is not None

    @property
    def failure(self) -> tuple[str, float] | None:
        return self._backoff.failure

    @property
    def are_many(self) -> bool:
        return len(self.unwritten) >= WORTH_A_WRITE

    def due_in(self) -> float:
        is_urgent = not self._settings.batch_ack or self.are_many
        return 0 if is_urgent and not self.is_troubled else self._next_write - time.monotonic()

    def take(self) -> tuple[list[Result], list[Transition]]:
        """The next results, and their transitions that are still to be written."""
        unwritten = self.unwritten
        results = [unwritten.popleft() for _ in range(min(len(unwritten), self._size))]
        while True:
            transitions = [
                each for run, transition in results if not run.written for each in (transition, *run.others)
            ]
            # A job that we lost and claimed again has two results, and a write takes only one.
            is_fit = len(transitions) <= self._size and len({each.id for each in transitions}) == len(
                transitions
            )
            if is_fit or len(results) == 1:
                return results, transitions
            unwritten.extendleft(reversed(results[len(results) // 2 :]))
            del results[len(results) // 2 :]

    def failed(self, results: list[Result], error: Exception) -> None:
        """The next write is smaller. A result that fails alone goes to the back, and so blocks no other."""
        had_no_claim = self.is_troubled
        self._maybe_written.update(run for run, _ in results)
        self._size = max(len(results) // 2, 1)
        self._next_write = time.monotonic() + self._backoff.note(error)
        run, transition = results[0]
        if len(results) == 1 and not isinstance(error, STORE_ERRORS) and had_no_claim:
            results = [(run, run.refused(transition, error))]
        if len(results) == 1 and not run.job.run_ahead:  # with that, a key's results must stay in order
            self.unwritten.extend(results)
        else:
            self.unwritten.extendleft(reversed(results))

    def written(self, results: list[Result], applied: list[bool]) -> None:
        self._backoff.clear()
        self.writes += 1
        self._size, self._next_write = self._largest, time.monotonic() + LINGER
        if self._maybe_written or not all(applied):
            self._report_refusals(results, applied)
        if providers.meters:
            count_transitions(self._settings.app, compress(_with_claims(results), applied))

    def _report_refusals(self, results: list[Result], applied: list[bool]) -> None:
        outcomes = iter(applied)
        for run, _ in results:
            was_applied = run.written or all(list(islice(outcomes, 1 + len(run.others))))
            if run in self._maybe_written:
                self._maybe_written.remove(run)
            elif not was_applied:
                log.warning("The result of job %d was refused: the job was taken from this worker.", run.id)


def _with_claims(results: list[Result]) -> Iterator[tuple[Claim, Transition]]:
    """Each transition in the order written, with the claim of its job."""
    for run, transition in results:
        if run.written:
            continue
        if run.job.batch is None:
            yield run.claim, transition
        else:
            claims = {claim.id: claim for claim in run.claims}
            yield from ((claims[each.id], each) for each in (transition, *run.others))
