"""What every trigger must do, shown through its real client, real processes and a bindings file.

A broker's test module subclasses TriggerContract and gives it a fixture `channel`.
"""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby

import pytest

from nexjob_core.fleet.processes import live_processes
from tests.servers.proxy import Proxy
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

TEXT_BODIES = [b'"hello"', b"cGFy", b' <order id="1"/> ', b"a,b\r\n1,2\r\n", "\ufeffé €".encode()]

SHOP = """
import json

app = App("shop")

@app.job
def record(message: Message):
    headers = [[name, it.decode() if isinstance(it, bytes) else it] for name, it in message.headers]
    body = None if message.body is None else message.body.hex()
    note(json.dumps({"body": body, "headers": headers, "source": message.source}, default=str))
"""

# A trigger that dies in the moment between its first commit of jobs and the acknowledgment.
DOOMED = """
import os, signal
from nexjob_core.cli import main
from nexjob_core.store.postgres import PostgresStore

enqueue = PostgresStore.enqueue

def enqueue_and_die(self, jobs, puts=()):
    stored = enqueue(self, jobs, puts)
    if jobs:
        os.kill(os.getpid(), signal.SIGKILL)
    return stored

PostgresStore.enqueue = enqueue_and_die
main()
"""


@dataclass
class Sent:
    body: bytes | None
    key: str = "key"
    headers: dict[str, str] = field(default_factory=dict)


class Channel:
    """A new, empty topic or queue that keeps each key's order, and whose redeliveries can be recognised."""

    source: str
    """Its name, which is also the binding's."""
    connector: dict
    """The table [connectors.broker]."""
    binding: dict
    """Its keys in [[bindings]]."""
    environment: dict = {}  # noqa: RUF012
    bodies = (*TEXT_BODIES, b"", b"\0\xc3\x28")
    """Those that the broker can carry."""
    has_headers = True
    keep_alive_time = 1
    """Seconds, as few as the broker allows, after which it would redeliver or evict, if not renewed."""

    def send(self, messages):
        """Publishes in order with the vendor's own client, and returns once the broker has them all."""
        raise NotImplementedError

    def is_settled(self):
        """Whether all that was sent has been acknowledged: the queue is empty, or the lag is zero."""
        raise NotImplementedError

    def dead_lettered(self):
        """How many messages the broker gave up on. It should do so after very few deliveries."""
        return 0

    def restart_broker(self):
        """Ends every connection by a real stop and start. What was acknowledged need not survive."""
        raise NotImplementedError

    def wrong_credentials(self):
        """A connector's table with which the broker refuses us, and the secret in it."""
        raise NotImplementedError

    def missing(self):
        """The binding's keys for a source that does not exist, and that source's name."""
        raise NotImplementedError

    def sent_body(self, received):
        """What was sent, from the body that the job got."""
        return received


class Shop:
    """A project with a bindings file for the channel."""

    def __init__(self, project, channel, store_url):
        self.project = project
        self.channel = channel
        self.app = project.write(SHOP, store_url)
        project.environment |= channel.environment
        self.write()

    def write(self, connector=None, binding=None, **settings):
        text = bindings_file(
            connector or self.channel.connector, (binding or self.channel.binding) | settings
        )
        (self.project.folder / "nexjob.toml").write_text(text)

    def start(self, command="run", *options, **environment):
        return self.project.start(command, "nexjob.toml", *options, **environment)

    def run(self, *command, options=(), **keywords):
        return self.project.run(*command, "nexjob.toml", *options, **keywords)

    def drain(self):
        self.run("run", options=["--drain"])

    def send_numbers(self, numbers):
        self.channel.send([Sent(b"%d" % n, key=f"key-{n % 5}") for n in numbers])

    def received(self):
        found = [json.loads(note) for note in self.project.notes()]
        for message in found:
            body = message["body"]
            message["body"] = self.channel.sent_body(None if body is None else bytes.fromhex(body))
        return found

    def assert_ran_in_key_order(self, count):
        """Each number became one job. A job may have run twice in a row, if its result was cut off."""
        wait_for_counts(self.app, timeout=120, succeeded=count)
        wait_until(self.channel.is_settled, 120, what="the acknowledgments")
        by_key = defaultdict(list)
        for message in self.received():
            by_key[int(message["body"]) % 5].append(int(message["body"]))
        ran = {key: [n for n, _ in groupby(numbers)] for key, numbers in by_key.items()}
        assert ran == {key: list(range(key, count, 5)) for key in range(5)}
        assert (counts(self.app), self.channel.dead_lettered()) == ({"succeeded": count}, 0)

    def wait_for_phase(self, phase, process):
        def state():
            found = [p for p in live_processes(self.app.store, "shop").values() if p.pid == process.pid]
            return next((each for p in found for each in p.bindings if each.phase == phase), None)

        return wait_until(state, 90, what=f"the binding to be {phase}")


def bindings_file(connector, binding):
    tables = {
        "": {"app": "shop", "module": "shop", "heartbeat_interval": 0.5, "heartbeat_timeout": 6},
        "[connectors.broker]": connector,
        "[[bindings]]": {"connector": "broker", "job": "record", **binding},
    }
    return "\n".join(line for header, table in tables.items() for line in (header, *_assignments(table)))


def _assignments(table):
    return [f"{json.dumps(key)} = {_toml(value)}" for key, value in table.items()]


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(_assignments(value)) + "}"
    return json.dumps(value, default=str, ensure_ascii=False)


class TriggerContract:
    @pytest.fixture
    def shop(self, project, channel, postgres_url):
        return Shop(project, channel, postgres_url)

    def test_the_doctor_takes_nothing_and_then_bodies_and_headers_arrive_verbatim(self, shop, channel):
        headers = {"type": "order é", "traceparent": "00-abc-def-01"} if channel.has_headers else {}
        channel.send([Sent(body, headers=headers) for body in channel.bodies])
        assert "The set-up is sound." in shop.run("doctor", options=["--setup-only"]).stdout
        shop.drain()
        received = shop.received()
        assert [message["body"] for message in received] == list(channel.bodies)
        for message in received:
            assert message["source"] == channel.source
            assert headers.items() <= dict(message["headers"]).items()
        wait_until(channel.is_settled, what="the acknowledgments")

    def test_equal_messages_are_two_jobs(self, shop, channel):
        channel.send([Sent(b"same"), Sent(b"same")])
        shop.drain()
        assert [message["body"] for message in shop.received()] == [b"same", b"same"]

    def test_two_triggers_keep_each_keys_order_and_sigterm_loses_nothing(self, shop):
        shop.start("worker")
        first = shop.start("trigger")
        shop.wait_for_phase("receiving", first)
        second = shop.start("trigger")
        shop.send_numbers(range(100))
        second.wait_for_output("Running shop")
        shop.send_numbers(range(100, 200))
        assert first.stop() == 0
        shop.send_numbers(range(200, 300))
        shop.assert_ran_in_key_order(300)
        assert second.stop() == 0
        assert "Traceback" not in first.output() + second.output()

    def test_a_kill_between_commit_and_ack_makes_no_second_job_though_the_first_has_finished(self, shop):
        shop.send_numbers(range(20))
        assert shop.project.python(DOOMED, "trigger", "nexjob.toml").wait(90) == -9
        shop.run("worker", options=["--drain"])
        assert list(counts(shop.app)) == ["succeeded"]
        shop.start()
        shop.assert_ran_in_key_order(20)

    def test_a_long_database_outage_skips_nothing_and_spends_no_deliveries(self, shop, channel, postgres_url):
        with Proxy(postgres_url) as proxy:
            process = shop.start(NEXJOB_STORE=proxy.url)
            shop.send_numbers(range(10))
            wait_for_counts(shop.app, succeeded=10)
            proxy.refuse()
            proxy.cut()
            shop.send_numbers(range(10, 40))
            process.wait_for_output("Storing for")
            time.sleep(4 * channel.keep_alive_time)  # the outage itself
            proxy.restore()
            shop.assert_ran_in_key_order(40)

    @pytest.mark.thorough
    def test_it_consumes_again_unaided_after_the_broker_restarts(self, shop, channel):
        process = shop.start()
        shop.send_numbers(range(10))
        shop.assert_ran_in_key_order(10)
        channel.restart_broker()
        shop.send_numbers(range(10, 30))
        shop.assert_ran_in_key_order(30)
        shop.wait_for_phase("receiving", process)

    def test_it_takes_no_more_over_its_backlog_or_when_paused_by_hand(self, shop, channel):
        shop.write(max_backlog=10)
        trigger = shop.start("trigger")
        shop.send_numbers(range(10))
        assert "max_backlog" in shop.wait_for_phase("paused", trigger).reason
        shop.run("bindings", "pause", options=[channel.source])
        wait_until(lambda: "by hand" in shop.wait_for_phase("paused", trigger).reason)
        shop.start("worker")
        wait_for_counts(shop.app, succeeded=10)
        shop.send_numbers(range(10, 40))
        time.sleep(4 * channel.keep_alive_time)  # time enough to take them, or to let them lapse
        assert counts(shop.app) == {"succeeded": 10}
        shop.run("bindings", "resume", options=[channel.source])
        shop.assert_ran_in_key_order(40)

    def test_wrong_credentials_are_reported_and_never_shown(self, shop, channel):
        connector, secret = channel.wrong_credentials()
        shop.write(connector=connector)
        process = shop.start("run", "--log-level", "debug")
        doctor = shop.run("doctor", status=1)
        reason = shop.wait_for_phase("failing", process).reason
        assert process.stop() == 0
        assert "PROBLEM connector broker" in doctor.stdout
        assert secret not in reason + process.output() + doctor.stdout + doctor.stderr
        assert "Traceback" not in doctor.stderr

    def test_a_missing_source_is_named_and_not_created(self, shop, channel):
        binding, name = channel.missing()
        shop.write(binding=binding)
        process = shop.start()
        assert name in shop.wait_for_phase("failing", process).reason
        assert process.stop() == 0
        assert f"PROBLEM binding {name}" in shop.run("doctor", status=1).stdout
        assert "Traceback" not in process.output()
