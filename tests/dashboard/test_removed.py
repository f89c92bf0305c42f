"""What is on show follows what live processes declare."""

import json
import re
from contextlib import contextmanager

import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core import Breaker, ConfigError, Retry, Throttle
from nexjob_core.admin.overview import overview
from nexjob_core.brokers import Position
from nexjob_core.fleet.heartbeat import Heartbeat
from nexjob_core.fleet.presence import FORGOTTEN_AFTER, Census
from nexjob_core.fleet.shared import JOBS, PROCESSES, SCHEDULE_SETTINGS, THROTTLE_SETTINGS
from nexjob_core.fleet.values import Kind, Process, WorkerState
from nexjob_core.maintenance.purge import purge_pass
from nexjob_triggers.kafka import KafkaTrigger
from tests.dashboard.helpers import text_of
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

EXTRAS = {
    Kind.JOB: "report",
    Kind.QUEUE: "reports",
    Kind.BINDING: "orders",
    Kind.SCHEDULE: "report",
    Kind.THROTTLE: "partner",
    Kind.BREAKER: "reports",
}


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/jobs.db"


@pytest.fixture
def version(make_app, url):
    """Makes the app with one of each kind of thing, or without."""

    def make(*, extras, program="shop", store=url, concurrency=3, job="charge"):
        app = make_app(store, heartbeat_interval=0.05)
        app.program = (program,)
        app.job(name=job)(lambda: None)
        events = app.connector("events", Kafka("127.0.0.1:1"))
        if extras:
            app.queue("reports", breaker=Breaker(failures=1))
            throttle = Throttle("partner", concurrency=concurrency)

            @app.job(name="report", queue="reports", throttle=throttle, retry=Retry(attempts=1))
            def report():
                raise ConnectionError("The partner\nis <down>")

            app.schedule("0 0 29 2 *", report.prepare(), name="report")
            app.bind(KafkaTrigger(events, "orders"), "record")
            app.pause_binding("orders")
        return app

    return make


@pytest.fixture(autouse=True)
def no_broker(monkeypatch):
    monkeypatch.setattr(KafkaTrigger, "lag", lambda *_: None)


@pytest.fixture(autouse=True)
def patient_shutdown(monkeypatch):
    """On a busy machine, `running` could return before the process had recorded that it left."""
    monkeypatch.setattr("nexjob_core.app.runtime.UNWIND_SECONDS", 30)


@contextmanager
def live(app, **options):
    before = PROCESSES.read(app.store, "shop").keys()
    with app.running(**options):
        (id,) = wait_until(lambda: PROCESSES.read(app.store, "shop").keys() - before)
        first = PROCESSES.get(app.store, "shop", id).version
        wait_until(lambda: PROCESSES.get(app.store, "shop", id).version != first, what="a second heartbeat")
        yield


def presence(app):
    census = Census(app.store, "shop")
    return {census.of(kind, name) for kind, name in EXTRAS.items()}


@pytest.fixture
def deployed(version):
    """The new version, after a deploy that removed one of each thing while its breaker was open."""
    old, new = version(extras=True), version(extras=False)
    with live(old):
        old.run_schedule("report")
        wait_until(lambda: any(queue.breaker == "open" for queue in overview(old.store, "shop", {}).queues))
        wait_for_counts(old, failed=1)
    old.store.put([old.bindings["orders"].positions(old.store).swap(Position("orders", "0", b"17"))])
    with live(new):
        return new


@pytest.mark.every_store
def test_a_rolling_deploy_removes_things_only_when_the_last_old_process_stops(version, store_url):
    old, new = version(extras=True, store=store_url), version(extras=False, store=store_url)
    with live(new):
        with live(old):
            assert presence(new) == {"declared"}
        assert presence(new) == {"removed"}
    assert presence(new) == {"removed"}
    assert Census(new.store, "shop").of(Kind.JOB, "charge") == "stopped"
    with live(old):
        assert presence(new) == {"declared"}
    assert presence(new) == {"stopped"}


@pytest.mark.parametrize(
    ("program", "options"), [("billing", {}), ("shop", {"queues": ["default"], "triggers": False})]
)
def test_an_outage_is_no_removal_though_other_processes_live(version, program, options):
    old, other = version(extras=True), version(extras=False, program=program)
    with live(old):
        pass
    with live(other, **options):
        assert presence(other) == {"stopped"}
        other.run_schedule("report")
    assert counts(other) == {"enqueued": 1}


def test_triggers_alone_remove_only_bindings(version):
    with live(version(extras=True)):
        pass
    with live(new := version(extras=False), workers=False):
        assert [(kind, name) for kind, name, _ in Census(new.store, "shop").removed()] == [
            ("binding", "orders")
        ]


def test_deployments_that_look_alike_and_differ_for_long_do_not_replace_each_other(version, monkeypatch):
    monkeypatch.setattr("nexjob_core.fleet.presence.LONGEST_ROLLOUT", 0)
    one, other = version(extras=True), version(extras=False)
    with live(other):
        with live(one):
            assert presence(one) == {"declared"}
        assert presence(other) == {"stopped"}


def test_a_deployment_that_crashes_beside_another_has_only_stopped(version, monkeypatch):
    one, other = version(extras=True), version(extras=False)
    with live(other):
        with monkeypatch.context() as patch:
            patch.setattr(Heartbeat, "_leave", lambda self: None)
            with live(one):
                crashed = [id for id, each in PROCESSES.values(one.store, "shop").items() if each.schedules]
        one.store.put([PROCESSES.put("shop", *crashed, None)])
        assert presence(other) == {"stopped"}
    with live(other):
        assert presence(other) == {"stopped"}


def test_deployments_that_share_no_job_never_replace_each_other(version):
    one, other = version(extras=True), version(extras=False, job="refund")
    with live(other), live(one):
        pass
    with live(one):  # it has not forgotten the other, though that is restarting
        pass
    with live(other):
        assert presence(other) == {"stopped"}


def test_a_worker_of_the_first_release_may_have_any_throttle_or_breaker(deployed):
    released = Process("host", 1, "", 0, 600, WorkerState(("report",), None, 1), (), ("report",))
    deployed.store.put([PROCESSES.put("shop", "old", released)])
    assert [kind for kind, _, _ in Census(deployed.store, "shop").removed()] == ["queue", "binding"]


def test_the_pages_mark_what_is_removed_and_offer_only_to_forget_it(deployed, client_of):
    client = client_of(deployed)
    for page in ("schedules", "throttles", "bindings"):
        text = text_of(client.get(page))
        assert (" removed " in text, "Forget" in text) == (True, True), page
        assert not any(word in text for word in ("Run now", "Pause", "Resume", "0 of 3")), page
    queues = text_of(client.get("queues"))
    assert "Its breaker has been removed removed" in queues
    assert "Reset" not in queues
    assert text_of(client.get("workers")).count("Forget") == len(EXTRAS)


def test_a_removed_queue_with_no_jobs_can_only_be_forgotten(deployed, client_of):
    deployed.find(state="failed").delete()
    assert "0/s Forget" in text_of(client_of(deployed).get("queues"))
    deployed.operator().forget(Kind.QUEUE, "reports")
    assert "reports" not in text_of(client_of(deployed).get("queues"))


def test_an_action_on_what_is_removed_is_refused(deployed):
    for act, name in [
        (deployed.run_schedule, "report"),
        (deployed.pause_schedule, "report"),
        (deployed.resume_binding, "orders"),
        (deployed.reset_breaker, "reports"),
    ]:
        with pytest.raises(ConfigError, match=f"{name} has been removed"):
            act(name)
    assert counts(deployed) == {"failed": 1}


def test_the_commands_show_and_forget_it(deployed, project, url):
    project.write('app = App("shop")', url)
    status = json.loads(project.run("status", "shop:app", "--json").stdout)
    assert {each["kind"]: each["name"] for each in status["removed"]} == EXTRAS
    assert (status["bindings"][0]["state"], status["throttles"]) == ("removed", {})
    assert [queue["breaker"] for queue in status["queues"]] == [None] * 3

    assert re.search(
        r"removed from the code +kind *\n(.*\n)*partner +throttle", project.run("status", "shop:app").stdout
    )

    assert "Forgot the schedule report" in project.run("forget", "shop:app", "schedule", "report").stdout
    assert SCHEDULE_SETTINGS.read(deployed.store, "shop") == {}
    assert "KIND must be one of" in project.run("forget", "shop:app", "cron", "report", status=1).stderr
    with pytest.raises(ConfigError, match="still has stored jobs"):
        deployed.operator().forget(Kind.JOB, "report")


def test_it_goes_by_itself_but_a_job_only_after_its_stored_jobs(deployed):
    def left_after(seconds):
        deployed.store.clock.advance(seconds)
        list(purge_pass(deployed.store, "shop", deployed.settings.retention))
        return [kind for kind, _, _ in Census(deployed.store, "shop").removed()]

    assert left_after(FORGOTTEN_AFTER - 600) == list(EXTRAS)
    assert (left_after(600), counts(deployed)) == (["job", "queue"], {"failed": 1})
    deployed.find(state="failed").delete()
    assert (left_after(0), list(JOBS.read(deployed.store, "shop"))) == ([], ["charge", "publish:events"])
    keys = {each.key for each in deployed.store.shared_values("shop/")}
    assert {key for key in keys if any(name in key for name in EXTRAS.values())} == {
        "shop/position/events/orders 0",
        "shop/paused-binding/orders",
    }


def test_a_canarys_limit_does_not_stay_on_show(version):
    app = version(extras=True)
    with live(app):
        with live(version(extras=True, concurrency=99)):
            pass
        wait_until(lambda: THROTTLE_SETTINGS.values(app.store, "shop")["partner"].concurrency == 3)


def test_a_breaker_shows_the_error_that_opened_it_and_since_when(version, client_of):
    app = version(extras=True)
    began = app.store.info().now
    with live(app):
        app.run_schedule("report")
        (queue,) = wait_until(
            lambda: [q for q in overview(app.store, "shop", {}).queues if q.breaker == "open"]
        )
    assert queue.breaker_error == "ConnectionError: The partner is <down>"
    assert began <= queue.breaker_since <= app.store.info().now
    app.store.clock.advance(300)
    assert "Opened 5 min ago by ConnectionError: The partner is <down>" in text_of(
        client_of(app).get("queues")
    )
