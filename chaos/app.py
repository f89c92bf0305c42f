"""The jobs that the campaign's workers run. Each does what its message says, and journals it."""

import asyncio
import functools
import json
import logging
import os
import time
from contextlib import contextmanager
from pathlib import Path

from chaos.fleet import SHUTDOWN_TIMEOUT
from chaos.journal import Journal
from chaos.messages import ALWAYS, CAP, RATE, Message
from nexjob_connectors.kafka import Kafka
from nexjob_core import App, Batch, Retry, Throttle, current_batch, current_job

SETTING = json.loads(os.environ["CHAOS_SETTING"])
FOLDER = Path(SETTING["folder"])

log = logging.getLogger("chaos")


class Flaky(Exception):
    pass


class Hopeless(Exception):
    pass


app = App(
    "chaos",
    heartbeat_interval=0.5,
    heartbeat_timeout=SETTING["heartbeat_timeout"],
    shutdown_timeout=SHUTDOWN_TIMEOUT,
)
kafka = app.connector("kafka", Kafka(**SETTING["kafka"]["connector"]))
onward = kafka.topic(SETTING["kafka"]["onward"])
# Enough attempts that no run of bad luck fails a job for good.
job = functools.partial(app.job, retry=Retry(attempts=100, backoff=0.05, never_on=[Hopeless]))

journal = Journal(FOLDER, entries=3 * SETTING["messages"] + 100_000)
failed_in_a_batch = set()


@contextmanager
def running(body):
    """Fails after the handler's work, so that there is something to roll back."""
    message = Message.parse(body)
    with journal.run(message.number):
        if message.number % 3 == 0:
            log.info("Running message %d.", message.number)
        yield message
        if message.failures == ALWAYS:
            raise Hopeless(message.number)
        if message.failures and current_job().attempt <= message.failures:
            raise Flaky(message.number)


def work(body: str):
    with running(body) as message:
        if message.milliseconds:
            time.sleep(message.milliseconds / 1000)


async def awork(body: str):
    with running(body) as message:
        if message.milliseconds:
            await asyncio.sleep(message.milliseconds / 1000)


each_tenant = Throttle("each", rate=200, per_tenant=True) if SETTING["has_tenants"] else None
job(work, name="plain", throttle=each_tenant)
job(awork, name="async")
job(work, name="capped", throttle=Throttle("cap", concurrency=CAP))
job(awork, name="paced", throttle=Throttle("rate", rate=RATE))


@job
def transaction(body: str):
    with running(body) as message:
        current_job().transaction().execute(SETTING["add_to_ledger"], [message.number])
        current_job().publish(onward, body)
        time.sleep(message.milliseconds / 1000)


@job
async def atransaction(body: str):
    with running(body) as message:
        connection = await current_job().atransaction()
        await connection.execute(SETTING["add_to_ledger"], [message.number])
        current_job().publish(onward, body)
        await asyncio.sleep(message.milliseconds / 1000)


@job
def publish(body: str):
    with running(body) as message:
        current_job().publish(onward, body)
        time.sleep(message.milliseconds / 1000)


@job
async def apublish(body: str):
    with running(body) as message:
        current_job().publish(onward, body)
        await asyncio.sleep(message.milliseconds / 1000)


@job(batch=Batch(size=20, wait=0.02))
def batch(bodies: list[str]):
    rows, stopped_keys = [], set()
    for index, message in enumerate(map(Message.parse, bodies)):
        if message.key in stopped_keys:
            continue
        try:
            with journal.run(message.number):
                _fail_item(message)
        except (Flaky, Hopeless) as error:
            current_batch().fail(index, error)
            stopped_keys.add(message.key)
        else:
            rows.append([message.number])
    if SETTING["add_to_ledger"]:
        current_batch().transaction().cursor().executemany(SETTING["add_to_ledger"], rows)


def _fail_item(message):
    """A batch does not tell each item's attempt, so a flaky one fails once in each process."""
    if message.failures == ALWAYS:
        raise Hopeless(message.number)
    if message.failures and message.number not in failed_in_a_batch:
        failed_in_a_batch.add(message.number)
        raise Flaky(message.number)
