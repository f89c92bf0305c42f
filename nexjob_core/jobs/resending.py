"""Sends one destination's messages, and works around a request that fails whole.

A broker that turns a request away seldom says which message was the cause, or whether any was. So the
request's size is halved after each failure and doubled after each success, and what failed goes to the back.
The good messages get through, and a bad one ends up alone. Nothing here fails a message: only a publisher can
tell that the fault is the message's own.
"""

import random
import time
from collections import deque
from collections.abc import Callable, Sequence

from nexjob_core.brokers.publisher import MOST_ITEMS, Outcome, Outgoing, Spoiled, Throttled, TryAgain
from nexjob_core.support.text import one_line

LAST_START = 10.0
"""Nothing is sent again later than this many seconds after the first request began."""
SLOW = 5.0
"""After a request that took this many seconds, one of twice the size might time out."""
FAILURES_IN_A_ROW = 3
"""The whole request, and then both its halves. After that it is taken for an outage."""

Send = Callable[[Sequence[Outgoing]], list[Outcome]]
_Group = deque[int]
"""The indexes of one key's unsent messages, in order, or of one message that keeps no order."""


class Resending:
    """One try at sending `items`. Those that it cannot send are tried again by their jobs."""

    def __init__(
        self,
        send: Send,
        items: Sequence[Outgoing],
        *,
        size: int = MOST_ITEMS,
        failed_before: bool = False,
        may_wait: bool = True,
    ) -> None:
        self.size = size
        """The most messages to put in the next request."""
        self.rest = 0.0
        """How many seconds the broker has asked to be left alone, if those were not waited out here."""
        self._send = send
        self._items = items
        self._failed_before = failed_before
        self._may_wait = may_wait
        # A first failure is most often an outage, in which further requests would not help.
        self._failures_left = FAILURES_IN_A_ROW if failed_before else 1
        self._deadline = time.monotonic() + LAST_START
        self._unsent = TryAgain("It was not sent, because the messages before it in its batch took too long.")
        self._outcomes: list[Outcome | None] = [None] * len(items)
        self._waiting: deque[_Group] = deque()

    def run(self) -> list[Outcome]:
        """Each outcome is Sent, Refused or TryAgain."""
        everything, first_size = range(len(self._items)), self.size
        if 1 < len(everything) <= self.size:
            self._waiting = self._by_key(self._request(everything))
        else:
            self._waiting = self._by_key(everything)
        if self._failed_before and len(everything) > first_size:
            # Or else the same bad messages would use up the failures each time, in front of the good ones.
            random.shuffle(self._waiting)
        while self._waiting and self._failures_left > 0 and time.monotonic() < self._deadline:
            self._send_next()
        return [outcome or self._unsent for outcome in self._outcomes]

    def _send_next(self) -> None:
        groups: list[_Group] = []
        indexes: list[int] = []
        while self._waiting and len(indexes) < self.size:
            groups.append(group := self._waiting.popleft())
            indexes += list(group)[: self.size - len(indexes)]
        unsettled = set(self._request(sorted(indexes)))
        settled = set(indexes) - unsettled
        if len(indexes) == 1 and isinstance(self._outcomes[indexes[0]], TryAgain):
            return  # it fails alone too, and the rest of its key must wait for it
        for group in groups:
            if left := deque(index for index in group if index not in settled):
                self._waiting.append(left)

    def _request(self, indexes: Sequence[int]) -> list[int]:
        """Sends those items, and returns the ones that are worth another request."""
        began = time.monotonic()
        try:
            outcomes = self._send([self._items[index] for index in indexes])
        except Exception as error:
            # The link has failed, and a login that is tried over and over may be locked out.
            outcomes, self._failures_left = [TryAgain(one_line(error))] * len(indexes), 0
        unsettled: dict[int, TryAgain | Spoiled | Throttled] = {}
        for index, outcome in zip(indexes, outcomes, strict=True):
            if isinstance(outcome, TryAgain | Spoiled | Throttled):
                unsettled[index] = outcome
            self._outcomes[index] = None if isinstance(outcome, Spoiled | Throttled) else outcome
        if not unsettled:
            if time.monotonic() - began < SLOW:
                self.size = min(self.size * 2, MOST_ITEMS)
            self._failures_left = max(self._failures_left, 1) + 2
        else:
            self._adapt(list(unsettled.values()))
        return list(unsettled)

    def _adapt(self, failures: list[TryAgain | Spoiled | Throttled]) -> None:
        if throttled := [failure for failure in failures if isinstance(failure, Throttled)]:
            self._wait_out(max(throttled, key=lambda failure: failure.seconds))
        elif spoiled := [failure for failure in failures if isinstance(failure, Spoiled)]:
            self._unsent, self.size = TryAgain(spoiled[0].reason), max(len(spoiled) // 2, 1)
        else:
            self._unsent, self.size = TryAgain(failures[0].reason), max(len(failures) // 2, 1)
            self._failures_left -= 1

    def _wait_out(self, throttled: Throttled) -> None:
        self._unsent = TryAgain(throttled.reason)
        if self._may_wait and time.monotonic() + throttled.seconds < self._deadline:
            time.sleep(throttled.seconds)
        else:
            self.rest, self._failures_left = throttled.seconds, 0

    def _by_key(self, indexes: Sequence[int]) -> deque[_Group]:
        groups: dict[object, _Group] = {}
        for index in indexes:
            groups.setdefault(self._items[index].order, deque()).append(index)
        return deque(groups.values())
