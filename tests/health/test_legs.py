"""Breaks each leg of a running app in turn, and sees its alert appear and then clear in every view."""

import resource
from contextlib import contextmanager

import pytest
from aio_pika import Message
from prometheus_client.parser import text_string_to_metric_families

from tests.pipelines.database import Ledger
from tests.servers.proxy import Proxy
from tests.servers.waiting import wait_until
from tests.support import NEXJOB, all_jobs
from tests.telemetry.listening import Prober

SHOP = """
from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_core.telemetry import gauges
from nexjob_triggers.rabbitmq import RabbitMQTrigger

if "MONITORED" in os.environ:
    gauges.STORE_REST = 0

app = App("shop", heartbeat_interval=0.2, heartbeat_timeout=2)
source, out = app.connector("source", RabbitMQ({source!r})), app.connector("out", RabbitMQ({out!r}))

@app.job
def record(body: bytes):
    current_job().publish(out.queue({invoices!r}), body)

@app.job
def tick(): ...

app.bind(RabbitMQTrigger(source, {orders!r}), record, name="orders")
app.schedule("* * * * * *", tick.prepare())
"""

FULL = """
create function public.full() returns trigger language plpgsql as $$
    begin raise 'could not extend file: No space left on device' using errcode = 'disk_full'; end
$$;
create trigger is_full before insert or update on nexjob_store.shared_values
    for each row execute function public.full();
create trigger is_full before insert on nexjob_store.inputs for each row execute function public.full()
"""
WITH_SMALL_FILES = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (64 * 1024, resource.RLIM_INFINITY))
os.execv(sys.argv[2], sys.argv[2:])
"""


class Fleet:
    """A trigger and a worker, each a process. Each method that yields breaks one leg, and then mends it."""

    def __init__(self, project, url, rabbitmq, source, out):
        self.project, self.url, self.rabbitmq, self.source, self.out = project, url, rabbitmq, source, out
        self.orders, self.sent = rabbitmq.create_queue(), 0
        names = {"orders": self.orders, "invoices": rabbitmq.create_queue()}
        self.app = project.write(SHOP.format(source=source.url, out=out.url, **names), url)
        # The app's short heartbeat would have the views give up a reply that a busy machine delays.
        self.app.opener.ready().deadline = 10
        self.processes, self.probers = {}, {"trigger": Prober(), "worker": Prober()}
        for role in self.probers:
            self.start(role)

    def start(self, role):
        port = self.probers[role].port
        self.processes[role] = self.project.start(role, "shop:app", "--monitor", port, MONITORED="1")

    def send(self):
        self.sent += 1
        self.rabbitmq.publish(self.orders, [Message(b"order")])

    def live_probers(self):
        return {role: each for role, each in self.probers.items() if self.processes[role].poll() is None}

    def metrics(self):
        """The kind, severity and subject of each alert that every live process reports."""
        return set.intersection(*map(_alerts_of, self.live_probers().values()))

    def unready(self):
        return {role for role, each in self.live_probers().items() if each.get("/readyz").status_code != 200}

    def broker(self):
        yield from _unplugged(self.source)

    def trigger(self):
        self.processes["trigger"].crash()
        yield
        self.start("trigger")

    def store(self):
        if self.url.startswith("sqlite"):
            yield from self._with_no_room_in_any_file()
        else:
            (ledger := Ledger(self.url)).run(FULL)
            yield
            ledger.run("drop function public.full cascade")

    def schedule(self):
        assert self.processes["worker"].stop() == 0
        yield
        self.start("worker")

    def worker(self):
        self.processes["worker"].crash()
        self.send()
        yield
        self.start("worker")

    def destination(self):
        for _ in _unplugged(self.out):
            self.send()
            yield

    def _with_no_room_in_any_file(self):
        for size in (0, resource.RLIM_INFINITY):
            for process in self.processes.values():
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
            if not size:
                yield


def _unplugged(proxy):
    proxy.refuse()
    proxy.cut()
    yield
    proxy.restore()


def _alerts_of(prober):
    families = text_string_to_metric_families(prober.get("/metrics").text)
    labels = [
        sample.labels for family in families if family.name == "nexjob_alert" for sample in family.samples
    ]
    return {(each["kind"], each["severity"], each["subject"]) for each in labels}


# The leg, its alert's kind and subject, a part of the cause, and the processes that become unready.
LEGS = [
    (Fleet.broker, "binding-failing", "orders", "RabbitMQ", {"trigger"}),
    (Fleet.trigger, "binding-stopped", "orders", "No live process", set()),
    (Fleet.store, "no-heartbeats", "", "disk is full", {"trigger", "worker"}),
    (Fleet.worker, "jobs-unserved", "record", "1 job in shop.default", set()),
    (Fleet.destination, "destination-failing", "out", "RabbitMQ", set()),
    (Fleet.schedule, "schedule-stopped", "tick", "has missed an occurrence", set()),
]


@pytest.mark.stores("sqlite", "postgres")
def test_each_broken_leg_raises_its_alert_in_every_view_and_then_clears(
    project, store_url, rabbitmq, views_of
):
    with Proxy(rabbitmq.url) as source, Proxy(rabbitmq.url) as out:
        fleet = Fleet(project, store_url, rabbitmq, source, out)
        views = views_of(fleet.app)
        _wait_until_well(fleet, views, "the start")
        for leg, *expected in LEGS:
            began = fleet.app.store.info().now
            with contextmanager(leg)(fleet):
                _see_alert(fleet, views, began, *expected)
                if leg is Fleet.store:
                    _see_full_store(fleet, views)
            _wait_until_well(fleet, views, leg.__name__)
        wait_until(lambda: len(all_jobs(fleet.app, names=("record",), states=("succeeded",))) >= fleet.sent)


def _see_alert(fleet, views, began, kind, subject, cause, unready):
    def shown():
        alert = views.alerts().get(kind)
        return alert and (alert["severity"], alert["subject"]) == ("critical", subject) and alert

    alert = wait_until(
        lambda: (found := shown()) and cause in found["cause"] and found, what=f"{kind}: {cause}"
    )
    assert began - 10 < alert["since"] <= fleet.app.store.info().now
    assert alert["next_step"]
    wait_until(lambda: kind in views.kinds_on_page(), what=f"{kind} on the overview")
    wait_until(
        lambda: (done := views.run("doctor")).exit_code == 1 and f"PROBLEM {alert['title']}" in done.stdout,
        what=f"{kind} from doctor",
    )
    wait_until(lambda: (kind, "critical", subject) in fleet.metrics(), what=f"{kind} in the metrics")
    wait_until(lambda: fleet.unready() == unready, what=f"only {unready} to be unready for {kind}")


def _see_full_store(fleet, views):
    fleet.send()
    assert [binding["lag"] for binding in views.status()["bindings"]] == [None]
    assert ("store-unwritable", "critical", "") in fleet.metrics()
    for prober in fleet.probers.values():
        assert prober.get("/readyz").text == "store-unwritable: It cannot write to the store.\n"
        assert prober.get("/healthz").status_code == 200
    doctor = fleet.project.python(WITH_SMALL_FILES, "doctor", NEXJOB, "doctor", "shop:app", "--setup-only")
    assert doctor.wait(60) == 1
    assert "PROBLEM The store refuses writes" in doctor.output()


def _wait_until_well(fleet, views, after):
    def is_well():
        return not fleet.unready() and not any(map(_alerts_of, fleet.probers.values())) and views.are_well()

    try:
        wait_until(is_well, what=f"all to be well after {after}", interval=0.2)
    except AssertionError as error:
        raise AssertionError(f"{error} {views.alerts()}") from None
