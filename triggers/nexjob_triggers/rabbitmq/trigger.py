"""What a user declares: which queue to consume, and whether to declare and bind it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_core.brokers import Source, SourceContext, Trigger
from nexjob_core.errors import ConfigError
from nexjob_core.support import validation
from nexjob_core.support.plugins import needs_extra
from nexjob_triggers.rabbitmq.false_starts import FalseStarts
from nexjob_triggers.rabbitmq.source import HEADER_PREFIX, RabbitMQSource
from nexjob_triggers.rabbitmq.topology import Topology

with needs_extra("rabbitmq"):
    from pamqp.encode import field_table


class RabbitMQTrigger(Trigger):
    """Consumes one classic or quorum queue.

    `declare` makes a durable queue of that type, with `arguments`. `exchange` binds it by `routing_keys`, and
    `exchange_type` also declares that exchange. `dedupe` is "message_id" or "header:<name>": an id that the
    publishers keep unique, by which a redelivery is known.
    """

    connector: RabbitMQ

    def __init__(
        self,
        connector: RabbitMQ,
        queue: str,
        *,
        declare: Literal["classic", "quorum"] | None = None,
        arguments: Mapping[str, Any] | None = None,
        exchange: str | None = None,
        exchange_type: str | None = None,
        routing_keys: str | Sequence[str] | None = None,
        dedupe: str | None = None,
        prefetch: int = 1000,
    ) -> None:
        if not isinstance(connector, RabbitMQ):
            raise ConfigError(
                f"A RabbitMQTrigger needs a RabbitMQ connector, not a {type(connector).__name__}."
            )
        if dedupe is not None and not re.fullmatch(f"message_id|{HEADER_PREFIX}\\S.*", str(dedupe)):
            raise ConfigError(f"dedupe must be 'message_id' or 'header:<name>', not {dedupe!r}.")
        self.connector = connector
        self.sources = (_name(queue, "queue", 255),)
        self.dedupe = dedupe
        self.prefetch = validation.whole(prefetch, "prefetch", 1, 65_535)
        self._false_starts = FalseStarts()
        self._topology = Topology(
            queue,
            _arguments(declare, arguments),
            None if exchange is None else _name(exchange, "exchange", 127),
            None if exchange_type is None else _name(exchange_type, "exchange_type", 255),
            _routing_keys(exchange, exchange_type, routing_keys),
        )

    def __repr__(self) -> str:
        return f"RabbitMQTrigger({self.connector!r}, {self.sources[0]!r})"

    def is_exclusive(self, ordered: bool | str) -> bool:
        return isinstance(ordered, str)

    def open(self, context: SourceContext) -> Source:
        order = context.ordered if isinstance(context.ordered, str) else None
        self._false_starts.refuse_if_too_soon()
        return RabbitMQSource(
            self.connector, self._topology, self.prefetch, self.dedupe, order, self._false_starts
        )

    def lag(self, context: SourceContext) -> int | None:
        with closing(self.connector.connect()) as session:
            found = session.call(self._topology.look(session.channel))
        return None if found is None else found.message_count

    def check(self, context: SourceContext) -> str:
        with closing(self.connector.connect()) as session:
            return session.call(self._topology.inspect(session.channel))


def _name(name: str, what: str, longest: int) -> str:
    # The broker allows more than this, but the client does not.
    if not isinstance(name, str) or not re.fullmatch(rf"[A-Za-z0-9_.:@#,/+ -]{{1,{longest}}}", name):
        raise ConfigError(
            f"{what} must be 1 to {longest} ASCII letters, digits, spaces or any of -_.:@#,/+, "
            f"not {name!r:.80}."
        )
    return name


def _arguments(declare: str | None, arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if declare is None:
        if arguments is not None:
            raise ConfigError("arguments are for a new queue. Add declare='quorum' or declare='classic'.")
        return None
    if declare not in ("classic", "quorum"):
        raise ConfigError(f"declare must be 'classic' or 'quorum', not {declare!r}.")
    try:
        declared = {"x-queue-type": declare, **(arguments or {})}
        field_table(declared)
    except (TypeError, AttributeError):
        raise ConfigError("arguments must map names to AMQP values, as in {'x-max-length': 100}.") from None
    if declared["x-queue-type"] != declare:
        raise ConfigError("arguments name another x-queue-type than declare does. Leave it out.")
    return declared


def _routing_keys(exchange: str | None, kind: str | None, keys: str | Sequence[str] | None) -> Sequence[str]:
    if exchange is None:
        if kind is not None or keys is not None:
            raise ConfigError("exchange_type and routing_keys need an exchange to bind the queue to.")
        return ()
    if keys is None and kind == "fanout":
        return ("",)
    keys = [keys] if isinstance(keys, str) else keys
    if not isinstance(keys, Sequence) or not keys:
        raise ConfigError(f"Give routing_keys to bind to {exchange} by: a key or a list, or '' for a fanout.")
    if not all(isinstance(key, str) and len(key.encode(errors="replace")) <= 255 for key in keys):
        raise ConfigError("Each of routing_keys must be text of up to 255 bytes.")
    return tuple(keys)
