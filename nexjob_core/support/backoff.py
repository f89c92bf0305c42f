"""Waiting between tries: `tries` for a race that is soon over, and `Backoff` for an outage."""

import logging
import random
import time
from collections.abc import Iterator

from nexjob_core.errors import NexJobError
from nexjob_core.support.text import one_line

log = logging.getLogger("nexjob")


BUSY_SECONDS = 20.0
"""How long a write goes on losing races before the store counts as busy."""


def tries(
    seconds: float = BUSY_SECONDS, *, first_pause: float = 0.001, longest_pause: float = 0.03
) -> Iterator[int]:
    """Yields the number of each try, from 1, until `seconds` have passed. There is always a first.

    There are `pauses` in between.
    """
    waits = pauses(seconds, first_pause=first_pause, longest_pause=longest_pause)
    yield 1
    for number, pause in enumerate(waits, 2):
        time.sleep(pause)
        yield number


def pauses(seconds: float, *, first_pause: float, longest_pause: float) -> Iterator[float]:
    """Pauses that end within `seconds` from now.

    They are random, so that two rivals drift apart. Their limit doubles each time.
    """

    def until(deadline: float, limit: float) -> Iterator[float]:
        while (left := deadline - time.monotonic()) > 0:
            yield min(random.uniform(0, limit), left)
            limit = min(limit * 2, longest_pause)

    return until(time.monotonic() + seconds, first_pause)


class Backoff:
    """Tracks failures in a row: logs each new cause once, and says how long to wait before trying again."""

    def __init__(self, what: str, longest_wait: float = 1.0) -> None:
        self._what = what
        self._longest_wait = longest_wait
        self._wait = 0.0
        self.cause: str | None = None
        self._since = 0.0

    @property
    def failure(self) -> tuple[str, float] | None:
        """The latest cause, and the time of day of the first failure in the row."""
        cause = self.cause
        return None if cause is None else (cause, self._since)

    def note(self, error: Exception) -> float:
        if (cause := one_line(error)) != self.cause:
            unexpected = None if isinstance(error, NexJobError) else error
            log.warning("%s failed, and will be tried again: %s", self._what, cause, exc_info=unexpected)
        self._since = time.time() if self.cause is None else self._since
        self.cause = cause
        self._wait = min(max(self._wait * 2, 0.05), self._longest_wait)
        return self._wait

    def clear(self) -> None:
        if self.cause is not None:
            log.info("%s works again.", self._what)
            self.cause, self._wait = None, 0.0
