"""The messages in hand: each is kept hidden until it has been deleted or released."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec import Struct

from nexjob_core.errors import BrokerBusy, BrokerError
from nexjob_core.support.loop import Loop
from nexjob_triggers.sqs.queue import BATCH, Queue, Undone

log = logging.getLogger("nexjob.sqs")

RETRY_WAITS = (0.1, 0.5, 2)
"""Before each further try of the entries that SQS failed in an answer that was otherwise good."""
PATIENCE = 10.0
"""How long throttling may hold up closing, or one round of renewals. A delete has no other limit."""


class Receipt(Struct, gc=False):
    received_at: float
    hidden_at: float


class Receipts:
    def __init__(self, queue: Queue, visibility: int, width: int, on_settled: Callable[[], None]) -> None:
        self._queue = queue
        self._visibility = visibility
        self._on_settled = on_settled
        self._lock = threading.Lock()
        self._unacked: dict[str, Receipt] = {}
        self.failure: Exception | None = None
        """Why a delete failed. Those behind it are not tried, so that closing waits for no more timeouts."""
        self.busy: BrokerBusy | None = None
        """Set from when a delete is throttled until one succeeds."""
        self._closes_at = math.inf
        self._deleting = ThreadPoolExecutor(width, f"nexjob: Deleting from {queue.name}")
        # A pool of its own, so that a renewal never waits behind deletes.
        self._hiding = ThreadPoolExecutor(width, f"nexjob: Hiding in {queue.name}")
        self._hiding_turn = threading.Lock()
        self._renewing = Loop(f"Keeping the messages of {queue.name} hidden", self._renew)
        self._renewing.start()

    def __len__(self) -> int:
        return len(self._unacked)

    def add(self, handles: Iterable[str]) -> None:
        now = time.monotonic()
        with self._lock:
            self._unacked.update((handle, Receipt(now, now)) for handle in handles)

    def longest_unacked(self) -> float:
        now = time.monotonic()
        with self._lock:
            return now - min((receipt.received_at for receipt in self._unacked.values()), default=now)

    def delete(self, handles: Sequence[str]) -> None:
        """Returns at once."""
        for some in _batches(handles):
            self._deleting.submit(self._delete, some)

    def release(self) -> None:
        """Makes all in hand visible. What cannot be told so becomes visible when its time is up."""
        with self._hiding_turn:  # or a renewal under way could hide them again
            with self._lock:
                handles, self._unacked = list(self._unacked), {}
            try:
                self._hide_all(handles, 0)
            except BrokerError as error:
                log.warning("Some messages stay hidden for up to %d s: %s", self._visibility, error)

    def close(self) -> None:
        self._closes_at = time.monotonic() + PATIENCE
        self._deleting.shutdown()
        if isinstance(self.failure, BrokerBusy):
            log.warning(
                "Some stored messages were not deleted, and will come again. "
                "They will make no second job: %s",
                self.failure,
            )
        self._renewing.stop()
        self.release()
        self._renewing.join(1)
        self._hiding.shutdown()

    def _delete(self, handles: Sequence[str]) -> None:
        try:
            if self.failure is None:
                self._insist(self._request_delete, handles, "delete", math.inf)
        except Exception as error:
            self.failure = error
        with self._lock:
            for handle in handles:
                self._unacked.pop(handle, None)
        self._on_settled()

    def _request_delete(self, handles: Sequence[str]) -> Undone:
        undone = self._queue.delete(handles)
        self.busy = undone.busy
        return undone

    def _renew(self) -> float:
        """Renews about a third of the way through, which leaves time to try again."""
        interval, age = self._visibility / 6, self._visibility / 4
        with self._hiding_turn:
            now = time.monotonic()
            with self._lock:
                due = [handle for handle, it in self._unacked.items() if now - it.hidden_at >= age]
            self._hide_all(due, self._visibility)
        return interval - (time.monotonic() - now)

    def _hide_all(self, handles: Sequence[str], seconds: int) -> None:
        hide = partial(self._hide, seconds, time.monotonic() + PATIENCE)
        list(self._hiding.map(hide, _batches(handles)))

    def _hide(self, seconds: int, deadline: float, handles: Sequence[str]) -> None:
        asked = time.monotonic()
        request = partial(self._queue.hide, seconds=seconds)
        self._insist(request, handles, "change the visibility of", deadline)
        for receipt in filter(None, map(self._unacked.get, handles)):
            receipt.hidden_at = asked

    def _insist(
        self, request: Callable[[Sequence[str]], Undone], handles: Sequence[str], verb: str, deadline: float
    ) -> None:
        """Waits out throttling until the deadline, and tries an entry that fails a few times more."""
        waits = iter(RETRY_WAITS)
        while (undone := request(handles)).handles:
            handles, busy = undone
            if busy and time.monotonic() >= min(deadline, self._closes_at):
                raise busy
            if (wait := busy.seconds if busy else next(waits, None)) is None:
                raise BrokerError(
                    f"SQS keeps failing to {verb} messages of {self._queue.name}. "
                    "It reports an internal error."
                )
            time.sleep(wait)


def _batches(handles: Sequence[str]) -> Iterator[Sequence[str]]:
    return (handles[start : start + BATCH] for start in range(0, len(handles), BATCH))
