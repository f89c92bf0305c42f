"""Reads a channel from its stored position. Salesforce has no acknowledgment: the position is all."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from nexjob_connectors.salesforce.api import Api, CallFailed, Status
from nexjob_connectors.salesforce.wire import Preset
from nexjob_core.brokers import Delivery, Position, Positions, Received, Source, SourceStatus
from nexjob_core.errors import BrokerError
from nexjob_triggers.salesforce.cursor import Cursor, spelled, stored_position
from nexjob_triggers.salesforce.decoder import Decoder
from nexjob_triggers.salesforce.rights import require_access
from nexjob_triggers.salesforce.subscription import Subscription

ACCEPTED_AFTER = 2.0
"""Salesforce confirms no subscription, so one that it has not refused in this time counts as consuming."""
DEAD_AFTER = 300.0
"""Salesforce promises a keep-alive within 270 seconds."""
SCHEMA_RETRY = 2.0

SUBSCRIBING = "It waits for Salesforce to accept its subscription."
MERGED = (
    "A change to several records has become one job, which is in order only with the first of them. Give the "
    'trigger per_record=True, or bind with ordered="partition". '
    "To silence this warning, give the trigger per_record=False."
)
REPLAY_ID_REFUSED = ("replayid.corrupted", "replayid.validation.failed")


class SalesforceSource(Source):
    def __init__(
        self,
        api: Api,
        channel: str,
        start: Cursor,
        caught_up_after: float,
        positions: Positions,
        *,
        per_record: bool,
        warns_of_merged: bool,
    ) -> None:
        self._api = api
        self._channel = channel
        self._start = start
        self._caught_up_after = caught_up_after
        self._positions = positions
        self._decoder = Decoder(api, channel, per_record=per_record)
        self._warns_of_merged = warns_of_merged
        self._subscription: Subscription | None = None
        self._paused = False
        self._token_was_refused = False
        self._schema_problem: str | None = None
        self._schema_retry_at = 0.0
        self._go_to(stored_position(positions, channel))

    def receive(self, max_count: int, max_bytes: int, timeout: float) -> Received:
        subscription = self._subscription
        if subscription is None:
            if not self._paused:
                return self._subscribe()
            time.sleep(timeout)
            return Received()
        if subscription.ended and not subscription.events:
            return self._recover(subscription)
        if subscription.silence() > DEAD_AFTER and not subscription.events:
            raise BrokerError(f"Salesforce has stopped sending keep-alives for {self._channel}.")
        self._steer(subscription, max_count)
        if (wait := self._schema_retry_at - time.monotonic()) > 0:
            time.sleep(min(wait, timeout))
            return Received()
        subscription.wait(timeout)
        batch = self._take(subscription, max_count, max_bytes)
        self._steer(subscription, max_count - len(batch.deliveries))  # these travel while the batch is stored
        return batch

    def ack(self, batch: Received) -> None:
        pass

    def pause(self) -> None:
        self._paused = True
        if self._subscription is not None:
            self._steer(self._subscription, 0)

    def resume(self) -> None:
        self._paused = False

    def keep_alive(self, batch: Received, seconds: float) -> bool:
        time.sleep(seconds)
        return True

    def status(self) -> SourceStatus:
        subscription = self._subscription
        if subscription is None or subscription.ended or self._schema_problem:
            return SourceStatus(ready=False, problem=self._schema_problem, waiting_for=SUBSCRIBING)
        silence = subscription.silence()
        ready = subscription.answered or silence >= ACCEPTED_AFTER
        quiet = subscription.at_end or silence >= self._caught_up_after
        if not ready:
            return SourceStatus(ready=False, waiting_for=SUBSCRIBING)
        remark = MERGED if self._warns_of_merged and self._decoder.met_merged_change else None
        return SourceStatus(ready=True, caught_up=quiet and not subscription.events, remark=remark)

    def close(self) -> None:
        self._unsubscribe()
        self._api.close()

    def positions(self) -> Sequence[Position]:
        return [self._position]

    def rewind(self) -> None:
        stored = stored_position(self._positions, self._channel)
        # They are the same after a commit whose reply was lost. What is in hand is then still what is next.
        if stored.version != self._position.version:
            self._unsubscribe()
            self._go_to(stored)
            if stored.value is None and self._start.preset is Preset.LATEST:
                self._cursor = Cursor(Preset.LATEST, since="the time of the restored backup")

    def _go_to(self, position: Position) -> None:
        self._position = position
        self._cursor = Cursor.at(position) or self._start

    def _advance(
        self, cursor: Cursor, deliveries: Sequence[Delivery] = (), gap: str | None = None
    ) -> Received:
        self._cursor, self._position = cursor, self._position.advance(cursor.encode())
        return Received(deliveries, [self._position], [gap] if gap else [])

    def _subscribe(self) -> Received:
        channel, cursor = self._channel, self._cursor
        require_access(self._api, channel)
        token = self._api.token()
        if cursor.org_id not in (None, token.org_id):
            return self._start_over(f"was last read in the org {cursor.org_id}, and is now in {token.org_id}")
        self._subscription = Subscription(self._api, token, channel, cursor, self._decoder.deliveries_at_once)
        if cursor.preset is not Preset.LATEST:
            return Received()
        # "Latest" has no replay id until the first response. If that never came, a stretch was passed over.
        self._subscription.ask(1)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        begun = Cursor(Preset.LATEST, since=cursor.since or now, seek=cursor.seek)
        gap = (
            f"{channel} has no replay id to resume from, so events published from {cursor.since} to {now} "
            "may have been missed. Seek to earliest to read all that Salesforce retains."
        )
        return self._advance(begun, gap=gap if cursor.since else None)

    def _steer(self, subscription: Subscription, room: int) -> None:
        """Each event sent counts against the org's allowance, so it asks only for what can be stored."""
        if self._cursor.preset is Preset.LATEST and not subscription.events:
            return  # it waits for one event or keep-alive, without which it could not resume
        if self._paused:
            subscription.cancel()
        else:
            subscription.ask(room)

    def _take(self, subscription: Subscription, max_count: int, max_bytes: int) -> Received:
        events, replay_id, size = subscription.events, None, 0
        deliveries: list[Delivery] = []
        scope = f"{subscription.org_id} {self._cursor.seek} ".encode()
        self._schema_problem = None
        while events and len(deliveries) < max_count and size <= max_bytes:
            event, left = events[0]
            if left is None:
                try:
                    events[0] = event, self._decoder.deliveries(event)
                except BrokerError as error:
                    # Not raised: reopening would have the events in hand sent, and counted, again.
                    self._schema_problem = f"The event {spelled(event.replay_id)} has to wait. {error}"
                    self._schema_retry_at = time.monotonic() + SCHEMA_RETRY
                    break
                continue
            if left:
                deliveries.append(delivery := left.pop(0))
                size += len(delivery.body or b"")
                if delivery.identity:
                    delivery.identity = scope + delivery.identity
            if not left:
                replay_id = events.popleft()[0].replay_id
        cursor = self._cursor
        if replay_id is not None:
            cursor = Cursor(Preset.CUSTOM, replay_id, subscription.org_id, seek=cursor.seek)
        return self._advance(cursor, deliveries) if deliveries or cursor != self._cursor else Received()

    def _recover(self, ended: Subscription) -> Received:
        """Deals with the end of a subscription, once all that it brought has been handed over."""
        self._subscription, failure, cursor = None, ended.failure, self._cursor
        if failure is None:
            return Received()
        if not isinstance(failure, CallFailed):
            raise failure
        if failure.status is Status.UNAUTHENTICATED and (ended.answered or not self._token_was_refused):
            self._token_was_refused = True
            return Received()
        if cursor.preset is not Preset.CUSTOM or not failure.code.endswith(REPLAY_ID_REFUSED):
            raise failure
        if cursor.org_id is None:  # a slip of the hand must not replay three days
            raise BrokerError(
                f"Salesforce cannot read {self._channel} {cursor}, which is wrong or too old. "
                "Choose another place with: nexjob bindings seek"
            )
        return self._start_over(f"can no longer be read {cursor}, which Salesforce does not retain")

    def _start_over(self, why: str) -> Received:
        gap = f"{self._channel} {why}. Reading resumes at the earliest event. Older unread events are lost."
        return self._advance(Cursor(Preset.EARLIEST, seek=self._cursor.seek), gap=gap)

    def _unsubscribe(self) -> None:
        if self._subscription is not None:
            self._subscription.cancel()
        self._subscription, self._schema_problem, self._schema_retry_at = None, None, 0.0
