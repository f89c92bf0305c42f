"""Others that use the same topic or group: a copy of the database, another share, and a mirror cluster."""

import sqlite3
from contextlib import closing, suppress

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from nexjob_connectors.kafka import Kafka
from nexjob_triggers.kafka import survey
from nexjob_triggers.kafka.cluster import Cluster, Unanswered
from tests.kafka.harness import PROTOCOLS, members, numbered, send, spread
from tests.servers.waiting import wait_until


@pytest.fixture(autouse=True)
def frequent_surveys(monkeypatch):
    monkeypatch.setattr(survey, "INTERVAL", 0.2)
    monkeypatch.setattr(survey, "RIVALS_INTERVAL", 0.5)


def test_a_copy_of_the_database_is_reported_with_its_lag_until_its_id_is_renewed(
    kafka, make_shop, project, tmp_path
):
    topic, options = kafka.create_topic(), {"group": None, "client": PROTOCOLS["classic"]}
    production = make_shop(topic, **options)
    production.drain()
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as original:
        original.execute("vacuum into ?", [str(tmp_path / "copy.db")])
    copy = make_shop(topic, store=f"sqlite:///{tmp_path}/copy.db", **options)

    with production:
        with copy:
            group = f"shop.{production.app.store.info().id}"
            wait_until(lambda: list(members(kafka, group).values()) == [2, 2])
            bodies = spread(kafka.servers, topic, "r", 25)
            wait_until(lambda: len(production.bodies) == 50 == production.intake.state.lag)
            assert "a member that this store does not know, at 127.0.0.1" in production.failure()
        project.write('app = App("shop")', f"sqlite:///{tmp_path}/copy.db")
        assert "Restart its triggers" in project.run("bindings", "renew-id", "shop:app").stdout
        with copy:
            production.settle(100)
            copy.settle(100)

    assert sorted(production.bodies) == sorted(copy.bodies) == sorted(bodies)


def test_members_that_share_a_store_know_each_other(kafka, make_shop, protocol, monkeypatch):
    topic, looks, find = kafka.create_topic(), [], survey.other_holders
    monkeypatch.setattr(survey, "other_holders", lambda *given: looks.append(found := find(*given)) or found)
    with make_shop(topic, client=protocol) as one, make_shop(topic, client=protocol, group=one.group):
        wait_until(lambda: any(len(found) == 2 and all(it.is_known for it in found) for found in looks))


def test_shares_that_leave_a_partition_out_or_take_one_twice_are_reported(kafka, make_shop, tmp_path):
    topic = kafka.create_topic()
    one = make_shop(topic, partitions=[0, 1])
    other = make_shop(topic, partitions=[1, 2], group=one.group, store=f"sqlite:///{tmp_path}/other.db")
    with one:
        one.settle()
        wait_until(lambda: len(kafka.committed_offsets(one.group, topic)) == 2)
        with other:
            faults = (
                f"No deployment in group {one.group} reads partition 3 of {topic}. "
                "Check each trigger's partitions. "
                f"A deployment with another store also reads partition 1 of {topic}, so each record makes "
                "a job in both stores. Give each partition to only one trigger."
            )
            wait_until(lambda: one.intake.state.reason == faults)

    binding = one.app.bindings[topic]
    assert binding.trigger.check(binding.context(one.app.store)).endswith(faults)


def test_a_mirror_cluster_is_read_from_its_groups_offset_or_not_at_all(kafka, own_kafka, make_shop):
    mirror, topic, bodies = own_kafka, kafka.create_topic(partitions=1), numbered("r", 10)
    mirror.create_topic(topic, partitions=1)
    send(kafka.servers, topic, bodies[:6], key="key")
    send(mirror.servers, topic, bodies, key="key")
    before = make_shop(topic)
    before.drain()

    with make_shop(topic, servers=mirror.servers, group=before.group) as after:
        assert f"this is cluster {mirror.cluster_id}. Group {before.group} has no offset" in after.failure()
        synced = ConsumerGroupTopicPartitions(before.group, [TopicPartition(topic, 0, 6)])
        wait_until(
            lambda: not mirror.admin.alter_consumer_group_offsets([synced])[before.group].exception(60)
        )
        after.settle(4)

    assert before.bodies + after.bodies == bodies
    assert "has offset 6 here, and reading goes on from that" in after.gap


def test_a_coordinator_that_answers_late_does_not_abort_the_process(kafka, monkeypatch):
    monkeypatch.setattr("nexjob_triggers.kafka.cluster.TIMEOUT", 0.3)
    with kafka.proxy() as proxy:
        proxy.hold()
        staying, leaving = (Cluster(Kafka(kafka.proxied_servers), "nobody") for _ in range(2))
        for cluster in staying, staying, leaving:
            with pytest.raises(Unanswered):
                cluster.group(newer_than=0)
        leaving.close()
        with monkeypatch.context() as patch:
            patch.setattr("nexjob_triggers.kafka.descriptions.ABANDON_AFTER", 0)
            with pytest.raises(Unanswered):
                staying.group(newer_than=0)
        proxy.restore()

        def described():
            with suppress(Unanswered):
                return staying.group(newer_than=0)

        assert wait_until(described).members == []
        staying.close()
