"""An open Kafka consumer, as the intake loop drives it."""

import re
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress

from confluent_kafka import KafkaError

from nexjob_connectors.kafka import Kafka
from nexjob_core.brokers import Position, Received, Source, SourceContext, SourceStatus
from nexjob_core.errors import BrokerError
from nexjob_triggers.kafka.background import in_background
from nexjob_triggers.kafka.cluster import (
    GONE,
    LONG_TIMEOUT,
    TIMEOUT,
    Catalog,
    Cluster,
    Patience,
    Topic,
    Unanswered,
)
from nexjob_triggers.kafka.cursor import Cursor, Partition, same_id
from nexjob_triggers.kafka.fetch_size import FetchSize
from nexjob_triggers.kafka.group import Group
from nexjob_triggers.kafka.outset import Start
from nexjob_triggers.kafka.placement import Placement, Placer
from nexjob_triggers.kafka.reader import Reader
from nexjob_triggers.kafka.selection import Lookout, Selection
from nexjob_triggers.kafka.setbacks import Setbacks, by_topic, summary
from nexjob_triggers.kafka.survey import Findings, Survey

PLACING_PAUSE = 1.0
"""Between two tries at placing a partition whose leader does not answer."""
STRAGGLERS = 0.3
"""Once one leader has answered, those that have not within this time are left for the next try."""

# A backlog at its limit pauses and resumes all the time, so a short pause keeps the reader and its buffer.
SHORT_PAUSE = 10.0

# The client gives the point of divergence only in its error's text.
DIVERGED = re.compile(r"truncation detected .* broker end offset is (\d+) \(offset leader epoch (\d+)\)")

FIRST_BATCH = 500
"""Batches double from this size, so that workers can start on a burst while the rest of it is stored."""


class KafkaSource(Source):
    """The Group says which partitions are ours, the Placer where each stands, and the Reader reads them.

    The Placer and the Survey ask the brokers on threads of their own. So a broker that is in trouble holds up
    only the partitions that it leads. Nor does a topic that cannot be read hold up another.
    """

    def __init__(
        self,
        connector: Kafka,
        selection: Selection,
        group: str,
        start: Start,
        partitions: Sequence[int] | None,
        context: SourceContext,
        *,
        group_is_chosen: bool,
    ) -> None:
        self._connector = connector
        self._numbers = partitions
        self._setbacks = Setbacks()
        self._cursors: dict[Partition, Cursor] = {}
        self._reader: Reader | None = None
        self._paused_at: float | None = None
        self._has_read = False
        self._unanswered: str | None = None
        self._fetch_size = FetchSize(connector)
        self._next_size = FIRST_BATCH
        self._placing: tuple[set[Partition], Future[Placement]] | None = None
        self._place_after, self._placing_timeout = 0.0, TIMEOUT
        self._findings = Findings()
        with ExitStack() as opened:
            self._cluster = Cluster(connector, group)
            opened.callback(self._cluster.close)
            # A binding that cannot work must fail before it joins, or each try would rebalance the others.
            lookout = Lookout(self._cluster, selection)
            catalog = lookout.look()
            self._findings.remark = lookout.remark
            self._group = Group(
                connector, self._cluster, group, selection.label, context.store_id, on_revoke=self._give_up
            )
            opened.callback(self._group.close)
            opened.callback(self._close_reader)
            self._placer = Placer(self._cluster, self._group, context.positions, selection, start)
            has_shares = group_is_chosen and partitions is not None
            self._survey = Survey(
                self._cluster, self._group, context.positions, lookout, has_shares=has_shares
            )
            self._follow(catalog)
            self._opened = opened.pop_all()

    def receive(self, max_count: int, max_bytes: int, timeout: float) -> Received:
        self._group.poll()
        if findings := self._survey.poll(self._cursors):
            self._heed(findings)
        if placement := self._place(0 if self._cursors else timeout):
            return self._adopt(placement)
        if self._paused_at is not None or not self._cursors:
            self._rest(0 if self._placing and not self._cursors else timeout)
            return Received()
        if self._fetch_size.adapt(self._cursors.values()):
            self._close_reader()
        self._reader = self._reader or Reader(
            self._connector, self._group.name, self._cursors.values(), self._fetch_size
        )
        max_count, self._next_size = min(max_count, self._next_size), FIRST_BATCH
        has_events = self._reader.fetch(max_count, min(timeout, 0.05) if self._placing else timeout)
        if self._drop_replaced(self._reader.topic_ids) or not has_events:
            return Received()
        return self._hand_over(self._reader, max_count, max_bytes)

    def ack(self, batch: Received) -> None:
        self._placer.remember(batch.positions)
        self._group.commit(batch.receipt or {})

    def pause(self) -> None:
        self._paused_at = time.monotonic()

    def resume(self) -> None:
        self._paused_at = None

    def keep_alive(self, batch: Received, seconds: float) -> bool:
        # The batch outlasts even the loss of its partitions: the swap of positions decides whether it counts.
        self._rest(seconds)
        return True

    def status(self) -> SourceStatus:
        cursors, group = self._cursors.values(), self._group
        unplaced = group.partitions - self._cursors.keys()
        placed = group.joined and self._placer.has_begun and not unplaced
        idle = self._paused_at is not None or not cursors
        faults = summary(self._setbacks.causes() | self._catalog.faults)
        problem = " ".join(filter(None, [self._unanswered or self._findings.problem, faults])) or None
        ready = placed and not problem and (self._has_read or idle)
        knows_lag = placed or (bool(cursors) and all(it in self._setbacks for it in unplaced))
        return SourceStatus(
            ready=ready,
            caught_up=ready and all(cursor.at_end for cursor in cursors),
            lag=sum(cursor.lag for cursor in cursors) + self._findings.strangers_lag if knows_lag else None,
            problem=problem or self._group.problem,
            waiting_for=None if ready else self._waiting_for(placed),
            remark=self._findings.remark,
        )

    def positions(self) -> Sequence[Position]:
        return [cursor.position for cursor in self._cursors.values()]

    def rewind(self) -> None:
        self._drop(list(self._cursors))

    def close(self) -> None:
        self._opened.close()

    def _rest(self, seconds: float) -> None:
        if self._paused_at is not None and time.monotonic() - self._paused_at > SHORT_PAUSE:
            self._close_reader()
        self._group.poll(seconds)

    def _waiting_for(self, placed: bool) -> str:
        if not self._group.joined:
            return f"It waits for group {self._group.name} to give it partitions."
        return (
            f"It waits for Kafka's first answer about its partitions' {'records' if placed else 'offsets'}."
        )

    def _place(self, timeout: float) -> Placement | None:
        """Keeps the placing of new partitions going, and returns its result once there is one."""
        unplaced = self._group.partitions - self._cursors.keys() - self._setbacks.resting()
        if not unplaced and self._placer.has_begun:
            self._placing = self._unanswered = None
        elif (self._placing and self._placing[0] != unplaced) or (
            not self._placing and time.monotonic() >= self._place_after
        ):
            patience = Patience(self._placing_timeout, STRAGGLERS)
            placing = in_background(self._placer.place, sorted(unplaced), self._group.member, patience)
            self._placing = unplaced, placing
        if not self._placing or not wait([placing := self._placing[1]], timeout).done:
            return None
        self._placing = None
        try:
            placement = placing.result()
        except Unanswered as error:
            placement = Placement(unanswered=str(error))
        # A leader that was merely slower than the others is no problem until it has had a try of its own.
        self._unanswered = None if placement.cursors else placement.unanswered
        self._place_after = time.monotonic() + PLACING_PAUSE if self._unanswered else 0
        self._placing_timeout = min(self._placing_timeout * 2, LONG_TIMEOUT) if self._unanswered else TIMEOUT
        return placement

    def _adopt(self, placement: Placement) -> Received:
        cursors, positions = placement.cursors, placement.positions
        causes = by_topic(placement.faults)
        if causes and not cursors and not self._cursors and causes.keys() >= self._catalog.topics.keys():
            # With nothing to read, it leaves the group: only then can a mirror be given the group's offsets.
            raise BrokerError(summary(causes | self._catalog.faults))
        self._setbacks.note(placement.faults)
        if cursors:
            self._close_reader()
        self._cursors |= {cursor.partition: cursor for cursor in cursors}
        # The last owner may have died between storing a position and committing it.
        unstored = set(positions)
        self._group.commit(_offsets([cursor for cursor in cursors if cursor.position not in unstored]))
        return Received(
            positions=positions, gaps=placement.gaps, receipt=_offsets(cursors), lost=placement.lost
        )

    def _hand_over(self, reader: Reader, max_count: int, max_bytes: int) -> Received:
        if failure := reader.failure():
            with suppress(Unanswered):  # the failure stays in front, and is met again
                return self._recover(*failure)
            return Received()
        deliveries, moved = reader.take(max_count, max_bytes)
        self._next_size = max(2 * len(deliveries), FIRST_BATCH)
        self._has_read = True
        if self._setbacks:
            at_end = [cursor for cursor in self._cursors.values() if cursor.at_end]
            self._setbacks.clear(cursor.partition for cursor in moved + at_end)
        return Received(deliveries, [cursor.advance() for cursor in moved], receipt=_offsets(moved))

    def _recover(self, error: KafkaError, partition: Partition, fetched: int) -> Received:
        """Deals with an offset that the log no longer has, and sets a partition aside for any other error."""
        if partition not in self._cursors:
            raise self._cluster.failure(error, partition.topic)
        if error.code() != KafkaError._AUTO_OFFSET_RESET:
            self._set_aside(error, partition)
            return Received()
        cursor = self._cursors[partition]
        if not (topic := self._cluster.describe([partition.topic]).topics.get(partition.topic)):
            self._drop([partition])
            return Received()
        beginning = self._cluster.beginnings(topic, [partition], Patience(TIMEOUT)).get(partition)
        self._drop([partition])
        if (
            beginning is None
            or _is_replaced(cursor, topic)
            or max(fetched, cursor.bookmark.offset) < beginning
        ):
            return Received()  # Placing it again reports what was lost.
        if not (diverged := DIVERGED.search(error.str())):
            # This is stored, or the next try would read on as soon as the log had grown back past the offset.
            cursor.bookmark.stranded = True
            return Received(positions=[cursor.advance()])
        offset, epoch = map(int, diverged.groups())
        if offset >= cursor.bookmark.offset:
            return Received()
        gap = (
            f"Kafka lost offsets {offset} to {cursor.bookmark.offset - 1} of {partition} after they were "
            f"stored. Their jobs are kept, and reading continues with the new records from offset {offset}."
        )
        cursor.move_to(offset, epoch)
        cursor.bookmark.first = min(cursor.bookmark.first, offset)
        return Received(positions=[cursor.advance()], gaps=[gap])

    def _set_aside(self, error: KafkaError, partition: Partition) -> None:
        """The reader goes too: its client may skip what it failed to decode."""
        is_gone, struck = error.code() in GONE, [partition]
        if is_gone or error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            struck = [it for it in self._cursors if it.topic == partition.topic]
        cause = None if is_gone else str(self._cluster.failure(error, partition.topic))
        self._drop(struck)
        self._setbacks.note(dict.fromkeys(struck, cause))

    def _heed(self, findings: Findings) -> None:
        self._findings = findings
        self._group.note_spare(findings.is_spare)
        if findings.catalog is None:
            return
        self._follow(findings.catalog)
        for partition, cursor in findings.cursors.items():
            if self._cursors.get(partition) is not cursor:
                continue
            if _is_replaced(cursor, findings.catalog.topics[partition.topic]):
                self._drop([partition])
            cursor.end = max(cursor.end, findings.ends.get(partition, 0))
            cursor.at_end = cursor.at_end and not cursor.lag

    def _follow(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._group.follow(catalog.topics, self._numbers)

    def _give_up(self, partitions: Collection[Partition]) -> None:
        self._drop(partitions)
        self._setbacks.clear(partitions)

    def _drop_replaced(self, topic_ids: dict[str, str]) -> bool:
        replaced = [
            partition
            for partition, cursor in self._cursors.items()
            if not same_id(cursor.bookmark.topic_id, topic_ids.get(partition.topic))
        ]
        self._drop(replaced)
        return bool(replaced)

    def _drop(self, partitions: Collection[Partition]) -> None:
        """Forgets where they stand. Those that are still ours are placed again from the store."""
        for partition in partitions:
            self._placing = None
            if self._cursors.pop(partition, None):
                self._close_reader()

    def _close_reader(self) -> None:
        if self._reader:
            self._reader.close()
            self._reader = None


def _is_replaced(cursor: Cursor, topic: Topic) -> bool:
    bookmark = cursor.bookmark
    return not (same_id(bookmark.topic_id, topic.id) and same_id(bookmark.cluster_id, topic.cluster_id))


def _offsets(cursors: Sequence[Cursor]) -> dict[Partition, int]:
    return {cursor.partition: cursor.bookmark.offset for cursor in cursors}
