"""Publishes platform events through the Pub/Sub API's Publish, which answers once they are on the bus."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from nexjob_connectors.salesforce import wire
from nexjob_connectors.salesforce.api import Api, CallFailed
from nexjob_connectors.salesforce.event_schema import DoesNotFit, EventSchema
from nexjob_connectors.salesforce.records import Record, Target, fields_of, order_keys_of
from nexjob_core.brokers import SENT, Outcome, Outgoing, Refused, TryAgain
from nexjob_core.errors import BrokerError
from nexjob_core.support.text import storable

LARGEST_EVENT = 2**20


class Events:
    def __init__(self, connect: Callable[[], Api], timeout: float) -> None:
        self._connect = connect
        self._timeout = timeout
        self._api: Api | None = None
        self._schemas: dict[bytes, EventSchema] = {}

    def records(self, target: Target, items: Sequence[Outgoing]) -> list[Record | Refused]:
        with self._connected() as api:
            # It is asked each time, or a field that has just been added would fail its messages.
            topic = api.topic(_channel(target))
            if not topic.can_publish:
                raise BrokerError(
                    f"The Salesforce user may not publish {target.name}. "
                    "Give the user Create permission on that event."
                )
            if topic.schema_id not in self._schemas:
                self._schemas[topic.schema_id] = EventSchema(api.schema(topic.schema_id))
            # With any other id Salesforce takes the event, but runs no flow or Apex trigger for it.
            ours = {"createdbyid": api.token().user_id, "createddate": int(time.time() * 1000)}
        if target.id_field and not self._schemas[topic.schema_id].has_text_field(target.id_field):
            raise BrokerError(f"{target.name} has no text field {target.id_field}, which is its id_field.")
        return [self._record(target, item, topic.schema_id, ours) for item in items]

    def write(self, target: Target, records: Sequence[Record]) -> list[Outcome]:
        with self._connected() as api:
            results = api.publish(_channel(target), [record.data for record in records], self._timeout)
        if len(results) != len(records):
            raise BrokerError(f"Salesforce's answer has no result for each event of {target.name}.")
        return [_outcome(target, result) for result in results]

    def close(self) -> None:
        api, self._api = self._api, None
        if api is not None:
            api.close()

    def _record(
        self, target: Target, item: Outgoing, schema_id: bytes, ours: dict[str, Any]
    ) -> Record | Refused:
        if isinstance(fields := fields_of(target, item), Refused):
            return fields
        if target.id_field:
            ours = ours | {target.id_field.lower(): item.id}
        try:
            payload = self._schemas[schema_id].write(fields, ours)
        except DoesNotFit as error:
            return Refused(f"This message cannot be published as {target.name}: {error}")
        event = wire.ProducerEvent(id=str(UUID(item.id)).encode(), schema_id=schema_id, payload=payload)
        if len(data := event.SerializeToString()) > LARGEST_EVENT:
            return Refused(f"The event has {len(data):,} bytes, over Salesforce's limit of 1 MB.")
        return Record(data, order_keys_of(item))

    @contextmanager
    def _connected(self) -> Iterator[Api]:
        self._api = self._api or self._connect()
        try:
            yield self._api
        except CallFailed:
            # A connection that has failed may be dead, or may wait two minutes before it tries again.
            self.close()
            raise


def _channel(target: Target) -> str:
    return f"/event/{target.name}"


def _outcome(target: Target, result: Any) -> Outcome:
    if result.replay_id and not result.HasField("error"):
        return SENT
    # Salesforce checks only an event's size, which was checked before. So the cause is not in the event.
    reason = " ".join(result.error.msg.decode(errors="backslashreplace").split()).rstrip(".")
    return TryAgain(f"Salesforce cannot take {target.name} now ({storable(reason, 500) or 'no reason'}).")
