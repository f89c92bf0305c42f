"""A quorum queue drops a message after 20 deliveries, and each subscription that fails spends one."""

import secrets

import pytest
from aio_pika import Message

from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_core.errors import BrokerError
from nexjob_triggers.rabbitmq import source
from tests.servers.proxy import Proxy
from tests.servers.rabbitmq import StrictAboutPassiveDeclares
from tests.servers.waiting import wait_until
from tests.triggers.rabbitmq.test_consuming import numbered, numbers, opened, wait_for_depth
from tests.triggers.rabbitmq.test_settings import check


@pytest.fixture
def strict(rabbitmq, monkeypatch):
    """Makes a connector to a broker like 4.2.6, for a user with those permissions."""
    monkeypatch.setattr(source, "SILENCE", 0.3)
    with StrictAboutPassiveDeclares(rabbitmq.url) as proxy:
        yield lambda **rights: RabbitMQ(proxy.url, username=rabbitmq.add_user("pw", **rights), password="pw")


@pytest.mark.parametrize("ordered", [False, "customer"])
def test_the_documented_rights_are_enough_where_counting_needs_more(shop, rabbitmq, strict, ordered, caplog):
    queue = rabbitmq.create_queue(delivery_limit=1)
    rabbitmq.publish(queue, numbered(range(200)))
    connector = strict(read=f"^{queue}$", configure=f"^{queue}.nexjob-lock$" if ordered else "^$")
    shop.bind(queue, connector=connector, ordered=ordered, prefetch=50)
    with shop.app.running() as runtime:
        assert sorted(numbers(shop.bodies(200))) == list(range(200))
        wait_until(lambda: runtime.intakes[0].state.caught_up)
        assert runtime.intakes[0].state.lag is None
    assert not any(message.redelivered for message in shop.seen)
    assert rabbitmq.depth(queue) == (0, 0)
    assert caplog.text.count("with configure on it") == 1


def test_without_counts_a_full_prefetch_or_a_pause_is_not_taken_for_an_empty_queue(shop, rabbitmq, strict):
    queue = rabbitmq.create_queue()
    rabbitmq.publish(queue, numbered(range(15)))
    binding = shop.bind(queue, connector=strict(read=f"^{queue}$"), prefetch=10)
    with opened(shop, binding) as consumer:

        def assert_behind_through_a_silence():
            for _ in range(4):
                assert not consumer.receive(10, 10**6, source.SILENCE).deliveries
                assert not consumer.status().caught_up

        batches = [consumer.receive(1, 10**6, 60) for _ in range(10)]
        assert_behind_through_a_silence()
        consumer.pause()
        consumer.ack(batches[-1])
        assert_behind_through_a_silence()
        wait_for_depth(rabbitmq, queue, 5, 0)


def test_a_check_that_may_not_count_still_finds_a_missing_queue_or_permission(shop, rabbitmq, strict):
    queue, forbidden = rabbitmq.create_queue(), rabbitmq.create_queue("classic")
    rabbitmq.publish(queue, numbered([1]))
    connector = strict(read=f"^({queue}|missing|amq.direct)$", write=f"^{queue}$")
    binding = shop.bind(queue, connector=connector, exchange="amq.direct", routing_keys=queue)
    assert check(shop, binding).startswith("the queue exists; RabbitMQ 4.2.6")
    for name, words in [("missing", "no queue 'missing'"), (forbidden, "read access to queue")]:
        with pytest.raises(BrokerError, match=words):
            check(shop, shop.bind(name))
    with opened(shop, binding) as consumer:
        (delivery,) = consumer.receive(1, 10**6, 60).deliveries
    assert not delivery.coordinates["redelivered"]


def test_a_link_that_breaks_at_each_first_message_is_soon_left_alone(shop, rabbitmq):
    queue = rabbitmq.create_queue()
    # Long enough to come in a later read than the answer to the subscription.
    rabbitmq.publish(queue, [Message(bytes(200_000) + b"breaks the link")])
    with Proxy(rabbitmq.url) as proxy:
        drops = [proxy.drop_reply_with(b"breaks the link") for _ in range(60)]
        shop.bind(queue, connector=RabbitMQ(proxy.url))
        with shop.app.running():
            shop.wait_for("failing", "the messages' delivery limit")
    assert sum(each.is_set() for each in drops) < 10
    wait_for_depth(rabbitmq, queue, 1, 0)


def test_a_queue_that_it_declares_outlasts_many_crashes(shop, rabbitmq):
    queue = f"queue-{secrets.token_hex(6)}"
    binding = shop.bind(queue, declare="quorum")
    with opened(shop, binding):
        rabbitmq.publish(queue, numbered([1]))
    for _ in range(22):
        with opened(shop, binding) as consumer:
            assert consumer.receive(1, 10**6, 30).deliveries


@pytest.mark.parametrize(
    ("exists", "arguments"),
    [(True, {}), (False, {"delivery_limit": 3}), (False, {"dead_letter_exchange": "x"})],
)
def test_an_existing_queue_and_the_users_own_rule_are_left_alone(shop, rabbitmq, exists, arguments):
    queue = rabbitmq.create_queue() if exists else f"queue-{secrets.token_hex(6)}"
    declared = {f"x-{name.replace('_', '-')}": value for name, value in arguments.items()}
    with opened(shop, shop.bind(queue, declare="quorum", arguments=declared)) as consumer:
        rabbitmq.create_queue("quorum", queue, **arguments)  # refused unless it is the same
        rabbitmq.publish(queue, numbered([1]))
        assert consumer.receive(1, 10**6, 60).deliveries


def test_a_stream_is_refused(shop, rabbitmq):
    queue = rabbitmq.create_queue("stream")
    with pytest.raises(BrokerError, match="is a stream"):
        opened(shop, shop.bind(queue))
    rabbitmq.delete_queue(queue)
