"""Kafka under the contract of every trigger, and its side of `doctor` and `bindings seek`."""

import json
import secrets
from datetime import UTC, datetime

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from nexjob_connectors.kafka import Kafka
from nexjob_core.brokers import Positions, SourceContext
from nexjob_core.errors import BrokerError, ConfigError
from nexjob_triggers.kafka import KafkaTrigger
from tests.kafka.harness import send
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.waiting import wait_until
from tests.support import wait_for_counts
from tests.triggers.contract import Channel, Shop, TriggerContract

# The interval between polls may not be shorter than the session.
QUICK = {
    "session.timeout.ms": 2000,
    "max.poll.interval.ms": 2000,
    "heartbeat.interval.ms": 200,
    "fetch.wait.max.ms": 100,
    "reconnect.backoff.max.ms": 500,
}


class KafkaChannel(Channel):
    bodies = (*Channel.bodies, None)
    keep_alive_time = 2

    def __init__(self, server):
        self._server = server
        self.source = server.create_topic(partitions=2, retention_ms=-1)  # for records dated long ago
        self.group = f"group-{secrets.token_hex(6)}"
        self.connector = {"type": "kafka", "servers": server.servers, "settings": QUICK}
        self.binding = {"topic": self.source, "group": self.group}

    def send(self, messages):
        records = [{"value": it.body, "key": it.key, "headers": it.headers} for it in messages]
        send(self._server.servers, self.source, records)

    def is_settled(self):
        return self._server.group_lag(self.group, self.source) == 0

    def restart_broker(self):
        self._server.stop()
        self._server.start()

    def wrong_credentials(self):
        server, secret = self._server, "not-the-password"
        login = {"username": server.username, "password": secret, "ca_file": server.ca_file}
        return self.connector | {"servers": server.sasl_servers, **login}, secret

    def missing(self):
        return {"topic": "no-such-topic"}, "no-such-topic"


@pytest.fixture
def channel(kafka):
    return KafkaChannel(kafka)


class TestKafka(TriggerContract):
    pass


@pytest.fixture
def shop(project, channel, tmp_path):
    return Shop(project, channel, f"sqlite:///{tmp_path}/jobs.db")


@pytest.fixture
def context(make_app):
    return SourceContext("shop", "id", True, Positions(make_app("memory://").store, "shop", "broker"))


def year(number):
    return datetime(number, 1, 1, tzinfo=UTC)


def fill(kafka, channel):
    """Gives partitions 0 and 1 the records a0 to a2 and b0 to b2, dated a year apart from 2001."""
    records = [
        {"value": f"{name}{n}", "partition": partition, "timestamp": int(year(2001 + n).timestamp() * 1000)}
        for partition, name in enumerate("ab")
        for n in range(3)
    ]
    send(kafka.servers, channel.source, records)


def seek(shop, place, **keywords):
    return shop.run("bindings", "seek", options=[shop.channel.source, "--to", place], **keywords)


def ran(shop, since, until):
    """The bodies of the jobs after the first `since`, once there are `until` and no record is left."""
    wait_for_counts(shop.app, succeeded=until)
    wait_until(shop.channel.is_settled, what="the group's offsets")
    return " ".join(sorted(message["body"].decode() for message in shop.received()[since:]))


def test_a_live_trigger_follows_each_seek(kafka, shop, channel):
    fill(kafka, channel)
    shop.start()
    assert ran(shop, 0, 6) == "a0 a1 a2 b0 b1 b2"
    assert "Moved 1 position" in seek(shop, "1=1").stdout
    assert ran(shop, 6, 8) == "b1 b2"
    seek(shop, "2002-06-01T00:00:00Z")
    assert ran(shop, 8, 10) == "a2 b2"
    seek(shop, "earliest")
    assert ran(shop, 10, 16) == "a0 a1 a2 b0 b1 b2"


def test_a_stopped_trigger_starts_where_it_was_sent_and_a_refused_seek_moves_nothing(kafka, shop, channel):
    fill(kafka, channel)
    seek(shop, "latest")
    send(kafka.servers, channel.source, ["a3"], partition=0)
    shop.drain()
    assert ran(shop, 0, 1) == "a3"
    seek(shop, "0=2,1=3")
    refusal = seek(shop, "0=0,1=4", status=1).stderr
    assert f"Offset 4 is outside partition 1 of {channel.source}" in refusal
    assert len(refusal.splitlines()) == 1
    shop.drain()
    assert ran(shop, 1, 3) == "a2 a3"


@pytest.mark.thorough
def test_a_seek_frees_a_binding_that_a_truncated_log_stopped(kafka, shop, channel):
    fill(kafka, channel)
    offsets = [TopicPartition(channel.source, 0, 9), TopicPartition(channel.source, 1, 3)]
    request = ConsumerGroupTopicPartitions(channel.group, offsets)
    kafka.admin.alter_consumer_group_offsets([request])[channel.group].result(60)
    process = shop.start()
    process.wait_for_output("nexjob bindings seek")
    assert "nexjob bindings seek" in shop.run("doctor", status=1).stdout
    seek(shop, "0=1")
    assert ran(shop, 0, 2) == "a1 a2"
    shop.wait_for_phase("receiving", process)


def test_a_seek_in_a_topic_that_was_made_again_is_kept(kafka, shop, channel):
    seek(shop, "latest")
    kafka.delete_topic(channel.source)
    kafka.create_topic(channel.source, partitions=2, retention_ms=-1)
    fill(kafka, channel)
    seek(shop, "0=2")
    shop.drain()
    assert ran(shop, 0, 4) == "a2 b0 b1 b2"


def test_a_seek_keeps_to_the_log_and_to_the_bindings_partitions(kafka, context):
    topic = kafka.create_topic(partitions=3)
    send(kafka.servers, topic, "abcde", partition=1)
    for deletion in kafka.admin.delete_records([TopicPartition(topic, 1, 2)]).values():
        deletion.result(60)
    trigger = KafkaTrigger(Kafka(kafka.servers), topic, partitions=[1])

    def offsets(place):
        return {it.part: json.loads(it.value)["offset"] for it in trigger.locate(context, topic, place)}

    assert offsets("earliest") == offsets(year(1960)) == offsets({"1": "2"}) == {"1": 2}
    assert offsets("latest") == offsets(year(2999)) == offsets({"1": "5"}) == {"1": 5}
    for place, words in [
        ({"1": "1"}, "Choose from 2 .its earliest. to 5"),
        ({"1": "6"}, "Offset 6 is outside"),
        ({"1": "-1"}, "whole number"),
        ({"1": ""}, "whole number"),
        ({"0": "0"}, "reads no partition '0' .* Choose from: 1"),
        ({"7": "0"}, "reads no partition '7'"),
        ({"start": "0"}, "reads no partition 'start'"),
    ]:
        with pytest.raises(ConfigError, match=words):
            offsets(place)


def test_a_check_counts_what_lies_ahead_and_leaves_no_trace(kafka, channel, context):
    fill(kafka, channel)
    events = Kafka(kafka.servers)
    assert events.check().startswith(f"{kafka.servers} answers, with {kafka.replicas} broker")
    trigger = KafkaTrigger(events, channel.source, group=channel.group, start=year(2002))
    assert trigger.check(context) == "2 partitions, with a lag of 4"
    assert context.positions.load(channel.source) == {}
    assert channel.group not in [it.group_id for it in kafka.admin.list_consumer_groups().result(60).valid]
    with pytest.raises(BrokerError, match="There is no partition 2"):
        KafkaTrigger(events, channel.source, partitions=[2]).check(context)


def test_a_check_says_why_it_cannot_connect(kafka):
    login = {"username": kafka.username, "password": "wrong", "ca_file": kafka.ca_file}
    with pytest.raises(BrokerError, match="Check username, password"):
        Kafka(kafka.sasl_servers, **login).check()
    with pytest.raises(BrokerError, match="Connection refused"):
        Kafka(f"{LOOPBACK}:{free_port()}").check()
