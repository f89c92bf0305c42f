"""Each alert appears on its evidence and not without it. The store's clock is moved in place of waiting."""

import re
import subprocess
import threading
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from msgspec.structs import replace

from nexjob_core import Breaker, Retry, StoreUnavailable, Throttle
from nexjob_core.admin.health import AlertKind, Reader, Vitals, check, judge_process
from nexjob_core.admin.health.labels import MOST_OF_A_KIND, AlertLabels
from nexjob_core.brokers import SourceStatus
from nexjob_core.errors import StoreRefused
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.shared import BINDINGS, CIRCUITS, GAPS, PROCESSES, SCHEDULES
from nexjob_core.fleet.values import BindingSettings, BindingState, Fired, Gap, Phase, Process, WorkerState
from nexjob_core.intake import report
from nexjob_core.maintenance.rescue import rescue
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import LIVE, Grant, Put, State
from tests.dashboard.helpers import announce, finish, job, text_of, trip
from tests.engine.test_intake_loop import Queue
from tests.servers.waiting import wait_until
from tests.support import NEXJOB, wait_for_counts

ORDERS = BindingState("orders", BindingSettings("events", ("orders",), ("charge",)), Phase.RECEIVING, lag=0)
WORKER = WorkerState(("charge",), None, concurrency=1)


def beat(app, id="one", worker=None, bindings=(), schedules=(), started_at=0):
    process = Process("host", 1, id, started_at, 60, worker, bindings, schedules, interval=5)
    app.store.put([PROCESSES.put(app.name, id, process)])


def severities(views):
    return {kind: alert["severity"] for kind, alert in views.alerts().items()}


def test_the_manual_lists_every_kind():
    manual = (Path(__file__).parents[2] / "docs/guides/health.md").read_text().partition("| Kind |")[2]
    cells = re.findall(r"^\| (`[a-z].*?) \|", manual, re.MULTILINE)
    assert sorted(re.findall("`(.*?)`", " ".join(cells))) == sorted(AlertKind)


@pytest.mark.every_store
def test_an_app_with_no_work_is_well_and_doctor_leaves_nothing(app, views):
    before = app.store.shared_values("")

    assert views.are_well()
    assert [each.key for each in app.store.shared_values("")] == [each.key for each in before]


@pytest.mark.every_store
def test_500_jobs_of_a_renamed_job_are_a_problem_until_it_has_an_alias(app, views, make_app):
    app.store.enqueue([job("send_invoice", queue="shop.default")] * 500)
    stored_at = app.store.info().now
    beat(app, worker=WORKER)

    doctor, alert = views.run("doctor"), views.alerts()["jobs-unserved"]

    assert doctor.exit_code == 1
    assert "PROBLEM No live worker runs send_invoice: 500 jobs in shop.default." in doctor.stdout
    assert doctor.stdout.endswith("Found 1 problem.\n")
    assert "aliases=" in alert["next_step"]
    assert alert["since"] <= stored_at
    assert views.run("doctor", "--setup-only").exit_code == 0
    app.job(name="invoice", aliases=["send_invoice"])(lambda: None)
    with app.running():
        wait_for_counts(app, succeeded=500)
        wait_until(views.are_well)


@pytest.mark.one_store
def test_the_command_in_an_alert_ends_it_when_pasted_into_a_shell(app, views, project):
    odd = "it's $HOME; `true`"
    schedule = app.schedule("0 3 * * *", app.job(name="charge")(lambda: None).prepare(), name=odd)
    announce(app)
    beat(app, worker=WORKER, schedules=(odd,))
    app.store.put([BINDINGS.put(app.name, odd, ORDERS.settings), GAPS.put(app.name, odd, Gap("3 are gone."))])
    app.store.enqueue([job(odd, queue="shop.default"), job("charge", queue="shop.default", delay=3600)])
    app.pause_queue("default")
    app.pause_schedule(schedule.name)
    app.pause_binding(odd)
    project.write('app = App("shop")', app.opener.url)

    for kind in "queue-paused", "schedule-paused", "binding-paused", "gap", "jobs-unserved":
        arguments = views.alerts()[kind]["next_step"].partition(": nexjob ")[2]
        environment = project.environment | {"NEXJOB_APP": "shop:app"}
        subprocess.run(f"{NEXJOB} {arguments}", shell=True, check=True, cwd=project.folder, env=environment)

        assert kind not in views.alerts()
    assert [each.name for each in app.find(state="scheduled")] == ["charge"]


def test_a_job_with_no_worker_is_a_warning_until_it_is_due(app, views):
    app.store.enqueue([job(delay=3600)])
    assert severities(views) == {"jobs-unserved": "warning"}
    doctor = views.run("doctor")
    assert (doctor.exit_code, doctor.stdout.splitlines()[-1]) == (0, "Found 1 warning.")

    app.store.clock.advance(3601)

    assert severities(views) == {"jobs-unserved": "critical"}


@pytest.mark.one_store
def test_schedules_that_have_stopped_need_attention(app, views):
    schedule = app.schedule("0 3 * * *", app.job(name="charge")(lambda: None).prepare())
    announce(app)
    app.store.put([SCHEDULES.put(app.name, schedule.key, Fired(app.store.info().now))])
    due = next(schedule.cron.after(app.store.info().now))
    assert "The schedule charge has stopped" in text_of(views.page())
    beat(app, worker=WORKER, schedules=("charge",))
    assert views.are_well()

    app.store.clock.advance(2 * 86400)
    beat(app, worker=WORKER, schedules=("charge",))

    alert = views.alerts()["schedule-stopped"]
    assert (alert["severity"], alert["since"]) == ("critical", due)
    assert "has not fired it" in alert["cause"]
    app.pause_schedule("charge")
    assert severities(views) == {"schedule-paused": "warning"}


@pytest.mark.one_store
def test_what_has_been_removed_raises_no_alert_and_what_has_stopped_does(app, make_app, views_of):
    app.schedule("0 3 1 1 *", app.job(name="charge")(lambda: None).prepare())
    Queue(app, 0)
    with app.running() as runtime:
        wait_until(lambda: not runtime.alerts())
    later = make_app(app.opener.url)
    later.job(name="other")(lambda: None)
    views = views_of(later)
    alerts = views.alerts()
    assert alerts.keys() == {"binding-stopped", "schedule-stopped"}
    assert all(alert["since"] for alert in alerts.values())

    with later.running():
        wait_until(views.are_well)


@pytest.mark.one_store
def test_a_binding_that_has_been_starting_for_150_seconds_is_a_problem(make_app, store_url, views_of):
    app = make_app(store_url, heartbeat_interval=0.1)
    queue, views, opened = Queue(app, 0), views_of(app), threading.Event()
    queue.open = lambda context: opened.wait(60) and Queue.open(queue, context)
    with app.running() as runtime:
        try:
            wait_until(lambda: "It is connecting" in views.run("status").stdout)
            assert severities(views) == {"binding-starting": "notice"}

            runtime.intakes[0].report._entered_at -= 150

            wait_until(lambda: severities(views) == {"binding-starting": "critical"})
            assert "The binding orders is starting critical, began 2 min ago" in text_of(views.page())
        finally:
            opened.set()
        wait_until(views.are_well)


@pytest.mark.one_store
def test_a_trigger_that_hangs_in_a_call_is_failing_and_unready(app):
    queue, hanging, go_on = Queue(app, 0), threading.Event(), threading.Event()
    with app.running() as runtime:
        wait_until(lambda: not runtime.alerts())
        queue.status = lambda: hanging.set() or (go_on.wait(60) and SourceStatus(ready=True))
        try:
            assert hanging.wait(60)
            runtime.intakes[0].report.step_began -= report.PATIENCE + 1
            assert [alert.title for alert in runtime.alerts()] == ["The binding orders is hanging"]
        finally:
            go_on.set()
        wait_until(lambda: not runtime.alerts())


def test_lag_is_unknown_once_the_heartbeats_stop_long_before_they_time_out(app, views):
    beat(app, bindings=(ORDERS,))
    assert (views.status()["bindings"][0]["lag"], severities(views)) == (0, {})

    app.store.clock.advance(16)

    assert (views.status()["bindings"][0]["lag"], severities(views)) == (None, {"no-heartbeats": "critical"})
    beat(app, "two", worker=WORKER)
    assert [alert["title"] for alert in views.alerts().values()] == ["1 trigger fell silent"]


@pytest.mark.one_store
def test_a_store_with_room_only_for_heartbeats_is_a_problem(make_app, store_url, views_of, monkeypatch):
    def full(*_):
        raise StoreUnavailable("The disk is full.")

    app = make_app(store_url, heartbeat_interval=0.1)
    queue, views = Queue(app, 0), views_of(app)
    queue.state, queue.at_once = SourceStatus(ready=True, lag=0), 1
    with app.running() as runtime, monkeypatch.context() as patch:
        wait_until(lambda: [each["lag"] for each in views.status()["bindings"]] == [0])
        patch.setattr(app.store, "enqueue", full)
        queue.unacked[b"1"] = None
        queue.inbox.append(b"1")

        wait_until(lambda: views.alerts().keys() >= {"binding-failing"})
        assert [each["lag"] for each in views.status()["bindings"]] == [None]
        assert "PROBLEM The store refuses writes: The disk is full." in views.run("doctor").stdout
        assert runtime.alerts()


@pytest.mark.one_store
def test_a_worker_that_cannot_write_its_results_tells_the_fleet(make_app, store_url, views_of, monkeypatch):
    def full(*_):
        raise StoreUnavailable("The disk is full.")

    def fill():
        for method in ("transition", "transition_and_claim"):
            patch.setattr(app.store, method, full)

    app = make_app(store_url, heartbeat_interval=0.1)
    views = views_of(app)
    app.job(fill, name="fill").enqueue()
    with app.running(triggers=False) as runtime:
        with monkeypatch.context() as patch:
            alert = wait_until(lambda: views.alerts().get("store-unwritable"))
            assert (alert["title"], alert["cause"]) == (
                "1 worker cannot write to the store",
                "The disk is full.",
            )
            assert [each.kind for each in runtime.alerts()] == ["store-unwritable"]
        wait_until(views.are_well)


@pytest.mark.every_store
def test_a_queue_whose_worker_takes_nothing_has_stalled(app, views):
    app.store.enqueue([job(), job()])
    beat(app, worker=WORKER)
    assert views.are_well()

    app.store.clock.advance(400)
    beat(app, worker=WORKER)

    assert severities(views) == {"queue-stalled": "critical"}
    assert views.alerts()["queue-stalled"]["since"] <= app.store.info().now - 400
    app.store.claim(app.name, "one", [Grant("payments", "charge", 1)], 1)
    assert severities(views) == {"queue-stalled": "notice"}
    app.store.clock.advance(3600)
    beat(app, worker=WORKER)
    assert severities(views) == {"queue-stalled": "warning"}
    finish(app, [job()], to=State.SUCCEEDED)
    assert views.are_well()


@pytest.mark.every_store
def test_every_stalled_queue_is_named_and_no_other(app, views):
    stalled, names = [f"queue {number}" for number in range(5)], ("charge", "mail", "bill", "index")
    app.store.enqueue([job("charge", queue="fresh")])
    app.store.enqueue([job(name, queue=queue) for queue in stalled for name in names])
    app.store.clock.advance(400)
    app.store.enqueue([job("report", queue="fresh")])
    beat(app, worker=WorkerState(names, tuple(stalled), 1))
    beat(app, "two", WorkerState(("report",), ("fresh",), 1))

    found = [(alert["kind"], alert["subject"]) for alert in views.status()["alerts"]]

    assert found == [("jobs-unserved", "charge"), *(("queue-stalled", queue) for queue in stalled)]


@pytest.mark.one_store
@pytest.mark.parametrize("why", ["restart", "resume", "shared throttle"])
def test_old_jobs_that_have_had_no_chance_to_start_are_no_problem(app, views, why):
    throttle = Throttle("psp", concurrency=1) if why == "shared throttle" else None
    for name, queue in (("charge", "payments"), ("export", "reports")):
        app.job(name=name, queue=queue, throttle=throttle)(lambda: None).enqueue()
    announce(app)
    app.store.claim(app.name, "one", [Grant("reports", "export", 1)], 1)
    app.store.clock.advance(400)
    if why == "resume":
        app.pause_queue("payments")
        app.resume_queue("payments")
    started_at = app.store.info().now if why == "restart" else 0

    beat(app, worker=WorkerState(("charge", "export"), None, 10, running=1), started_at=started_at)

    assert severities(views) == {"queue-stalled": "notice"}
    assert views.run("doctor").exit_code == 0


@pytest.mark.one_store
def test_every_overdue_job_type_with_no_worker_is_a_problem_with_its_own_time(app, views):
    app.store.enqueue([job("later", delay=7200)] * 2)
    app.store.enqueue([job(f"job {number}", delay=60) for number in range(5)])
    finish(app, [job("failing")], cause="c0")
    for number in range(1, 5):
        finish(app, [job("failing")], cause=f"c{number}")
    app.store.clock.advance(600)

    alerts = views.status()["alerts"]

    assert [each["severity"] for each in alerts] == ["critical"] * 5 + ["warning"] * 6
    assert all(each["cause"] and each["since"] < app.store.info().now - 500 for each in alerts)
    assert "First seen" not in views.run("doctor").stdout


@pytest.mark.one_store
def test_a_pause_and_a_held_tenant_have_their_own_times(app, views):
    app.queue("payments", breaker=Breaker(per_tenant=True))
    announce(app)
    app.pause_queue("default")
    began = app.store.info().now
    trip(app, "payments", "acme", circuit=Circuit(Stage.OPEN, until=began + 3600, opened_at=began))
    app.store.clock.advance(600)
    app.pause_queue("payments")
    app.resume_queue("payments")

    alerts = views.alerts()

    assert alerts["queue-paused"]["since"] <= alerts["tenants-held"]["since"] == began


@pytest.mark.one_store
def test_a_trigger_tells_since_when_it_has_been_behind_and_has_had_a_remark(make_app, store_url, views_of):
    app = make_app(store_url, heartbeat_interval=0.1)
    queue, views = Queue(app, 0), views_of(app)
    queue.state = SourceStatus(ready=True, lag=20_000, remark="No share reads partition 3.")
    with app.running() as runtime:
        wait_until(lambda: views.alerts().keys() == {"binding-behind", "binding-remark"})
        runtime.intakes[0].report._behind_since -= 600
        runtime.intakes[0].report._reason_given_at -= 600

        wait_until(lambda: all(each["since"] < time.time() - 500 for each in views.alerts().values()))

        queue.state = SourceStatus(ready=True, lag=0)
        wait_until(lambda: runtime.intakes[0].state.seconds_behind is None)


@pytest.mark.one_store
def test_a_binding_keeps_its_time_when_its_dead_trigger_is_dismissed(app, views):
    app.store.put([BINDINGS.put(app.name, "orders", ORDERS.settings)])
    beat(app, bindings=(ORDERS,))
    Census(app.store, app.name).record(died_at := app.store.info().now)
    app.store.clock.advance(600)

    rescue(app.store, app.name)

    assert PROCESSES.read(app.store, app.name) == {}
    assert views.alerts()["binding-stopped"]["since"] <= died_at


@pytest.mark.one_store
def test_a_schedule_that_no_worker_has_run_is_dated_from_when_it_was_first_seen(app, views):
    app.schedule("0 3 * * *", app.job(name="charge")(lambda: None).prepare())
    views.page()
    assert "No worker has declared it yet.\n        First seen at 20" in views.run("doctor").stdout

    app.store.clock.advance(600)

    assert "has not started warning, first seen 10 min ago" in text_of(views.page())


@pytest.mark.one_store
def test_a_half_open_breaker_is_a_problem_only_while_it_has_jobs(app, views):
    app.store.put([CIRCUITS.put(app.name, "payments", Circuit(Stage.OPEN, opened_at=1))])
    beat(app, worker=WORKER)
    assert severities(views) == {"breaker-open": "notice"}
    app.store.enqueue([job()])
    assert severities(views) == {"breaker-open": "critical"}


@pytest.mark.one_store
def test_a_worker_whose_slots_are_all_stuck_tells_the_fleet(make_app, store_url, views_of, monkeypatch):
    app = make_app(store_url, heartbeat_interval=0.1)
    views, go_on = views_of(app), threading.Event()
    app.job(name="hang", timeout=0.05, retry=Retry(attempts=1))(lambda: go_on.wait(60)).enqueue()
    with app.running(concurrency=1):
        try:
            alert = wait_until(lambda: views.alerts().get("process-broken"))
        finally:
            go_on.set()
        assert (alert["severity"], alert["title"]) == ("critical", "1 worker can take no job")
        wait_until(lambda: "process-broken" not in views.alerts())


def test_a_scheduled_job_that_its_worker_leaves_overdue_has_stalled(app, views):
    app.store.enqueue([job(delay=3600)])
    for seconds, expected in ((3000, {}), (1000, {"queue-stalled": "critical"})):
        app.store.clock.advance(seconds)
        beat(app, worker=WORKER)
        assert severities(views) == expected


@pytest.mark.one_store
@pytest.mark.parametrize("held_by", ["pause", "throttle"])
def test_a_queue_that_is_meant_to_wait_has_not_stalled(app, views, held_by):
    hourly = Throttle("psp", rate=1, per=3600) if held_by == "throttle" else None
    app.job(name="charge", queue="payments", throttle=hourly)(lambda: None).enqueue()
    announce(app)
    if held_by == "pause":
        app.pause_queue("payments")

    app.store.clock.advance(400)
    beat(app, worker=WORKER)

    assert views.alerts().keys() == ({"queue-paused"} if held_by == "pause" else set())


@pytest.mark.one_store
def test_the_fleets_troubles_have_a_cause_and_a_time_and_leave_a_process_ready(app, views):
    app.queue("payments", breaker=Breaker(failures=1))
    app.job(name="charge", queue="payments", retry=Retry(attempts=1))(lambda: 1 / 0).enqueue()
    app.job(name="mail", retry=Retry(backoff=lambda attempt: 3600))(lambda: {}["to"]).enqueue()
    began = time.time()
    with app.running() as runtime:
        wait_for_counts(app, failed=1, scheduled=1)
        app.pause_queue("shop.default")
        alerts = wait_until(lambda: "breaker-open" in (found := views.alerts()) and found)
        assert runtime.alerts() == []

    assert {kind: (each["severity"], each["cause"].split(":")[0]) for kind, each in alerts.items()} == {
        "breaker-open": ("critical", "ZeroDivisionError"),
        "queue-paused": ("warning", "It has 1 unfinished job."),
        "jobs-failed": ("warning", "ZeroDivisionError"),
        "jobs-retrying": ("notice", "KeyError"),
    }
    assert all(each["since"] >= began - 1 for each in alerts.values())


@pytest.mark.one_store
@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (replace(ORDERS, lag=10_001), "binding-behind"),
        (replace(ORDERS, reason="No share reads partition 3."), "binding-remark"),
        (replace(ORDERS, phase=Phase.PAUSED, reason="Its backlog is full."), "binding-paused"),
        (replace(ORDERS, phase=Phase.STANDBY), "binding-stopped"),
    ],
)
def test_a_binding_that_needs_attention_through_no_fault_of_its_process(app, views, state, expected):
    beat(app, bindings=(state,))

    assert views.alerts().keys() == views.kinds_on_page() == {expected}
    assert judge_process(Vitals(0, (state,))) == []


@pytest.mark.one_store
def test_a_new_trigger_that_stands_by_in_a_rolling_deploy_is_no_problem_at_first(app, views):
    standby, began = (replace(ORDERS, phase=Phase.STANDBY),), app.store.info().now
    for seconds, expected in ((0, {"binding-starting": "notice"}), (601, {"binding-stopped": "critical"})):
        app.store.clock.advance(seconds)
        beat(app, bindings=standby, started_at=began)
        assert severities(views) == expected


@pytest.mark.stores("postgres")
def test_an_old_snapshot_is_named(app, views, store_url):
    app.store.info()
    with closing(psycopg.connect(store_url)) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        reader.execute("select 1")
        finish(app, [job()], to=State.SUCCEEDED)
        assert views.are_well()

        app.store.clock.advance(601)

        for text in (views.run("doctor").stdout, views.run("status").stdout, text_of(views.page())):
            assert "An old snapshot holds vacuum back" in text
            assert f"select pg_terminate_backend({reader.info.backend_pid})" in text
    wait_until(views.are_well)


@pytest.mark.one_store
def test_what_cannot_be_read_is_an_alert_and_hides_no_other(app, views, monkeypatch):
    def refuse(*_, **__):
        raise StoreRefused("It is denied.")

    app.store.enqueue([job()])
    app.store.put([Put("shop/schedule-settings/nightly", b"damaged")])
    assert views.alerts().keys() == views.kinds_on_page() == {"store-unreadable", "jobs-unserved"}

    monkeypatch.setattr(app.store, "shared_values", refuse)

    (alert,) = check(Reader(app.store, app.name, app.declared))
    assert (alert.kind, alert.cause) == ("store-unreadable", "It is denied.")
    assert alert.first_seen


@pytest.mark.one_store
def test_a_flood_of_alerts_makes_few_queries_series_and_lines(app, views, monkeypatch):
    app.store.enqueue([job(f"job {number}") for number in range(200)])
    reader, find, finds = Reader(app.store, app.name, app.declared), app.store.find, []
    monkeypatch.setattr(app.store, "find", lambda *a, **k: finds.append(a) or find(*a, **k))

    assert len(AlertLabels(reader, list).of_app(app.store.job_counts(app.name, LIVE))) == MOST_OF_A_KIND
    assert len(finds) == 3
    assert "And 197 more of the kind jobs-unserved" in text_of(views.page())
    assert "And 190 more of the kind jobs-unserved" in views.run("status").stdout
    assert len(views.status()["alerts"]) == 200
