"""Consumes one queue, and acknowledges each stored batch with one frame."""

import asyncio
import logging
import math
import time
from concurrent.futures import Future
from typing import Any

from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_core.brokers import Delivery, Received, Source, SourceStatus
from nexjob_core.errors import BrokerError
from nexjob_triggers.rabbitmq.false_starts import FalseStarts
from nexjob_triggers.rabbitmq.inbox import Inbox
from nexjob_triggers.rabbitmq.topology import UNCOUNTED, Topology

log = logging.getLogger("nexjob.rabbitmq")

HEADER_PREFIX = "header:"
CONSUMER_TAG = "nexjob"
QUIET_WAIT = 3.0
"""A consumer that gets nothing for this long, though messages are ready, is not the active one."""
BUSY_COUNT_INTERVAL = 0.2
IDLE_COUNT_INTERVAL = 2.0
COUNT_DEADLINE = 0.25
"""When a quorum queue takes longer than this to count, the broker answers for it with zeros."""
SILENCE = 1.0
"""Where the queue cannot be counted, to get nothing for this long stands for a count of zero."""
STARTING_SECONDS = 60.0


class RabbitMQSource(Source):
    def __init__(
        self,
        connector: RabbitMQ,
        topology: Topology,
        prefetch: int,
        dedupe: str | None,
        order: str | None,
        false_starts: FalseStarts,
    ) -> None:
        self._connector = connector
        self._topology = topology
        self._false_starts = false_starts
        self._queue = topology.queue
        self._prefetch = prefetch
        self._dedupe = dedupe
        self._order = order
        self._inbox = Inbox(topology.queue)
        self._failure: str | None = None
        self._paused = False
        self._stored = self._acked = 0
        self._subscriptions = 0
        self._unsubscribing: Future[None] | None = None
        self._ready_messages: int | None = None
        self._empty_counts = 0
        self._may_count = self._found_messages = self._handed_over = False
        self._started_at: float | None = None
        self._session = connector.connect(self._inbox.reader)
        self._channel = self._session.channel
        try:
            self._session.call(self._start())
        except BaseException:
            self.close()
            raise

    def receive(self, max_count: int, max_bytes: int, timeout: float) -> Received:
        inbox = self._inbox
        if inbox.is_empty and self._failure is None:
            self._follow_pause()
        if (unsubscribing := self._unsubscribing) and not unsubscribing.done():
            inbox.wait(lambda: not inbox.is_empty or unsubscribing.done(), 2 * QUIET_WAIT)
        else:
            inbox.wait(lambda: not inbox.is_empty, timeout)
        self._send_ack_unless_stopping()
        arrivals = inbox.take(max_count, max_bytes)
        if self._failure is not None:
            raise BrokerError(self._failure)
        deliveries = [arrival.delivery for arrival in arrivals]
        self._handed_over |= bool(deliveries)
        if self._dedupe or self._order:
            for delivery in deliveries:
                self._identify(delivery)
        return Received(deliveries, receipt=arrivals[-1].tag if arrivals else None)

    def ack(self, batch: Received) -> None:
        self._stored = batch.receipt
        self._send_ack_unless_stopping()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False

    def keep_alive(self, batch: Received, seconds: float) -> bool:
        """Stays subscribed, bounded by the prefetch, so that all would go back together and in order."""
        self._send_ack_unless_stopping()
        time.sleep(seconds)  # there is nothing to renew: the broker waits until its consumer timeout
        return self._failure is None

    def rewind(self) -> None:
        self._fail(f"A batch from {self._queue} was not stored, and goes back to the queue.")

    def status(self) -> SourceStatus:
        # A count leaves out messages that are on their way to us. They arrive before the next one does.
        caught_up = self._empty_counts >= 2 and self._inbox.is_empty and self._failure is None
        return SourceStatus(self._failure is None and not self._paused, caught_up, self._ready_messages)

    def close(self) -> None:
        self._note_how_it_started()
        self._send_ack()
        self._inbox.discard()
        self._session.close()

    @property
    def _tag(self) -> str:
        return f"{CONSUMER_TAG}.{self._subscriptions}"

    def _note_how_it_started(self) -> None:
        if self._started_at is None:
            return
        if self._handed_over or time.monotonic() - self._started_at > STARTING_SECONDS:
            self._false_starts.clear()
        elif self._failure is not None and (self._found_messages or self._inbox.arrived):
            self._false_starts.note(self._failure)

    def _follow_pause(self) -> None:
        """Called with everything stored, so a new subscription never adds to the messages of the last."""
        if self._paused and self._unsubscribing is None:
            self._unsubscribing = self._session.submit(self._unsubscribe())
            self._watch(self._unsubscribing)
        # The inbox again, since a message may have come just before the cancel's answer.
        elif not self._paused and self._unsubscribing and self._unsubscribing.done() and self._inbox.is_empty:
            self._send_ack()
            self._session.call(self._subscribe())

    def _send_ack_unless_stopping(self) -> None:
        """An acknowledgment asks for more, so in a pause it waits for the subscription to end."""
        if self._unsubscribing.done() if self._unsubscribing else not self._paused:
            self._send_ack()

    def _send_ack(self) -> None:
        if self._stored > self._acked and self._failure is None:
            self._acked = self._stored
            self._watch(self._session.submit(self._ack_through(self._acked)))

    async def _start(self) -> None:
        """Asks all that the broker may refuse before subscribing. A later failure spends deliveries."""
        channel, topology = self._channel, self._topology
        self._watch(channel.closing)
        channel.on_consumer_cancel_callbacks.add(self._on_cancel)
        await topology.set_up(channel)
        found = await (topology.look(channel) if self._order is None else topology.take_sole_use(channel))
        if found is not None:
            self._may_count, self._found_messages = True, bool(found.message_count)
        await channel.basic_qos(prefetch_count=self._prefetch)
        await self._subscribe()
        self._started_at = time.monotonic()
        if not self._may_count:
            log.warning(
                "The trigger consumes %s, but cannot see its lag or its other consumers: %s.",
                self._queue,
                UNCOUNTED,
            )
        self._counting = asyncio.create_task(self._keep_count() if self._may_count else self._note_silence())
        self._watch(self._counting)

    async def _subscribe(self) -> None:
        self._subscriptions += 1
        await self._topology.subscribe(self._channel, self._tag)
        self._unsubscribing = None

    async def _unsubscribe(self) -> None:
        """Waits until nothing is on its way: the prefetch is used up, or the queue is empty.

        A quorum queue takes back what a cancel overtakes, which costs a delivery and can reorder it.
        """
        await (self._wait_until_empty() if self._may_count else self._wait_a_while())
        await self._channel.basic_cancel(self._tag)

    async def _wait_a_while(self) -> None:
        deadline = time.monotonic() + SILENCE
        while self._inbox.arrived - self._acked < self._prefetch and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def _wait_until_empty(self) -> None:
        arrived, empty_counts, quiet_since = self._inbox.arrived, 0, time.monotonic()
        while arrived - self._acked < self._prefetch and empty_counts < 2:
            ready = await self._count()
            empty_counts = empty_counts + 1 if ready == 0 else 0
            if self._inbox.arrived != arrived:
                arrived, empty_counts, quiet_since = self._inbox.arrived, 0, time.monotonic()
            elif time.monotonic() - quiet_since > QUIET_WAIT:
                break
            await asyncio.sleep(0.01)

    async def _ack_through(self, tag: int) -> None:
        # Every earlier batch is stored too, since one that is dropped ends this source.
        await self._channel.basic_ack(tag, multiple=True, wait=False)

    async def _keep_count(self) -> None:
        counted_at, arrived = -math.inf, 0
        while True:
            settling = self._inbox.arrived != arrived or self._empty_counts == 1
            if settling or time.monotonic() - counted_at >= IDLE_COUNT_INTERVAL:
                counted_at, arrived = time.monotonic(), self._inbox.arrived
                self._ready_messages = await self._count()
                self._empty_counts = self._empty_counts + 1 if self._ready_messages == 0 else 0
            await asyncio.sleep(BUSY_COUNT_INTERVAL)

    async def _note_silence(self) -> None:
        while True:
            acked, tag, was_paused = self._acked, self._tag, self._paused or self._unsubscribing
            await asyncio.sleep(SILENCE)
            await self._channel.basic_qos(prefetch_count=self._prefetch)  # a dead connection is silent too
            listened = not (was_paused or self._paused) and tag == self._tag
            self._empty_counts = self._empty_counts + 1 if listened and self._inbox.arrived == acked else 0

    async def _count(self) -> int | None:
        """How many messages are ready, if the answer can be believed."""
        asked_at = time.monotonic()
        found = await self._channel.queue_declare(self._queue, passive=True)
        doubtful = not found.consumer_count and time.monotonic() - asked_at >= COUNT_DEADLINE
        return found.message_count or (None if doubtful else 0)

    def _identify(self, delivery: Delivery) -> None:
        headers = dict(delivery.headers)
        if self._order is not None:
            delivery.key = _as_bytes(headers.get(self._order))
        if self._dedupe == "message_id":
            delivery.identity = _as_bytes(delivery.coordinates.get("message_id")) or None
        elif self._dedupe is not None:
            delivery.identity = _as_bytes(headers.get(self._dedupe.removeprefix(HEADER_PREFIX))) or None

    def _watch(self, work: Future[Any] | asyncio.Future[Any]) -> None:
        def on_done(_: object) -> None:
            if error := ConnectionError() if work.cancelled() else work.exception():
                self._fail(self._connector.explain(error))
            self._inbox.wake()

        work.add_done_callback(on_done)

    def _on_cancel(self, _frame: object) -> None:
        self._fail(
            f"RabbitMQ cancelled the consumer of {self._queue}. The queue may have been deleted, or its "
            "messages held past the consumer timeout."
        )

    def _fail(self, reason: str) -> None:
        """What is in hand can no longer be acknowledged, so storing it would only make duplicates."""
        self._failure = self._failure or reason
        self._inbox.discard()


def _as_bytes(value: object) -> bytes | None:
    return value if value is None or isinstance(value, bytes) else str(value).encode()
