"""The records that contestants read."""

import random
import time
from contextlib import contextmanager

from confluent_kafka import Producer

from benchmarks.stamps import stamped

KEYS = 1000
BODY_BYTES = 256
PARTITIONS = 4
FLUSH_BYTES = 10_000_000


def sample(count, keys=KEYS, body_bytes=BODY_BYTES, at_random=False):
    """Yields (key, body), both text, and the same in every run. Keys take turns, unless at random."""
    generator = random.Random(0)
    for n in range(count):
        key = generator.randrange(keys) if at_random else n % keys
        yield f"key-{key}", generator.randbytes(body_bytes // 2).hex()


def fill(kafka, count, keys, body_bytes, at_random):
    topic = kafka.create_topic(partitions=PARTITIONS)
    with _producer(kafka) as producer:
        for n, (key, body) in enumerate(sample(count, keys, body_bytes, at_random), 1):
            producer.produce(topic, body, key)
            if n % (FLUSH_BYTES // body_bytes) == 0:
                producer.flush()
    if (written := sum(kafka.end_offsets(topic).values())) != count:
        raise RuntimeError(f"Kafka took {written} of {count} records.")
    return topic


def stream(kafka, topic, count, rate):
    """Produces stamped records, evenly spaced, each sent at once."""
    # With no limit on requests under way, a busy broker would queue them, and that would be what is measured.
    with _producer(kafka, {"linger.ms": 0, "max.in.flight": 1}) as producer:
        producer.list_topics(topic)
        began = time.monotonic()
        for n, (key, body) in enumerate(sample(count)):
            time.sleep(max(0, began + n / rate - time.monotonic()))
            producer.produce(topic, stamped(body.encode()), key)


@contextmanager
def _producer(kafka, settings=None):
    common = {"bootstrap.servers": kafka.servers, "delivery.report.only.error": True}
    producer = Producer(common | {"socket.nagle.disable": True} | (settings or {}))
    yield producer
    producer.flush()
