"""What a user declares: which topics to read, in which group, and from where."""

from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import datetime

from nexjob_connectors.kafka import Kafka
from nexjob_core.brokers import Place, Position, Source, SourceContext, Trigger
from nexjob_core.errors import BrokerError, ConfigError
from nexjob_core.support.text import counted
from nexjob_triggers.kafka.cluster import TIMEOUT, Catalog, Cluster, Patience, Topic
from nexjob_triggers.kafka.cursor import Partition
from nexjob_triggers.kafka.group import Group
from nexjob_triggers.kafka.outset import Start
from nexjob_triggers.kafka.placement import Placement, Placer, no_such_partition
from nexjob_triggers.kafka.rivals import share_faults
from nexjob_triggers.kafka.seek import locate
from nexjob_triggers.kafka.selection import Lookout, select
from nexjob_triggers.kafka.setbacks import by_topic, summary
from nexjob_triggers.kafka.source import KafkaSource


class KafkaTrigger(Trigger):
    """Reads one topic, several, or every topic whose whole name matches the regular expression `pattern`.

    `group` defaults to `<app>.<store id>`. `start` is where a partition begins if neither the store nor the
    group has a position for it: "earliest", "latest", or a time with a zone. With `partitions`, it reads
    just those of each topic, and shares none through the group. With `schema_registry`, a job gets an Avro
    or JSON Schema body as JSON.

    A topic that appears after a pattern's first start is read from its beginning, whatever `start` says.
    """

    connector: Kafka
    partitioned = True
    ref_coordinate = "offset"
    descriptors = 16

    def __init__(
        self,
        connector: Kafka,
        topics: str | Sequence[str] | None = None,
        *,
        pattern: str | None = None,
        group: str | None = None,
        start: str | datetime = "earliest",
        partitions: Sequence[int] | None = None,
        schema_registry: bool = False,
    ) -> None:
        if not isinstance(connector, Kafka):
            raise ConfigError(f"A KafkaTrigger needs a Kafka connector, not a {type(connector).__name__}.")
        if group is not None and not (isinstance(group, str) and group):
            raise ConfigError(f"A Kafka group must be a name, not {group!r}.")
        if not isinstance(schema_registry, bool):
            raise ConfigError(
                "A KafkaTrigger's schema_registry must be true or false. "
                "The registry's URL goes in the Kafka connector's schema_registry."
            )
        if schema_registry and connector.schema_registry is None:
            raise ConfigError(
                f"{connector!r} has no schema_registry to decode with. Give the connector the registry's URL."
            )
        self.connector = connector
        self.unwrap = "schema-registry" if schema_registry else None
        self._selection = select(topics, pattern)
        self.pattern = pattern
        self.sources = self._selection.names if pattern is None else (pattern,)
        self.group = group
        self.start = _start(start)
        self.partitions = None if partitions is None else _partition_numbers(partitions)
        self.reads_a_share = partitions is not None

    def __repr__(self) -> str:
        read = repr(list(self.sources)) if self.pattern is None else f"pattern={self.pattern!r}"
        return f"KafkaTrigger({self.connector!r}, {read})"

    def open(self, context: SourceContext) -> Source:
        return KafkaSource(
            self.connector,
            self._selection,
            self._group(context),
            self.start,
            self.partitions,
            context,
            group_is_chosen=self.group is not None,
        )

    def lag(self, context: SourceContext) -> int:
        return sum(cursor.lag for cursor in self._try_placing(context)[1].cursors)

    def check(self, context: SourceContext) -> str:
        catalog, placement, faults = self._try_placing(context)
        if not catalog.topics:
            return self._selection.no_match
        lags = [cursor.lag for cursor in placement.cursors]
        found = f"{counted(len(lags), 'partition')}, with a lag of {sum(lags):,}"
        if self.pattern is not None:
            found = f"{counted(len(catalog.topics), 'topic')} and {found}"
        notes = " ".join([*placement.gaps, *filter(None, [faults])])
        return f"{found}. {notes}" if notes else found

    def _try_placing(self, context: SourceContext) -> tuple[Catalog, Placement, str | None]:
        """Places each partition as a start would, but joins no group and stores nothing."""
        name, selection = self._group(context), self._selection
        with closing(Cluster(self.connector, name)) as cluster:
            catalog = Lookout(cluster, selection).look()
            partitions = [it for topic in catalog.topics.values() for it in self._partitions_read(topic)]
            with closing(
                Group(self.connector, cluster, name, selection.label, context.store_id, lambda _: None)
            ) as group:
                placer = Placer(cluster, group, context.positions, selection, self.start)
                placement = placer.place(partitions, None, Patience(2 * TIMEOUT))
                shared = self.partitions and self.group
                faults = share_faults(group, catalog, partitions, partitions) if shared else None
        if problem := summary(by_topic(placement.faults) | catalog.faults) or placement.unanswered:
            raise BrokerError(problem)
        return catalog, placement, faults

    def find_sources(self, context: SourceContext) -> Sequence[str]:
        with closing(Cluster(self.connector, self._group(context))) as cluster:
            return self._selection.find(cluster)

    def locate(self, context: SourceContext, source: str, place: Place) -> Sequence[Position]:
        with closing(Cluster(self.connector, self._group(context))) as cluster:
            topic = cluster.topic(source)
            partitions = self._partitions_read(topic)
            if missing := [partition for partition in partitions if partition not in topic.leaders]:
                raise BrokerError(no_such_partition(missing[0], topic))
            return locate(cluster, context.positions, topic, partitions, place)

    def _group(self, context: SourceContext) -> str:
        return self.group or f"{context.app}.{context.store_id}"

    def _partitions_read(self, topic: Topic) -> list[Partition]:
        return [Partition(topic.name, number) for number in self.partitions or ()] or list(topic.leaders)


def _start(start: str | datetime) -> Start:
    if start == "earliest":
        return "earliest"
    if start == "latest":
        return "latest"
    with suppress(ValueError):
        time = datetime.fromisoformat(start) if isinstance(start, str) else start
        # Kafka reads a negative timestamp as a code for "earliest" or "latest".
        if isinstance(time, datetime) and time.tzinfo and time.timestamp() >= 0:
            return time
    raise ConfigError(
        "A KafkaTrigger's start must be 'earliest', 'latest' or a time with a zone, such as "
        f"'2030-01-31T09:00:00Z', not {start!r}."
    )


def _partition_numbers(partitions: Sequence[int]) -> tuple[int, ...]:
    numbers = partitions if isinstance(partitions, Sequence) else ()
    if not numbers or not all(type(number) is int and number >= 0 for number in numbers):
        raise ConfigError(f"A KafkaTrigger's partitions must be a list such as [0, 1], not {partitions!r}.")
    return tuple(sorted(set(numbers)))
