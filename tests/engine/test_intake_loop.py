"""What the intake loop does for every broker, shown with a queue whose faults can be placed exactly."""

import time
from collections import Counter, deque
from unittest.mock import Mock

import pytest

from nexjob_core import BrokerError, StoreUnavailable
from nexjob_core.brokers import Connector, Delivery, Received, Source, SourceStatus, Trigger
from nexjob_core.errors import BrokerBusy
from nexjob_core.fleet.invitations import Inviter
from nexjob_core.intake import report
from nexjob_core.intake.redeliveries import Redeliveries
from nexjob_core.store import Where
from tests.servers.waiting import wait_until
from tests.support import wait_for_counts

pytestmark = pytest.mark.one_store


class Account(Connector):
    def check(self):
        return "it answers"


class Queue(Trigger, Source):
    """Opening it delivers all that is unacknowledged. `faults` has the errors that each call raises next."""

    sources = ("orders",)

    def __init__(self, app, count, **options):
        self.connector = app.connector("broker", Account())
        self.unacked = dict.fromkeys(b"%d" % n for n in range(count))
        self.deliveries = Counter()
        self.faults = {"receive": deque(), "ack": deque(), "status": deque()}
        self.at_once = count
        self.state = SourceStatus(ready=True)
        self.ran = []
        app.bind(self, app.job(name="record")(lambda body: self.ran.append(int(body))), **options)

    def open(self, context):
        self.inbox = deque(self.unacked)
        self.deliveries.update(self.inbox)
        return self

    def receive(self, max_count, max_bytes, timeout):
        self._fault("receive")
        bodies = [self.inbox.popleft() for _ in range(min(max_count, self.at_once, len(self.inbox)))]
        time.sleep(0 if bodies else min(timeout, 0.02))
        return Received([Delivery("orders", body, None, (), None, {}, b"key") for body in bodies])

    def ack(self, batch):
        self._fault("ack")
        for delivery in batch.deliveries:
            del self.unacked[delivery.body]

    def status(self):
        self._fault("status")
        return self.state

    def keep_alive(self, batch, seconds):
        return True

    def _fault(self, call):
        if self.faults[call]:
            raise self.faults[call].popleft()

    check = pause = resume = close = lambda self, *_: None


def test_a_batch_that_the_store_keeps_refusing_is_stored_in_parts_and_in_order(app, monkeypatch):
    queue, enqueue = Queue(app, 300), app.store.enqueue

    def with_a_time_limit(jobs, puts=()):
        if len(jobs) > 40:
            raise StoreUnavailable("canceling statement due to statement timeout")
        return enqueue(jobs, puts)

    monkeypatch.setattr(app.store, "enqueue", with_a_time_limit)
    with app.running():
        wait_for_counts(app, succeeded=300)

    assert queue.ran == list(range(300))
    assert (queue.unacked, set(queue.deliveries.values())) == ({}, {1})


@pytest.mark.parametrize("call", ["receive", "ack"])
def test_throttling_is_waited_out_with_the_source_open(app, call):
    queue = Queue(app, 50)
    queue.faults[call] += [BrokerBusy("The server is busy.", 0.01)] * 5
    with app.running():
        wait_until(lambda: not queue.unacked)
        wait_for_counts(app, succeeded=50)

    assert set(queue.deliveries.values()) == {1}


def test_what_has_arrived_is_stored_before_a_failed_source_is_closed(app):
    queue = Queue(app, 50)
    queue.at_once = 10
    queue.faults["status"].append(BrokerError("The length of the queue cannot be read."))
    with app.running():
        wait_for_counts(app, succeeded=50)

    assert set(queue.deliveries.values()) == {1}


@pytest.mark.parametrize("close", [None, BrokerError("It cannot be closed.")])
def test_a_source_that_fails_after_each_delivery_is_not_opened_over_and_over(app, close):
    queue = Queue(app, 5)
    queue.close = Mock(side_effect=close)
    queue.faults["ack"] += [BrokerError("Access was refused.")] * 100
    with app.running(workers=False) as runtime:
        reason = wait_until(lambda: "keep coming back" in (why := runtime.intakes[0].state.reason) and why)

    assert reason.startswith("Access was refused.")
    assert set(queue.deliveries.values()) == {4}
    assert app.store.count(Where(app=app.name)) == 20


def test_the_time_for_which_a_source_worked_counts_towards_the_wait(monkeypatch):
    """Messages that have no id and are alike look like redeliveries, even days apart."""
    redeliveries, waits = Redeliveries(), []
    monkeypatch.setattr("nexjob_core.intake.redeliveries.time", clock := Mock())
    for lasts in 0, 0, 0, 4, 86400, 86400:
        clock.monotonic.return_value = 0
        redeliveries.received([Delivery("orders", b"tick", None, (), None, {})])
        clock.monotonic.return_value = lasts
        waits.append(redeliveries.wait_after_failure())

    assert waits == [0, 0, 0, 6, 0, 0]


def test_a_binding_that_is_not_consuming_says_why_and_in_time_counts_as_failing(app, monkeypatch):
    queue = Queue(app, 0)
    queue.state = SourceStatus(ready=False, waiting_for="It waits for a session.")
    with app.running() as runtime:
        intake = runtime.intakes[0]
        assert intake.state.reason
        wait_until(lambda: intake.state.reason == "It waits for a session.")
        assert intake.state.phase == "starting"

        monkeypatch.setattr(report, "PATIENCE", 0)
        wait_until(lambda: intake.state.phase == "failing")
        assert intake.state.reason == "It waits for a session."

        queue.state = SourceStatus(ready=True)
        wait_until(lambda: (intake.state.phase, intake.state.reason) == ("receiving", None))


@pytest.mark.parametrize("is_invited", [True, False])
def test_tenants_messages_go_to_the_log_only_if_a_worker_has_invited_them(
    make_app, postgres_url, is_invited, monkeypatch
):
    monkeypatch.setattr("nexjob_core.fleet.invitations.LASTS", 600)
    app = make_app(postgres_url)
    queue = Queue(app, 5, tenant="account")
    Inviter(app.store, app.name).invite_only({"record" if is_invited else "other"})
    with app.running(workers=False):
        wait_until(lambda: not queue.unacked)

    assert [(each.log is not None, each.has_tenant) for each in app.store.look(app.name)] == [
        (is_invited, True)
    ]
