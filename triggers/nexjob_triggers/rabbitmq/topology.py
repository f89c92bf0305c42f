"""The queue, and whatever is to be declared and bound for it."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from nexjob_core.errors import BrokerError
from nexjob_core.support.plugins import needs_extra

with needs_extra("rabbitmq"):
    from aiormq.abc import AbstractChannel
    from aiormq.exceptions import (
        ChannelAccessRefused,
        ChannelLockedResource,
        ChannelNotFoundEntity,
        ChannelPreconditionFailed,
    )
    from pamqp.commands import Queue

LOCK_SUFFIX = ".nexjob-lock"
DELIVERY_LIMIT = 1_000_000
"""In place of the broker's 20, after which it drops a message. With none at all, requeues would reorder."""
UNCOUNTED = "RabbitMQ 4.2.6 and 4.3.0 count a queue's messages only for a user with configure on it"


@dataclass(frozen=True)
class Topology:
    queue: str
    arguments: Mapping[str, Any] | None
    """Those to declare the queue with, or None if it must exist."""
    exchange: str | None
    exchange_type: str | None
    routing_keys: Sequence[str]

    async def set_up(self, channel: AbstractChannel) -> None:
        if self.arguments is not None:
            await self._declare(channel, dict(self.arguments))
        if self.exchange is not None:
            if self.exchange_type is not None:
                await channel.exchange_declare(self.exchange, exchange_type=self.exchange_type, durable=True)
            for routing_key in self.routing_keys:
                await channel.queue_bind(self.queue, self.exchange, routing_key)

    async def look(self, channel: AbstractChannel) -> Queue.DeclareOk | None:
        """The queue's counts of messages and consumers, or None if this user may not see them."""
        async with _spare(channel) as spare:
            try:
                return await spare.queue_declare(self.queue, passive=True)
            except ChannelAccessRefused:
                return None

    async def inspect(self, channel: AbstractChannel) -> str:
        if self.exchange is not None and self.exchange_type is None:
            async with _spare(channel) as spare:
                with suppress(ChannelAccessRefused):  # to bind to it takes only read
                    await spare.exchange_declare(self.exchange, passive=True)
        try:
            found = await self.look(channel)
            if found is None:
                await self._try_reading(channel)
                return f"the queue exists; {UNCOUNTED}"
        except ChannelNotFoundEntity:
            if self.arguments is None:
                raise
            return "the queue will be declared at the first start"
        return f"the queue exists; messages ready: {found.message_count:,}, consumers: {found.consumer_count}"

    async def subscribe(self, channel: AbstractChannel, tag: str) -> None:
        try:
            # This is the default priority. It is stated because a stream, and nothing else, refuses it.
            await channel.basic_consume(
                self.queue, _never_called, consumer_tag=tag, arguments={"x-priority": 0}
            )
        except ChannelPreconditionFailed as refusal:
            if "x-priority" not in str(refusal):
                raise
            raise BrokerError(
                f"{self.queue} is a stream, so messages published while no trigger runs would be skipped. "
                "Bind a classic or quorum queue."
            ) from None

    async def take_sole_use(self, channel: AbstractChannel) -> Queue.DeclareOk | None:
        """Fails while an earlier consumer may still hold messages, which this one would overtake.

        The lock is an exclusive queue, which lasts as long as its connection, as unacknowledged messages do.
        An exclusive consumer would not serve: quorum queues ignore the flag, and a pause gives it up.
        It returns what `look` does.
        """
        try:
            await channel.queue_declare(self.queue[: 255 - len(LOCK_SUFFIX)] + LOCK_SUFFIX, exclusive=True)
        except ChannelLockedResource:
            taken = True
        else:
            found = await self.look(channel)
            taken = bool(found is not None and found.consumer_count)
        if taken:
            raise BrokerError(
                f"{self.queue} has another consumer, and an ordered binding must be the only one. Stop that "
                "consumer. If it is frozen or cut off, wait for the broker to drop its connection."
            )
        return found

    async def _declare(self, channel: AbstractChannel, arguments: dict[str, Any]) -> None:
        has_own_rule = "x-delivery-limit" in arguments or "x-dead-letter-exchange" in arguments
        if arguments["x-queue-type"] == "quorum" and not has_own_rule:
            lasting = arguments | {"x-delivery-limit": DELIVERY_LIMIT}
            async with _spare(channel) as spare:
                try:
                    await spare.queue_declare(self.queue, durable=True, arguments=lasting)
                    return
                except ChannelPreconditionFailed as refusal:
                    # A queue that was made without our limit stays as it is.
                    if "x-delivery-limit" not in str(refusal):
                        raise
        await channel.queue_declare(self.queue, durable=True, arguments=arguments)

    async def _try_reading(self, channel: AbstractChannel) -> None:
        """Consumes nothing: the broker checks the permission and the queue, and then refuses the priority."""
        with suppress(ChannelPreconditionFailed):
            await channel.basic_consume(self.queue, _never_called, arguments={"x-priority": "only a check"})


@asynccontextmanager
async def _spare(channel: AbstractChannel) -> AsyncIterator[AbstractChannel]:
    """Another channel of the connection, for a request that may be refused. A refusal closes its channel."""
    spare = await channel.connection.channel(publisher_confirms=False)
    try:
        yield spare
    finally:
        if not spare.is_closed:
            await spare.close()


async def _never_called(_message: object) -> None:
    """The inbox takes each delivery before the client sees it."""
