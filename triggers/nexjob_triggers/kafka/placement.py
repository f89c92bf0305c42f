"""Decides where to read a partition from: its stored position, else the group's offset, else `start`."""

import logging
from collections.abc import Iterable, Sequence

from msgspec import Struct, field, json

from nexjob_core.brokers import Position, Positions
from nexjob_triggers.kafka.cluster import Catalog, Cluster, Patience, Topic
from nexjob_triggers.kafka.cursor import Bookmark, Cursor, Partition, same_id
from nexjob_triggers.kafka.group import Commit, Group
from nexjob_triggers.kafka.outset import OUTSET, PATTERNS, Outset, Start, first_offsets, settle
from nexjob_triggers.kafka.selection import Selection

log = logging.getLogger("nexjob.kafka")

Stored = dict[str, dict[str, Position]]


class Placement(Struct):
    """Placed partitions, with the positions to store and the gaps to report before they are read."""

    cursors: list[Cursor] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    lost: int = 0
    unanswered: str | None = None
    """Why some partitions were left out, to be placed later."""
    faults: dict[Partition, str | None] = field(default_factory=dict)
    """The partitions that cannot be read as things stand, and why, unless their whole topic is refused."""


class Placer:
    """Each of its questions to the brokers covers all the topics at once."""

    def __init__(
        self, cluster: Cluster, group: Group, positions: Positions, selection: Selection, start: Start
    ) -> None:
        self._cluster = cluster
        self._group = group
        self._positions = positions
        self._selection = selection
        self._start = start
        self._once_stored: dict[tuple[str, str], bytes | None] = {}

    @property
    def has_begun(self) -> bool:
        """A pattern's first start must be stored even if there is no partition to place."""
        return self._selection.pattern is None or (PATTERNS, self._selection.label) in self._once_stored

    def remember(self, stored: Iterable[Position]) -> None:
        """Notes what the store holds, in case a restore from backup takes it away."""
        for position in stored:
            self._once_stored[position.source, position.part] = position.value

    def place(self, partitions: Sequence[Partition], member: str | None, patience: Patience) -> Placement:
        placement, selection = Placement(), self._selection
        names = {partition.topic for partition in partitions}
        if selection.pattern and selection.label not in self._load([PATTERNS])[PATTERNS]:
            placement.positions.append(
                Position(PATTERNS, selection.label).advance(selection.pattern.encode())
            )
            names.update(selection.find(self._cluster))
        catalog = self._cluster.describe(sorted(names))
        stored = self._load(catalog.topics)
        outsets = self._outsets(catalog, patience)
        placement.positions += [
            Position(name, OUTSET).advance(json.encode(outset))
            for name, outset in outsets.items()
            if OUTSET not in stored[name]
        ]
        for partition in partitions:
            if partition not in catalog.leaders:
                topic = catalog.topics.get(partition.topic)
                placement.faults[partition] = no_such_partition(partition, topic) if topic else None
        wanted = [partition for partition in partitions if partition in catalog.leaders]
        self._place_all(placement, catalog, wanted, stored, outsets, member, patience)
        if left := set(wanted) - {cursor.partition for cursor in placement.cursors} - placement.faults.keys():
            placement.unanswered = self._cluster.silence(catalog, left)
        return placement

    def _load(self, topics: Iterable[str]) -> Stored:
        stored = self._positions.load_each(topics)
        self.remember(position for parts in stored.values() for position in parts.values())
        return stored

    def _outsets(self, catalog: Catalog, patience: Patience) -> dict[str, Outset]:
        # Earlier patterns count too, so a topic that appears during the deploy that edits one loses nothing.
        patterns = [
            Selection(pattern=value.decode())
            for (source, _), value in self._once_stored.items()
            if source == PATTERNS and value
        ]
        outsets, met_now = {}, []
        for name, topic in catalog.topics.items():
            if value := self._once_stored.get((name, OUTSET)):
                outsets[name] = json.decode(value, type=Outset)
            elif any(pattern.matches(name) for pattern in patterns):
                outsets[name] = Outset(topic.id, {}, is_late=True)
            else:
                met_now.append(topic)
        return outsets | settle(self._cluster, catalog, met_now, self._start, patience)

    def _place_all(
        self,
        placement: Placement,
        catalog: Catalog,
        wanted: list[Partition],
        stored: Stored,
        outsets: dict[str, Outset],
        member: str | None,
        patience: Patience,
    ) -> None:
        beginnings = self._cluster.beginnings(catalog, wanted, patience)
        ends = self._cluster.ends(catalog, beginnings, patience)
        positions = {
            it: stored[it.topic].get(str(it.number), Position(it.topic, str(it.number))) for it in ends
        }
        recalled = {partition: self._recall(position) for partition, position in positions.items()}
        new = [it for it, old in recalled.items() if not old or _is_foreign(old, catalog.topics[it.topic])]
        committed = self._group.committed(new)
        starts = first_offsets(self._cluster, catalog, outsets, {it: ends[it] for it in new})
        for partition, bookmark in recalled.items():
            topic, commit, gap = catalog.topics[partition.topic], committed.get(partition), None
            beginning, end = beginnings[partition], ends[partition]
            if bookmark is None:
                if partition not in starts:
                    continue
                start = max(beginning, starts[partition])
                bookmark = self._begin(partition, outsets[partition.topic], commit, start, end)
            elif _is_foreign(bookmark, topic) and commit:
                gap = f"{self._change(bookmark, partition, topic)} offset {commit.offset} here, "
                gap += "and reading goes on from that."
                bookmark = Bookmark(commit.offset, commit.offset)
            cursor = Cursor(partition, positions[partition], bookmark, end)
            if fault := self._fault(bookmark, partition, topic):
                placement.faults[partition] = fault
            else:
                if same_id(bookmark.topic_id, topic.id):
                    placement.lost += max(beginning - bookmark.offset, 0)
                cursor.bookmark, lost = _fit(bookmark, partition, topic.id, beginning)
                cursor.bookmark.cluster_id = topic.cluster_id or bookmark.cluster_id
                placement.cursors.append(cursor)
                placement.gaps += filter(None, (gap, lost))
            # Also after a fault, or the other members would take this one for a stranger.
            cursor.bookmark.member = member
            if json.encode(cursor.bookmark) != cursor.position.value:
                placement.positions.append(cursor.advance())

    def _recall(self, position: Position) -> Bookmark | None:
        if position.value:
            return json.decode(position.value, type=Bookmark)
        if vanished := self._once_stored.get((position.source, position.part)):
            # The store was restored to before this partition's first job, so the group's offset is ahead.
            lost = json.decode(vanished, type=Bookmark)
            return Bookmark(lost.first, lost.first, lost.topic_id, cluster_id=lost.cluster_id)
        return None

    def _begin(
        self, partition: Partition, outset: Outset, commit: Commit | None, start: int, end: int
    ) -> Bookmark:
        if outset.is_late:
            offset, epoch, reason = start, None, "a new topic"
        elif commit:
            offset, epoch, reason = commit.offset, commit.epoch, f"the offset of group {self._group.name}"
        else:
            offset, epoch, reason = start, None, f"start={self._start}"
        ahead = max(0, end - offset)
        log.info("Starting %s at offset %d (%s), with %d records ahead.", partition, offset, reason, ahead)
        return Bookmark(offset, offset, epoch=epoch)

    def _fault(self, bookmark: Bookmark, partition: Partition, topic: Topic) -> str | None:
        """Why only an operator can say where to go on."""
        if _is_foreign(bookmark, topic):
            change = self._change(bookmark, partition, topic)
            return f"{change} no offset here. Choose where to continue with: nexjob bindings seek"
        if bookmark.stranded and same_id(bookmark.topic_id, topic.id):
            return (
                f"Kafka truncated {partition} before the stored offset {bookmark.offset}, and cannot say "
                "where. Continuing could skip or repeat records. Choose a time or an offset with: "
                "nexjob bindings seek"
            )
        return None

    def _change(self, old: Bookmark, partition: Partition, topic: Topic) -> str:
        return (
            f"The stored offset {old.offset} of {partition} belongs to cluster {old.cluster_id}, but "
            f"this is cluster {topic.cluster_id}. Group {self._group.name} has"
        )


def no_such_partition(partition: Partition, topic: Topic) -> str:
    return (
        f"There is no {partition}: its partitions are 0 to {len(topic.leaders) - 1}. "
        "Add partitions to the topic, or correct the trigger's partitions."
    )


def _is_foreign(bookmark: Bookmark, topic: Topic) -> bool:
    """A mirror may number its records in another way. Only its offset for the group can tell."""
    return not same_id(bookmark.cluster_id, topic.cluster_id)


def _fit(
    bookmark: Bookmark, partition: Partition, topic_id: str | None, beginning: int
) -> tuple[Bookmark, str | None]:
    """The bookmark as it fits the log that is there now, and what was lost if it had to move."""
    if not same_id(bookmark.topic_id, topic_id):
        return Bookmark(beginning, beginning, topic_id), (
            f"Topic {partition.topic} was deleted and made again. Partition {partition.number} is read from "
            f"its beginning; any records that the old one held from offset {bookmark.offset} on are lost."
        )
    if bookmark.offset < beginning:
        return Bookmark(beginning, bookmark.first, topic_id), (
            f"Kafka deleted offsets {bookmark.offset} to {beginning - 1} of {partition} before they were "
            f"read. Reading goes on from offset {beginning}."
        )
    bookmark.topic_id = topic_id or bookmark.topic_id
    return bookmark, None
