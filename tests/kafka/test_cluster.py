"""Three brokers, of which one is dead, out of reach or slow."""

from contextlib import closing
from itertools import count

import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core.brokers import SENT
from nexjob_core.errors import BrokerError
from nexjob_triggers.kafka import KafkaTrigger
from tests.connectors.contract import sent
from tests.kafka.harness import outgoing, read, send
from tests.servers.waiting import wait_until

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(400)]

FAULTS = {
    "refused": lambda proxy: (proxy.refuse(), proxy.cut()),
    "silent": lambda proxy: proxy.hold(),
    "slow": lambda proxy: proxy.delay(5),
}


class Traffic:
    """Numbered records with a key for each partition, sent straight to the brokers."""

    def __init__(self, cluster, topic):
        self._servers, self._topic, self._numbers = cluster.servers, topic, count()
        self.sent = []

    def send(self, *partitions):
        records = [
            {"value": f"{partition}-{next(self._numbers)}", "key": str(partition), "partition": partition}
            for partition in partitions * 5
        ]
        self.sent += [record["value"] for record in send(self._servers, self._topic, records)]

    def wait_for(self, shop, *partitions):
        """Until those partitions' records have run. Each must have run once, and in order."""
        for prefix in map(str, partitions):
            wanted = [body for body in self.sent if body[0] == prefix]
            wait_until(lambda last=wanted[-1]: last in shop.bodies, 120, f"the records of partition {prefix}")
            assert [body for body in shop.bodies if body[0] == prefix] == wanted


def brokers_for_a_fault(cluster, name):
    """One to strike, and the others. With the group's coordinator out of reach, no consumer could join."""
    group = cluster.admin.describe_consumer_groups([name])[name].result(60)
    struck, *others = sorted(cluster.nodes, key=lambda id: id == group.coordinator.id)
    return struck, *others


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broker_out_of_reach_holds_up_only_its_own_partitions(kafka_cluster, make_shop, fault):
    cluster = kafka_cluster
    struck, one, other = brokers_for_a_fault(cluster, fault)
    topic = cluster.create_led_topic([struck, one, other], [one, other, struck], [other, struck, one])
    traffic, shop = Traffic(cluster, topic), make_shop(topic, servers=cluster.proxied_servers, group=fault)
    with cluster.proxy() as proxies:
        with shop:
            traffic.send(0, 1, 2)
            traffic.wait_for(shop, 0, 1, 2)
            FAULTS[fault](proxies[struck])
            for _ in range(5):
                traffic.send(0, 1, 2)
                traffic.wait_for(shop, 1, 2)
        with shop:
            traffic.send(0, 1, 2)
            traffic.wait_for(shop, 1, 2)
            if fault != "slow":
                assert f"partition 0 of {topic}. Check that its leader, broker {struck}," in shop.failure()
            proxies[struck].restore()
            traffic.wait_for(shop, 0, 1, 2)
            shop.settle()


def test_a_killed_leader_loses_nothing_and_a_partition_with_no_leader_holds_up_no_other(
    kafka_cluster, make_shop, tmp_path
):
    cluster = kafka_cluster
    struck, one, other = brokers_for_a_fault(cluster, "killed")
    replicated = cluster.create_led_topic([struck, one, other], [one, other, struck])
    topic = cluster.create_led_topic([struck], [one], [other])
    kept, traffic = Traffic(cluster, replicated), Traffic(cluster, topic)
    shop = make_shop(replicated, servers=cluster.servers, group="killed")
    late = make_shop(topic, servers=cluster.servers, start="latest", store=f"sqlite:///{tmp_path}/late.db")
    with shop:
        kept.send(0, 1)
        traffic.send(0, 1, 2)
        kept.wait_for(shop, 0, 1)
        cluster.nodes[struck].crash()
        try:
            wait_until(lambda: cluster.leaders(topic)[0] == -1, what="the broker to be missed")
            kept.send(0, 1)
            kept.wait_for(shop, 0, 1)
            late.start()
            assert f"partition 0 of {topic}. It has no leader." in late.failure()
            earlier = len(traffic.sent)
            traffic.send(1, 2)
            wait_until(lambda: len(late.bodies) == 10)
            trigger = KafkaTrigger(Kafka(cluster.servers), topic)
            with pytest.raises(BrokerError, match=r"It has no leader\. Nothing was moved"):
                trigger.locate(late.app.bindings[topic].context(late.app.store), topic, "latest")
        finally:
            cluster.nodes[struck].start()
        traffic.send(0, 1, 2)
        late.settle(25)

    assert sorted(late.bodies) == sorted(traffic.sent[earlier:])
    cluster.wait_until_in_sync()


def test_publishing_through_a_killed_leader_keeps_each_keys_order(kafka_cluster):
    cluster = kafka_cluster
    topic = cluster.create_led_topic([1, 2, 3], [2, 3, 1], [3, 1, 2])
    items = [outgoing(b"%d" % n, b"%d" % (n % 20)) for n in range(2000)]
    with closing(Kafka(cluster.servers).publisher()) as publisher:
        assert sent(publisher, topic, items[:1000]) == [SENT] * 1000
        cluster.nodes[1].crash()
        try:
            wait_until(lambda: sent(publisher, topic, items[1000:]) == [SENT] * 1000, 120)
        finally:
            cluster.nodes[1].start()
    cluster.wait_until_in_sync()

    first_arrivals = dict.fromkeys(int(record.value()) for record in read(cluster, topic))
    for key in range(20):
        assert [n for n in first_arrivals if n % 20 == key] == list(range(key, 2000, 20))
