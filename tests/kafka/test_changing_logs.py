"""Logs that are not a plain run of offsets: transactions, compaction, retention, truncation, replacement."""

import os

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, TopicPartition
from msgspec import json

from nexjob_triggers.kafka.cursor import Bookmark
from tests.kafka.harness import Gate, numbered, producer, send, spread, transact
from tests.servers.waiting import wait_until


def delete_records(kafka, topic, before):
    [answer] = kafka.admin.delete_records([TopicPartition(topic, 0, before)]).values()
    assert answer.result(60).low_watermark == before


def make_again(kafka, topic, partitions):
    kafka.delete_topic(topic)
    kafka.create_topic(topic, partitions)


def first_offset_left(kafka, topic):
    with Consumer({"bootstrap.servers": kafka.servers, "group.id": "looking"}) as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        return consumer.poll(60).offset()


def test_aborted_transactions_and_compaction_stall_nothing(kafka, make_shop, protocol):
    topic = kafka.create_topic(
        partitions=1, cleanup_policy="compact", segment_ms=1, min_cleanable_dirty_ratio=0.001
    )
    sender = producer(kafka.servers, **{"transactional.id": topic})
    sender.init_transactions(60)
    transact(sender, topic, ["a:old"], commit=True)
    transact(sender, topic, ["b:aborted"], commit=False)
    transact(sender, topic, ["a:new", "b:kept"], commit=True)
    transact(sender, topic, ["a:aborted", "c:aborted"], commit=False)
    wait_until(lambda: first_offset_left(kafka, topic) > 0, what="compaction")
    shop = make_shop(topic, client=protocol)

    with shop:
        shop.settle()
        assert sorted(shop.bodies) == ["a:new", "b:kept"]
        transact(sender, topic, ["d:aborted"], commit=False)
        wait_until(lambda: kafka.group_lag(shop.group, topic) == 0, what="the last marker to be passed")

    assert (shop.count(), shop.gap) == (2, "")


def test_an_open_transaction_holds_back_its_records_but_not_catching_up(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    send(kafka.servers, topic, ["plain"])
    sender = producer(kafka.servers, **{"transactional.id": topic})
    sender.init_transactions(60)
    sender.begin_transaction()
    sender.produce(topic, "pending")
    sender.flush(60)

    with make_shop(topic) as shop:
        shop.settle()
        assert shop.bodies == ["plain"]
        sender.commit_transaction(60)
        shop.settle(2)

    assert shop.bodies == ["plain", "pending"]


def test_a_topic_made_again_and_refilled_while_we_are_down_is_read_whole(kafka, make_shop):
    topic = kafka.create_topic(partitions=2)
    shop = make_shop(topic, start="latest")
    shop.drain()
    bodies = spread(kafka.servers, topic, "old", 3, partitions=2)
    shop.drain()
    make_again(kafka, topic, partitions=3)
    bodies += spread(kafka.servers, topic, "new", 8, partitions=3)

    shop.drain()

    assert sorted(shop.bodies) == sorted(bodies)
    assert f"Topic {topic} was deleted and made again" in shop.gap


def test_a_topic_made_again_and_refilled_under_a_live_trigger_is_read_whole(kafka, make_shop, protocol):
    topic = kafka.create_topic(partitions=1)
    old = send(kafka.servers, topic, ["old"], key="key")
    shop = make_shop(topic, client=protocol)
    gate = Gate(shop)

    with shop:
        # With the loop held, it never sees the topic missing, and its client reads on at the old offset.
        gate.reached()
        make_again(kafka, topic, partitions=1)
        new = send(kafka.servers, topic, numbered("new", 8), key="key")
        client = shop.intake._source._reader._consumer
        wait_until(lambda: client.get_watermark_offsets(TopicPartition(topic, 0), cached=True)[1] == 8)
        gate.open()
        shop.settle(9)

    assert shop.bodies == old + new


def test_a_deleted_topic_fails_the_binding_until_it_is_back(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    send(kafka.servers, topic, ["old"])

    with make_shop(topic) as shop:
        shop.settle(1)
        kafka.delete_topic(topic)
        wait_until(lambda: f"has no topic {topic}" in shop.failure())
        kafka.create_topic(topic, partitions=1)
        send(kafka.servers, topic, ["new"])
        shop.settle(2)

    assert shop.bodies == ["old", "new"]


def test_a_position_that_retention_overtook_resumes_at_the_earliest_and_reports_the_gap(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    first = send(kafka.servers, topic, numbered("first", 3), key="key")
    shop = make_shop(topic)
    shop.drain()
    second = send(kafka.servers, topic, numbered("second", 7), key="key")
    delete_records(kafka, topic, before=8)

    shop.drain()

    assert shop.bodies == first + second[5:]
    assert f"deleted offsets 3 to 7 of partition 0 of {topic}" in shop.gap


def test_retention_that_overtakes_a_live_trigger_is_reported_too(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    bodies = send(kafka.servers, topic, numbered("r", 10), key="key")
    shop = make_shop(topic)
    gate = Gate(shop, only_jobs=False)

    with shop:
        gate.reached()
        delete_records(kafka, topic, before=6)
        gate.open()
        shop.settle(4)

    assert shop.bodies == bodies[6:]
    assert f"deleted offsets 0 to 5 of partition 0 of {topic}" in shop.gap


@pytest.mark.thorough
def test_a_truncated_log_resumes_where_it_diverged(own_kafka, make_shop, tmp_path):
    kafka = own_kafka
    topic = kafka.create_topic(partitions=1)
    segment = kafka.folder / f"data/{topic}-0/{0:020}.log"
    kept = send(kafka.servers, topic, numbered("kept", 5), key="key")
    kept_bytes = segment.stat().st_size
    cut = send(kafka.servers, topic, numbered("cut", 5), key="key")
    live = make_shop(topic, servers=kafka.servers, client={"reconnect_backoff_max_ms": 500})
    down = make_shop(topic, servers=kafka.servers, store=f"sqlite:///{tmp_path}/down.db")
    down.drain()

    with live:
        live.settle(10)
        kafka.stop()
        assert f"Kafka at {kafka.servers} cannot be used" in live.failure()
        # As after a power cut: the end of the log never reached the disk.
        os.truncate(segment, kept_bytes)
        (kafka.folder / "data/.kafka_cleanshutdown").unlink()
        (kafka.folder / "data/recovery-point-offset-checkpoint").unlink()
        kafka.start()
        new = send(kafka.servers, topic, numbered("new", 8), key="key")
        live.settle(18)
    down.drain()

    for shop in live, down:
        assert shop.bodies == kept + cut + new
        assert f"lost offsets 5 to 9 of partition 0 of {topic}" in shop.gap
        assert kafka.committed_offsets(shop.group, topic) == {0: 13}


def test_a_log_cut_short_at_an_unknown_place_stops_the_binding_until_it_is_given_a_position(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    bodies = send(kafka.servers, topic, numbered("first", 3), key="key")
    shop = make_shop(topic)
    beyond_the_end = ConsumerGroupTopicPartitions(shop.group, [TopicPartition(topic, 0, 6)])
    kafka.admin.alter_consumer_group_offsets([beyond_the_end])[shop.group].result(60)
    with shop:
        assert f"truncated partition 0 of {topic} before the stored offset 6" in shop.failure()
    bodies += send(kafka.servers, topic, numbered("second", 7), key="key")

    with shop:
        assert "nexjob bindings seek" in shop.failure()
        assert shop.count() == 0
        chosen = shop.positions.load(topic)["0"].advance(json.encode(Bookmark(offset=2, first=2)))
        shop.app.store.put([shop.positions.swap(chosen)])
        shop.settle(8)

    assert shop.bodies == bodies[2:]
