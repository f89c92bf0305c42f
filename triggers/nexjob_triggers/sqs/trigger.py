"""What a user declares: which queue to read, and how."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, Literal

from nexjob_connectors.sqs import Sqs
from nexjob_connectors.sqs.address import Address
from nexjob_core.brokers import Delivery, Source, SourceContext, Trigger
from nexjob_core.errors import BadMessage, ConfigError
from nexjob_core.messages.message import Message
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds
from nexjob_triggers import eventbridge, sns
from nexjob_triggers.sqs.queue import Counts, Queue
from nexjob_triggers.sqs.source import LONGEST_VISIBILITY, SqsSource

UNWRAPPERS = {"sns": sns.unwrap, "eventbridge": eventbridge.unwrap}


class SqsTrigger(Trigger):
    """Reads a standard or FIFO queue, given its name or its URL.

    Up to `max_polls` requests receive at once while the queue is busy. When it is idle one does, and waits
    `wait_time`, as a shutdown then must. A message in hand is hidden for `visibility_timeout` at a time.
    With `unwrap`, the job gets the message inside an SNS notification, or an EventBridge event's `detail`.
    """

    connector: Sqs

    def __init__(
        self,
        connector: Sqs,
        queue: str,
        *,
        unwrap: Literal["sns", "eventbridge"] | None = None,
        max_polls: int = 8,
        wait_time: Duration = 10,
        visibility_timeout: Duration = 30,
    ) -> None:
        if not isinstance(connector, Sqs):
            raise ConfigError(f"An SqsTrigger needs an Sqs connector, not a {type(connector).__name__}.")
        if unwrap not in (None, *UNWRAPPERS):
            raise ConfigError(
                f"An SqsTrigger's unwrap must be 'sns', 'eventbridge' or left out, not {unwrap!r}."
            )
        self._address = Address.of_queue(queue)
        self._address.require_region(connector.region)
        self.connector = connector
        self.sources = (self._address.name,)
        self.unwrap = unwrap
        self.max_polls = validation.whole(max_polls, "max_polls", 1, 64)
        self.wait_time = _whole_seconds(wait_time, "wait_time", 20)
        self.visibility_timeout = _whole_seconds(visibility_timeout, "visibility_timeout", LONGEST_VISIBILITY)

    def __repr__(self) -> str:
        return f"SqsTrigger({self.connector!r}, {self._address.name!r})"

    def headers_of(self, delivery: Delivery) -> Sequence[tuple[str, Any]]:
        if self.unwrap:
            with suppress(BadMessage):  # its job will fail, and say why
                return UNWRAPPERS[self.unwrap](Message(delivery.body, headers=delivery.headers)).headers
        return delivery.headers

    def open(self, context: SourceContext) -> Source:
        return SqsSource(
            self.connector, self._address, self.max_polls, self.wait_time, self.visibility_timeout
        )

    def lag(self, context: SourceContext) -> int:
        return self._counts().visible

    def check(self, context: SourceContext) -> str:
        counts = self._counts()
        kind = "FIFO" if self._address.is_fifo else "standard"
        return f"a {kind} queue, with about {counts.visible:,} waiting and {counts.in_flight:,} in flight"

    def _counts(self) -> Counts:
        with closing(self.connector.client(impatient=True)) as client:
            return Queue(self.connector, client, self._address).check()


def _whole_seconds(duration: Duration, what: str, most: int) -> int:
    value = seconds(duration, what)
    if not value.is_integer() or not 1 <= value <= most:
        raise ConfigError(f"{what} must be whole seconds from 1 to {most}, not {duration!r}.")
    return int(value)
