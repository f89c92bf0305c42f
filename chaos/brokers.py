"""Each broker as the campaign uses it: what it sends there, and how much is left.

The fleet reaches a broker through `link`, a proxy. The producers go straight to it.
"""

import logging
import secrets
import threading
import time
from contextlib import closing
from queue import SimpleQueue

import aio_pika
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from chaos.evidence import Arrival
from chaos.messages import UNROUTED
from tests.servers.proxy import Proxy
from tests.servers.sqs import SqsQueue
from tests.servers.waiting import wait_until

LONGEST_OUTAGE = 180

quiet = logging.getLogger(__name__)
quiet.addHandler(logging.NullHandler())


class Broker:
    """Use it in `with`. It sends on a thread of its own, so that its outage holds up no other."""

    chunk = 500

    def __init__(self, server, link):
        self.server = server
        self.link = link
        self.confirmed = {}
        """For each message's number, when the broker confirmed it."""
        self._offered = 0
        self._chunks = SimpleQueue()
        self._closing = threading.Event()
        self._failure = None
        self._sender = threading.Thread(target=self._keep_sending, name=type(self).__name__, daemon=True)

    def __enter__(self):
        self.link.__enter__()
        self._sender.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._chunks.put(None)
        self._sender.join(5)
        self.link.__exit__()

    def offer(self, messages):
        self._offered += len(messages)
        for start in range(0, len(messages), self.chunk):
            self._chunks.put(messages[start : start + self.chunk])

    def unsent(self):
        if self._failure:
            raise self._failure
        return self._offered - len(self.confirmed)

    def send(self, messages):
        """Returns once all are confirmed."""
        raise NotImplementedError

    def left(self):
        """How many messages the broker has that are not acknowledged."""
        raise NotImplementedError

    def _keep_sending(self):
        try:
            while (messages := self._chunks.get()) and not self._closing.is_set():
                self.send(messages)
                self.confirmed |= dict.fromkeys((message.number for message in messages), time.time())
        except Exception as error:
            self._failure = error


class Kafka(Broker):
    chunk = 2000

    def __init__(self, server):
        super().__init__(server, server.proxy())
        self._topic, self._onward = server.create_topic(partitions=8), server.create_topic(partitions=1)
        self._topics = {kind: server.create_topic(partitions=4) for kind in UNROUTED}
        self._group = f"chaos-{secrets.token_hex(6)}"
        timing = {"session.timeout.ms": 4000, "heartbeat.interval.ms": 500}
        self._own = {"bootstrap.servers": server.servers, "reconnect.backoff.max.ms": 500, "logger": quiet}
        self._member = self._own | timing | {"group.id": self._group, "enable.auto.commit": False}
        # Idempotent, so that its own resends make no second record.
        self._producer = Producer(self._own | {"enable.idempotence": True, "message.timeout.ms": 0})
        self.setting = {
            "connector": {
                "servers": server.proxied_servers,
                "settings": timing | {"reconnect.backoff.max.ms": 500},
            },
            "topic": self._topic,
            "topics": self._topics,
            "group": self._group,
            "onward": self._onward,
        }

    def send(self, messages):
        errors = []

        def report(error, _):
            errors.append(error)

        for it in messages:
            headers = {"tenant": it.key} | ({} if it.kind == "plain" else {"kind": it.kind})
            topic = self._topics.get(it.topic, self._topic)
            self._producer.produce(topic, it.body, it.key, headers=headers, on_delivery=report)
        if self._producer.flush(LONGEST_OUTAGE) or any(errors):
            raise RuntimeError(f"Kafka did not confirm every record: {set(map(str, errors))}")

    def left(self):
        own = (self.server.group_lag(f"{self._group}-{kind}", topic) for kind, topic in self._topics.items())
        return self.server.group_lag(self._group, self._topic) or sum(own)

    def intrude(self, seconds):
        """Joins the triggers' group, sits on its share of the partitions, and leaves."""
        settings = self._member | {"partition.assignment.strategy": "cooperative-sticky"}
        with closing(Consumer(settings)) as consumer:
            consumer.subscribe([self._topic])
            wait_until(lambda: (consumer.poll(0.05), consumer.assignment())[1], LONGEST_OUTAGE, "partitions")
            time.sleep(seconds)

    def arrivals(self):
        """What the jobs have published."""
        found = []
        with closing(Consumer(self._member | {"enable.partition.eof": True})) as consumer:
            consumer.assign([TopicPartition(self._onward, 0, OFFSET_BEGINNING)])
            while (record := consumer.poll(LONGEST_OUTAGE)) is not None and not record.error():
                found.append(Arrival(record.value().decode(), dict(record.headers())["nexjob-id"]))
        if record is None or record.error().code() != KafkaError._PARTITION_EOF:
            raise RuntimeError(f"{self._onward} could not be read to its end.")
        return found


class RabbitMQ(Broker):
    def __init__(self, server):
        super().__init__(server, Proxy(server.url))
        # Each fault may cost a delivery, and by default the queue drops a message after 20.
        self._queue = server.create_queue("quorum", delivery_limit=10_000)
        self.setting = {"connector": {"url": self.link.url, "heartbeat": 2}, "queue": self._queue}

    def send(self, messages):
        """After a restart it sends them all again, and the ids make the repeats harmless."""
        outgoing = [
            aio_pika.Message(
                it.body.encode(), headers={"key": it.key, "kind": it.kind}, message_id=str(it.number)
            )
            for it in messages
        ]
        deadline = time.monotonic() + LONGEST_OUTAGE
        while True:
            try:
                return self.server.publish(self._queue, outgoing)
            except (OSError, RuntimeError, aio_pika.AMQPException):
                if time.monotonic() > deadline or self._closing.wait(0.5):
                    raise

    def left(self):
        return sum(self.server.depth(self._queue))


class Sqs(Broker):
    """ElasticMQ keeps its messages in memory, so it is never restarted. The fleet is only cut off."""

    chunk = 10

    def __init__(self, server):
        super().__init__(server, Proxy(server.port))
        self._queue = SqsQueue(server, fifo=True, deliveries=1000)
        endpoint = server.url.replace(f":{server.port}", f":{self.link.port}")
        self.setting = {"connector": server.connector | {"endpoint_url": endpoint}, "queue": self._queue.name}

    def send(self, messages):
        self._queue.send(
            {
                "MessageBody": it.body,
                "MessageGroupId": it.key,
                "MessageAttributes": {"kind": {"DataType": "String", "StringValue": it.kind}},
            }
            for it in messages
        )

    def left(self):
        return sum(self._queue.counts())
