"""How long healthy partitions pause while one Kafka broker in three is in trouble.

docs/project/benchmarks.md gives the method.
"""

import argparse
import logging
import secrets
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from itertools import pairwise

from confluent_kafka import Consumer

from nexjob_connectors.kafka import Kafka
from nexjob_core import App, Message
from nexjob_triggers.kafka import KafkaTrigger
from tests.kafka.harness import producer
from tests.servers.kafka_cluster import KafkaCluster
from tests.servers.waiting import wait_until

HEALTHY = (1, 2)
FAULTS = {
    "none": lambda node, proxy: None,
    "refused": lambda node, proxy: (proxy.refuse(), proxy.cut()),
    "silent": lambda node, proxy: proxy.hold(),
    "slow": lambda node, proxy: proxy.delay(5),
    "killed": lambda node, proxy: node.crash(),
}


@contextmanager
def repeating(step):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            step()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def longest_pause(times, began, ended):
    return max(
        later - earlier
        for own in times.values()
        for earlier, later in pairwise([began, *(at for at in own if began < at < ended), ended])
    )


def heat(cluster, fault, seconds, folder):
    """Broker 1 is struck. Each partition has only its leader, so that no write waits for that broker."""
    topic = cluster.create_led_topic([1], [2], [3])
    plain, ours = ({partition: [] for partition in HEALTHY} for _ in range(2))
    app = App("bench", store=f"sqlite:///{folder}/{topic}.db")

    @app.job
    def note(message: Message):
        ours[message.partition].append(time.monotonic())

    app.bind(KafkaTrigger(app.connector("events", Kafka(cluster.proxied_servers)), topic), note)
    sender = producer(cluster.servers, **{"linger.ms": 0})
    settings = {"bootstrap.servers": cluster.proxied_servers, "group.id": secrets.token_hex(6)}

    def produce():
        for partition in HEALTHY:
            sender.produce(topic, b"record", partition=partition)
        time.sleep(0.01)

    def consume():
        if (record := consumer.poll(0.1)) is not None and not record.error():
            plain[record.partition()].append(time.monotonic())

    with cluster.proxy() as proxies, closing(Consumer(settings, logger=logging.getLogger())) as consumer:
        consumer.subscribe([topic])
        with app.running(), repeating(produce), repeating(consume):
            wait_until(lambda: all(len(own) > 200 for times in (plain, ours) for own in times.values()))
            began = time.monotonic()
            FAULTS[fault](cluster.nodes[1], proxies[1])
            time.sleep(seconds)
            ended = time.monotonic()
            proxies.restore()
    app.close()
    return longest_pause(plain, began, ended), longest_pause(ours, began, ended)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of each fault; default: %(default)s")
    seconds = parser.parse_args().seconds
    logging.disable()
    print("| Fault | Plain consumer, ms | NexJob, ms |\n|---|---:|---:|")
    with KafkaCluster() as cluster, tempfile.TemporaryDirectory() as folder:
        for fault in FAULTS:
            plain, ours = heat(cluster, fault, seconds, folder)
            print(f"| {fault} | {plain * 1000:,.0f} | {ours * 1000:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
