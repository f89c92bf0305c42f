"""Keeps each message ours from its arrival until Pub/Sub has confirmed its acknowledgment."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Sequence

from nexjob_connectors.pubsub.errors import TRANSIENT, error_info, is_throttling, pause_after
from nexjob_core.support.loop import Loop
from nexjob_core.support.plugins import needs_extra
from nexjob_triggers.pubsub.subscription import Subscription

with needs_extra("pubsub"):
    import grpc

log = logging.getLogger("nexjob.pubsub")

IDS_A_REQUEST = 1000
"""Well within the 512 kB that a request may have."""
RETRY_WAIT = 0.5
PATIENCE = 2.0
FLUSH_SECONDS = 5.0


class Leases:
    """A lease or an acknowledgment that is lost costs only a redelivery, which makes no second job."""

    def __init__(self, subscription: Subscription, deadline: int) -> None:
        self._subscription = subscription
        self._deadline = deadline
        self._lock = threading.Lock()
        self._unacked: dict[str, float] = {}
        """When each message's lease last began, by its ack id."""
        self._owed: dict[str, float] = {}
        """The acknowledgments to send, in order, and since when each has waited."""
        self._settled_at = -math.inf
        self._failure: str | None = None
        self._renewing = Loop(f"Renewing for {subscription.name}", self._renew)
        # One request at a time: with exactly-once delivery, a key's acknowledgments must come in order.
        self._acknowledging = Loop(f"Acknowledging for {subscription.name}", self._acknowledge)
        self._renewing.start()
        self._acknowledging.start()

    def add(self, ack_ids: Sequence[str]) -> None:
        with self._lock:
            self._unacked.update(dict.fromkeys(ack_ids, time.monotonic()))

    def acknowledge(self, ack_ids: Sequence[str]) -> None:
        with self._lock:
            self._owed.update(dict.fromkeys(ack_ids, time.monotonic()))
        self._acknowledging.wake()

    def busy_at(self) -> float:
        """The last moment at which any message was in hand."""
        with self._lock:
            return time.monotonic() if self._unacked else self._settled_at

    def problem(self) -> str | None:
        """Why acknowledgments are held up. One that soon passes on another try is routine."""
        with self._lock:
            waited = time.monotonic() - next(iter(self._owed.values()), math.inf)
        return f"Acknowledging fails: {self._failure}" if self._failure and waited > PATIENCE else None

    def close(self) -> None:
        """Sends the acknowledgments that are owed, and releases the other messages."""
        self._acknowledging.stop()
        self._acknowledging.join(threading.TIMEOUT_MAX)
        give_up_at = time.monotonic() + FLUSH_SECONDS
        self._acknowledge()
        while self._owed and time.monotonic() < give_up_at:
            time.sleep(RETRY_WAIT)
            self._acknowledge()
        if self._owed:
            self._log_lost(len(self._owed), self._failure)
        self._renewing.stop()
        self._renewing.join(threading.TIMEOUT_MAX)  # or a late renewal could undo the release
        self._set_deadline([id for id in self._unacked if id not in self._owed], 0)

    def _renew(self) -> float:
        """Renews at a fifth of the deadline or soon after, which leaves time to fail and try again."""
        now = time.monotonic()
        with self._lock:
            due = [id for id, began in self._unacked.items() if now - began >= self._deadline / 5]
        renewed = self._set_deadline(due, self._deadline)
        with self._lock:
            self._unacked.update((id, now) for id in renewed if id in self._unacked)
        return self._deadline / 10

    def _set_deadline(self, ack_ids: Sequence[str], seconds: int) -> list[str]:
        """Returns those that there is no use in trying again."""
        done: list[str] = []
        for chunk in _chunks(ack_ids):
            try:
                self._subscription.set_deadline(chunk, seconds)
            except grpc.RpcError as error:
                log.debug("Setting a deadline failed: %s", self._subscription.explain(error))
                again, _ = _failures(error, chunk)
                if len(again) == len(chunk):
                    break
                chunk = [id for id in chunk if id not in again]
            done += chunk
        return done

    def _acknowledge(self) -> float:
        with self._lock:
            owed = list(self._owed)
        failure, wait = None, RETRY_WAIT
        for chunk in _chunks(owed):
            try:
                self._subscription.acknowledge(chunk)
            except grpc.RpcError as error:
                again, lost = _failures(error, chunk)
                reason = self._subscription.explain(error)
                overdue = {id for id in again if time.monotonic() - self._owed[id] > self._deadline}
                if is_throttling(error):
                    # A quota comes back, and until then the leases are renewed.
                    overdue, wait = set(), pause_after(error)
                if lost or overdue:
                    self._log_lost(lost + len(overdue), reason)
                again -= overdue
                self._forget([id for id in chunk if id not in again])
                if again:
                    failure = reason
                if len(again) == len(chunk):
                    break
            else:
                self._forget(chunk)
        self._failure = failure
        return wait if failure else self._deadline

    def _forget(self, ack_ids: Sequence[str]) -> None:
        with self._lock:
            for id in ack_ids:
                del self._owed[id]
                self._unacked.pop(id, None)
            self._settled_at = time.monotonic()

    def _log_lost(self, count: int, reason: str | None) -> None:
        log.warning(
            "Some stored messages (%d) were not acknowledged, and may be redelivered. "
            "They will make no second job. %s",
            count,
            reason,
        )


def _chunks(ack_ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ack_ids[n : n + IDS_A_REQUEST] for n in range(0, len(ack_ids), IDS_A_REQUEST))


def _failures(error: grpc.RpcError, ack_ids: Sequence[str]) -> tuple[set[str], int]:
    """The ids that are worth trying again, and how many failed for good.

    With exactly-once delivery, the error lists those that failed, each with its reason.
    """
    info = error_info(error)
    reasons = {id: info.metadata[id] for id in ack_ids if id in info.metadata}
    again = {id for id, reason in reasons.items() if reason.startswith("TRANSIENT_")}
    lost = len(reasons) - len(again)
    if error.code() in TRANSIENT:
        return again | (set(ack_ids) - reasons.keys()), lost
    return again, lost if reasons else len(ack_ids)
