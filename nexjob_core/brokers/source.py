"""What a broker must provide: how to receive and how to acknowledge. The intake loop does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from nexjob_core.brokers.connector import Connector
from nexjob_core.brokers.positions import Position, Positions
from nexjob_core.errors import ConfigError
from nexjob_core.messages.properties import StoredProperties

Place = Literal["earliest", "latest"] | datetime | Mapping[str, str]
"""Where a seek goes: an end, a time, or for some parts an offset, as the user typed it."""


class Delivery(Struct, gc=False):
    """One message, as the broker gave it."""

    source: str
    """Its topic, queue or channel: one of the trigger's `sources`, or one that matches its `pattern`."""
    body: bytes | None
    key: bytes | None
    headers: Sequence[tuple[str, Any]]
    """Values may be None, bool, int, float, str, bytes, datetime, Decimal, UUID, and lists and dicts."""
    timestamp: float | None
    """Seconds since the epoch."""
    coordinates: dict[str, Any]
    """The broker's own names for it, such as `partition` and `offset`: text, bytes, numbers or None."""
    order_key: bytes | None = None
    """The key by which the broker keeps it in order, if any."""
    identity: bytes | None = None
    """The broker's id for it, the same on each redelivery. A log has positions instead."""
    unreadable: str | None = None
    """Why the source could not decode it. It is stored all the same, and its job fails with this reason."""
    properties: StoredProperties | None = None
    """Those fields of `Properties` that its sender set, with `time_to_live` in seconds."""


class Received(Struct):
    """What one `receive` returned. It is stored in one transaction, and may be empty."""

    deliveries: Sequence[Delivery] = ()
    positions: Sequence[Position] = ()
    """For a log: each part's position after this batch, made by `advance` from the one that it was read from.
    """
    gaps: Sequence[str] = ()
    """A sentence for each stretch of a log that could not be read, to be logged and shown in the status."""
    receipt: Any = None
    """Whatever the source needs in order to acknowledge it."""
    lost: int = 0
    """How many messages its gaps held, as far as the broker tells."""


class SourceStatus(Struct, frozen=True):
    ready: bool
    """Whether it is consuming, not merely connected."""
    caught_up: bool = False
    """Whether `receive` has handed over all that the broker has for this consumer."""
    lag: int | None = None
    """How many messages lie ahead, if the broker tells."""
    problem: str | None = None
    """What is wrong, while the broker's client is recovering by itself."""
    waiting_for: str | None = None
    """While it is not ready and nothing is wrong: a sentence on what it waits for."""
    remark: str | None = None
    """What an operator should know, although the source works."""


class SourceContext(Struct, frozen=True):
    app: str
    store_id: str
    ordered: bool | str
    """The binding's: True for the broker's own key, the name of a header, "partition", or False."""
    positions: Positions


class Source(ABC):
    """An open consumer. One thread calls it, and each batch is stored or dropped before the next `receive`.

    To fail, raise BrokerError with the cause and the cure. The loop then stores what `receive` still returns,
    closes the source, waits and opens another. So `receive` raises only once it has handed over all that is
    worth storing. To be throttled is not to fail: raise BrokerBusy from `receive` or `ack`, and the loop
    keeps the source open, waits, and makes the same call again.
    """

    @abstractmethod
    def receive(self, max_count: int, max_bytes: int, timeout: float) -> Received:
        """What has arrived, in order, waiting up to `timeout` only for the first message.

        It stops at `max_count` messages, or at the one that takes the bodies past `max_bytes`.
        """

    @abstractmethod
    def ack(self, batch: Received) -> None:
        """Acknowledges a batch that has committed.

        It may finish in the background, but must by the end of `close`.
        """

    @abstractmethod
    def pause(self) -> None:
        """Takes nothing more from the broker.

        `receive` is still called, and returns what has already arrived.
        """

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def keep_alive(self, batch: Received, seconds: float) -> bool:
        """For `seconds`, keeps the broker from redelivering any message that has not been stored yet.

        It is called again and again, while the source is paused. When the broker allows no more time, it
        returns every message to the broker and returns False, and the batch is dropped.
        """

    @abstractmethod
    def status(self) -> SourceStatus:
        """Called after every `receive`, so it must not wait for the broker each time."""

    @abstractmethod
    def close(self) -> None:
        """Completes the acknowledgments, and returns every other message to the broker."""

    def finish_receiving(self) -> None:  # noqa: B027
        """At shutdown, once paused: waits for what is already on its way, so that it is stored too."""

    def positions(self) -> Sequence[Position]:
        """For a log: the position of each part that it reads, as of the last batch that it returned."""
        return ()

    def rewind(self) -> None:  # noqa: B027
        """For a log: drops all that has arrived, and goes to the stored positions, which have changed."""


class Trigger(ABC):
    """Declares what to consume. Making one checks its settings, and opens no connection."""

    connector: Connector

    sources: Sequence[str]
    """The topics, queues or channels. With a `pattern`, only that pattern's text."""

    pattern: str | None = None
    """A regular expression, if it reads every source whose whole name matches."""

    partitioned: bool = False
    """Whether each delivery has a `partition` among its coordinates."""

    reads_a_share: bool = False
    """Whether other processes are given other parts of its sources, so that their lags add up."""

    ref_coordinate: str = "message_id"
    """The coordinate by which an operator finds a message's jobs."""

    descriptors: int = 1
    """The fewest file descriptors that an open source needs."""

    unwrap: str | None = None
    """An entry point in `nexjob.unwrappers`: a function from the stored Message to the one inside it.

    The worker calls it, and so does intake for a binding that names a Field. Its second argument is the
    trigger's connector, or None if the worker lacks it. BadMessage fails the job, and any other error is
    retried.
    """

    @abstractmethod
    def open(self, context: SourceContext) -> Source: ...

    @abstractmethod
    def check(self, context: SourceContext) -> str:
        """Asks the broker about each source, consuming nothing and changing nothing.

        Returns a few words on what it found, or raises BrokerError, within about 15 seconds.
        """

    def lag(self, context: SourceContext) -> int | None:
        """How many messages lie ahead, if the broker tells. A paused binding asks, and consumes nothing."""
        return None

    def find_sources(self, context: SourceContext) -> Sequence[str]:
        """The sources that it would read now. With a `pattern`, it asks the broker."""
        return self.sources

    def headers_of(self, delivery: Delivery) -> Sequence[tuple[str, Any]]:
        """The headers that its job will see, for a binding that orders or routes by one. It must not wait."""
        return delivery.headers

    def is_exclusive(self, ordered: bool | str) -> bool:
        """Whether only one process may consume. The loop then opens a source only while it has the lease."""
        return False

    def locate(self, context: SourceContext, source: str, place: Place) -> Sequence[Position]:
        """For a log: the stored positions of `source`, each advanced so that reading goes on at `place`."""
        raise ConfigError(f"{source} is a queue, which keeps no acknowledged message to go back to.")
