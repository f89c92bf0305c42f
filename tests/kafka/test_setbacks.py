"""A topic that cannot be read is named in the status, and stops no other topic of its binding."""

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import (
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)
from msgspec import json

from nexjob_core.errors import BrokerError
from nexjob_triggers.kafka import survey
from nexjob_triggers.kafka.cursor import Bookmark
from nexjob_triggers.kafka.setbacks import summary
from tests.kafka.harness import members, send, survey_often
from tests.kafka.test_connecting import allow, login, strict_kafka  # noqa: F401
from tests.servers.waiting import wait_until


@pytest.fixture(autouse=True)
def frequent_surveys(monkeypatch):
    survey_often(monkeypatch)


def fails_with(shop, *phrases):
    wait_until(lambda: all(phrase in shop.failure() for phrase in phrases), what=f"a failure with {phrases}")


def store_bookmark(shop, topic, bookmark):
    shop.app.store.put([shop.positions.swap(shop.positions.load(topic)["0"].advance(json.encode(bookmark)))])


def revoke(kafka, topic):
    anyone = None, None, AclOperation.ANY, AclPermissionType.ANY
    rules = AclBindingFilter(ResourceType.TOPIC, topic, ResourcePatternType.LITERAL, *anyone)
    kafka.admin.delete_acls([rules])[rules].result(60)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"partitions": [0]}, marks=pytest.mark.thorough)], ids=["group", "share"]
)
def test_a_missing_or_deleted_topic_of_a_list_stops_no_other(kafka, make_shop, options):
    kept, deleted = kafka.create_topic(partitions=1), kafka.create_topic(partitions=1)
    missing = f"missing-{kept}"
    send(kafka.servers, deleted, ["1"])

    with make_shop([missing, deleted, kept], **options) as shop:
        fails_with(shop, f"has no topic {missing}")
        source = shop.intake._source
        wait_until(lambda: shop.bodies)
        kafka.delete_topic(deleted)
        fails_with(shop, f"has no topic {missing}", f"has no topic {deleted}")
        send(kafka.servers, kept, ["2"])
        wait_until(lambda: len(shop.bodies) == 2)
        send(kafka.servers, kafka.create_topic(missing, partitions=1), ["3"])
        send(kafka.servers, kafka.create_topic(deleted, partitions=1), ["4"])
        shop.settle(4)
        assert shop.intake._source is source

    assert sorted(shop.bodies) == list("1234")


def test_a_stranded_topic_and_one_of_another_cluster_wait_alone_for_a_seek(kafka, make_shop):
    topics = stranded, foreign, kept = [kafka.create_topic(partitions=1) for _ in range(3)]
    shop = make_shop(topics)
    binding = shop.app.bindings[",".join(topics)]
    context = binding.context(shop.app.store)
    [position] = binding.trigger.locate(context, foreign, "earliest")
    shop.app.store.put([shop.positions.swap(position)])
    store_bookmark(shop, foreign, Bookmark(0, 0, cluster_id="elsewhere"))
    beyond_the_end = ConsumerGroupTopicPartitions(shop.group, [TopicPartition(stranded, 0, 6)])
    kafka.admin.alter_consumer_group_offsets([beyond_the_end])[shop.group].result(60)
    send(kafka.servers, stranded, ["stranded"])
    send(kafka.servers, foreign, ["foreign"])

    with shop:
        fails_with(shop, f"truncated partition 0 of {stranded}", f"of {foreign} belongs to cluster elsewhere")
        send(kafka.servers, kept, ["kept"])
        assert wait_until(lambda: shop.bodies) == ["kept"]
        with pytest.raises(BrokerError, match=f"of {foreign} belongs to cluster elsewhere"):
            binding.trigger.check(context)
        for topic in stranded, foreign:
            store_bookmark(shop, topic, Bookmark(0, 0))
        shop.settle(3)

    assert sorted(shop.bodies) == ["foreign", "kept", "stranded"]


@pytest.mark.thorough
def test_a_member_that_holds_a_stranded_partition_is_no_stranger(kafka, make_shop, protocol, monkeypatch):
    topics, looks, find = [kafka.create_topic(partitions=2) for _ in range(2)], [], survey.other_holders
    monkeypatch.setattr(survey, "other_holders", lambda *given: looks.append(found := find(*given)) or found)
    one = make_shop(topics, client=protocol)
    one.drain()
    store_bookmark(one, topics[0], Bookmark(5, 0, stranded=True))

    with one, make_shop(topics, client=protocol, group=one.group):
        wait_until(lambda: list(members(kafka, one.group).values()) == [2, 2])
        wait_until(lambda: any(it.is_known and it.bookmark.stranded for found in looks for it in found))


@pytest.mark.thorough
@pytest.mark.parametrize("by_pattern", [False, True], ids=["list", "pattern"])
def test_a_forbidden_topic_stops_no_other(strict_kafka, make_shop, protocol, by_pattern):  # noqa: F811
    kafka = strict_kafka
    topics = kept, forbidden = [kafka.create_topic(partitions=1) for _ in range(2)]
    chosen = {"topics": None, "pattern": "|".join(topics)} if by_pattern else {"topics": topics}
    shop = make_shop(**chosen, servers=kafka.sasl_servers, client=login(kafka, **protocol))
    allow(kafka, AclOperation.READ, ResourceType.GROUP, shop.group)
    allow(kafka, AclOperation.READ, ResourceType.TOPIC, kept)
    allow(kafka, AclOperation.DESCRIBE, ResourceType.TOPIC, forbidden)

    def only_kept_is_read_until_allowed(number):
        fails_with(shop, f"denies access to topic {forbidden}")
        send(kafka.servers, forbidden, [f"forbidden-{number}"])
        send(kafka.servers, kept, [f"kept-{number}"])
        wait_until(lambda: f"kept-{number}" in shop.bodies)
        allow(kafka, AclOperation.READ, ResourceType.TOPIC, forbidden)
        shop.settle(2 * number)

    with shop:
        source = wait_until(lambda: shop.intake._source)
        only_kept_is_read_until_allowed(1)
        revoke(kafka, forbidden)
        only_kept_is_read_until_allowed(2)
        assert shop.intake._source is source

    assert shop.bodies == ["kept-1", "forbidden-1", "kept-2", "forbidden-2"]


def test_the_status_stays_short_however_many_topics_fail():
    text = summary({f"t{n:03}": f"No t{n:03}." for n in range(500)})
    assert text.startswith("No t000. No t001. Also not read: t002, t003,")
    assert text.endswith("t021 and 478 more.")
