"""Finds the partitions that another store takes from this one, or that no store takes."""

from collections.abc import Collection
from typing import NamedTuple

from confluent_kafka.admin import ConsumerGroupDescription  # type: ignore[attr-defined]
from msgspec import json

from nexjob_core.brokers import Positions
from nexjob_triggers.kafka.cluster import Catalog
from nexjob_triggers.kafka.cursor import Bookmark, Partition, listed
from nexjob_triggers.kafka.group import Group


class Holder(NamedTuple):
    """Another member of the group, and one partition that it has been given."""

    member: str
    host: str
    partition: Partition
    bookmark: Bookmark | None

    @property
    def is_known(self) -> bool:
        return self.bookmark is not None and self.bookmark.member == self.member


def other_holders(
    group: ConsumerGroupDescription, us: str, topics: Collection[str], positions: Positions
) -> list[Holder]:
    held = [
        (member, Partition(assigned.topic, assigned.partition))
        for member in group.members
        if member.member_id != us
        for assigned in member.assignment.topic_partitions
        if assigned.topic in topics
    ]
    stored = positions.load_each(partition.topic for _, partition in held)
    values = {it: found.value for _, it in held if (found := stored[it.topic].get(str(it.number)))}
    bookmarks = {it: json.decode(value, type=Bookmark) for it, value in values.items() if value}
    return [Holder(member.member_id, member.host.lstrip("/"), it, bookmarks.get(it)) for member, it in held]


def stranger_text(group: str, strangers: Collection[Holder]) -> str:
    first = min(strangers, key=lambda holder: holder.partition)
    held = listed([holder.partition for holder in strangers if holder.member == first.member])
    return (
        f"Group {group} has a member that this store does not know, at {first.host}. It has taken {held}, "
        "so those records make no jobs here. Stop that consumer. If it runs on a copy of this database, "
        "run this against the copy: nexjob bindings renew-id"
    )


def share_faults(
    group: Group, catalog: Catalog, ours: Collection[Partition], committed: Collection[Partition]
) -> str | None:
    """Checks the shares of stores that name their `partitions`, by the offsets that they keep in one group.

    Of `ours`, those in `committed` would have our commit as their latest, if no other store read them.
    """
    partitions = list(catalog.leaders)
    commits, faults = group.committed(partitions), []
    if unread := [it for it in partitions if it not in commits and it not in ours]:
        faults.append(
            f"No deployment in group {group.name} reads {listed(unread)}. Check each trigger's partitions."
        )
    if twice := [
        it for it in committed if it in commits and commits[it].store_id not in (None, group.store_id)
    ]:
        faults.append(
            f"A deployment with another store also reads {listed(twice)}, so each record makes a job in "
            "both stores. Give each partition to only one trigger."
        )
    return " ".join(faults) or None
