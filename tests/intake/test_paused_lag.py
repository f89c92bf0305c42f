"""A binding that starts while it is paused takes nothing, and still knows its lag."""

import aio_pika
import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_connectors.sqs import Sqs
from nexjob_core.admin.overview import overview
from nexjob_core.errors import BrokerError
from nexjob_core.intake import paused_lag
from nexjob_triggers.kafka import KafkaTrigger
from nexjob_triggers.rabbitmq import RabbitMQTrigger
from nexjob_triggers.sqs import SqsTrigger
from tests.intake.topics import Topics
from tests.kafka.harness import send
from tests.servers.sqs import SqsQueue, isolate_from_aws
from tests.servers.sqs_front import SqsFront
from tests.servers.waiting import wait_until
from tests.support import counts


@pytest.fixture
def app(make_app, tmp_path, monkeypatch):
    monkeypatch.setattr(paused_lag, "ASK_INTERVAL", 0)
    return make_app(f"sqlite:///{tmp_path}/jobs.db", heartbeat_interval=0.1)


@pytest.fixture
def on_kafka(app, kafka):
    topic = kafka.create_topic(partitions=2)
    send(kafka.servers, topic, ["x"] * 7)
    return KafkaTrigger(app.connector("broker", Kafka(kafka.servers)), topic)


@pytest.fixture
def on_rabbitmq(app, rabbitmq):
    queue = rabbitmq.create_queue("classic")
    rabbitmq.publish(queue, [aio_pika.Message(b"x") for _ in range(7)])
    return RabbitMQTrigger(app.connector("broker", RabbitMQ(rabbitmq.url)), queue)


@pytest.fixture
def on_sqs(app, sqs, monkeypatch):
    isolate_from_aws(monkeypatch)
    queue = SqsQueue(sqs)
    queue.send(range(7))
    with SqsFront(sqs) as front:
        yield SqsTrigger(app.connector("broker", Sqs(**front.connector)), queue.name)


def paused(app, trigger):
    app.bind(trigger, "record", name="orders")
    app.pause_binding("orders")
    return app


def wait_for_lag(app, lag, triggers=1):
    def shown():
        return [(each.state, each.triggers, each.lag) for each in overview(app.store, "shop", {}).bindings]

    wait_until(lambda: shown() == [("paused", triggers, lag)], what=f"a lag of {lag}")


@pytest.mark.parametrize("broker", ["kafka", "rabbitmq", "sqs"])
def test_it_asks_the_broker(app, broker, request):
    with paused(app, request.getfixturevalue(f"on_{broker}")).running():
        wait_for_lag(app, 7)
        (binding,) = overview(app.store, "shop", {}).bindings
    assert binding.reason.endswith("Run: nexjob bindings resume orders")
    assert counts(app) == {}


@pytest.mark.parametrize(("reads_a_share", "lag"), [(False, 7), (True, 14)])
def test_two_triggers_count_a_message_once(app, reads_a_share, lag):
    trigger, asked = Topics(app, "orders"), []
    trigger.lag, trigger.reads_a_share = lambda context: asked.append(context) or 7, reads_a_share
    with paused(app, trigger).running(workers=False), app.running(workers=False):
        wait_until(lambda: len(asked) > 3, what="both to have had an answer")
        wait_for_lag(app, lag, triggers=2)


def test_while_the_broker_is_down_it_stays_paused_and_shows_no_old_figure(app):
    def refuse(_):
        raise BrokerError("The broker is down.")

    trigger = Topics(app, "orders")
    trigger.lag = lambda _: 7
    with paused(app, trigger).running(workers=False):
        wait_for_lag(app, 7)
        trigger.lag = refuse
        wait_for_lag(app, None)
