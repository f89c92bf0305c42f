"""What the campaign's triggers run: the real sources, watched so that they can die at an exact point."""

import os
import signal

from chaos.app import FOLDER, SETTING, app, kafka
from chaos.fleet import AFTER_COMMIT, BEFORE_COMMIT, death_warrant
from chaos.messages import KIND_LIMITS, PUBLISHERS
from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_connectors.sqs import Sqs
from nexjob_core import Route
from nexjob_triggers.kafka import KafkaTrigger
from nexjob_triggers.rabbitmq import RabbitMQTrigger
from nexjob_triggers.sqs import SqsTrigger


class Watched:
    def __init__(self, source, broker):
        self._source = source
        self._broker = broker

    def __getattr__(self, name):
        return getattr(self._source, name)

    def receive(self, *limits):
        batch = self._receive(*limits)
        self._heed_warrant(BEFORE_COMMIT, batch)
        return batch

    def ack(self, batch):
        self._heed_warrant(AFTER_COMMIT, batch)
        self._ack(batch)

    def _receive(self, *limits):
        return self._source.receive(*limits)

    def _ack(self, batch):
        self._source.ack(batch)

    def _heed_warrant(self, point, batch):
        if not batch.deliveries:
            return
        try:
            death_warrant(FOLDER, self._broker, point).unlink()  # only one process can
        except FileNotFoundError:
            return
        self._die()

    def _die(self):
        os.kill(os.getpid(), signal.SIGKILL)


class AcksFirst(Watched):
    """The sabotage: it acknowledges each batch before that is stored."""

    def _receive(self, *limits):
        batch = self._source.receive(*limits)
        if batch.receipt is not None:
            self._source.ack(batch)
        return batch

    def _ack(self, batch):
        pass

    def _die(self):
        self._source.close()  # acknowledgments go in the background, and this waits for them
        super()._die()


def bind(broker, trigger, job=None, **options):
    watched, open_source = {None: Watched, "ack-first": AcksFirst}[SETTING["sabotage"]], trigger.open
    trigger.open = lambda context: watched(open_source(context), broker)
    route = Route(header="kind", jobs={kind: kind for kind in {*KIND_LIMITS, *PUBLISHERS}}, default="plain")
    app.bind(trigger, job or route, name=f"{broker}-{job}" if job else broker, **options)


rabbitmq = app.connector("rabbitmq", RabbitMQ(**SETTING["rabbitmq"]["connector"]))
sqs = app.connector("sqs", Sqs(**SETTING["sqs"]["connector"]))
bind("kafka", KafkaTrigger(kafka, SETTING["kafka"]["topic"], group=SETTING["kafka"]["group"]))
tenant = "tenant" if SETTING["has_tenants"] else None
for kind, topic in SETTING["kafka"]["topics"].items():
    bind(
        "kafka", KafkaTrigger(kafka, topic, group=f"{SETTING['kafka']['group']}-{kind}"), kind, tenant=tenant
    )
bind("rabbitmq", RabbitMQTrigger(rabbitmq, SETTING["rabbitmq"]["queue"], dedupe="message_id"), ordered="key")
bind("sqs", SqsTrigger(sqs, SETTING["sqs"]["queue"], wait_time=1, visibility_timeout=3))
