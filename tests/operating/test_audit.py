"""The pause calls, and the record that every action leaves, from Python, a command or the dashboard."""

import getpass
import json
import re
from datetime import timedelta

import pytest
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, BaseUser, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

from nexjob_core import Breaker, ConfigError, Retention, StoreUnavailable
from nexjob_core.admin import paging
from nexjob_core.dashboard import Dashboard
from nexjob_core.dashboard.pages import audit as audit_page
from nexjob_core.fleet import audit
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import (
    BINDINGS,
    PAUSED_BINDINGS,
    PAUSED_QUEUES,
    PAUSED_SCHEDULES,
    tenant_circuits,
)
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.maintenance.purge import purge_pass
from tests.dashboard.conftest import client_of  # noqa: F401
from tests.dashboard.helpers import PageClient, announce, finish, job, text_of, trip, url_of
from tests.operating.test_find import spy
from tests.servers.waiting import wait_until
from tests.support import counts

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _no_name(monkeypatch):
    monkeypatch.delenv("NEXJOB_OPERATOR", raising=False)
    monkeypatch.delenv("SUDO_USER", raising=False)


def trail(app):
    """Oldest first."""
    return list(audit.records(app.store, app.name, size=3))[::-1]


def told(app):
    return [(each.action, each.target, each.taken) for each in trail(app)]


def declare(app):
    app.schedule("0 3 * * *", app.job(name="charge", queue="payments")(lambda: None).prepare())
    app.queue("payments", breaker=Breaker(per_tenant=True))
    app.store.put([BINDINGS.put("shop", "orders", BindingSettings("events", ("orders",), ("charge",)))])
    announce(app)


@pytest.mark.every_store
def test_the_pause_calls_act_and_are_recorded(app):
    def paused():
        queues = PAUSED_QUEUES.values(app.store, "shop")[""].queues
        return [*queues, *PAUSED_BINDINGS.read(app.store, "shop"), *PAUSED_SCHEDULES.read(app.store, "shop")]

    declare(app)
    trip(app, "payments", "7", "8")
    app.pause_queue("default", by="deploy")
    app.pause_binding("orders")
    app.pause_schedule("charge")
    assert paused() == ["shop.default", "orders", "charge"]
    handle = app.run_schedule("charge")
    assert (handle.name, handle.state()) == ("charge", "enqueued")
    app.resume_queue("default")
    app.resume_binding("orders")
    app.resume_schedule("charge")
    assert paused() == []
    app.reset_breaker("payments", tenant=7)
    assert list(tenant_circuits("payments").read(app.store, "shop")) == ["8"]

    assert told(app) == [
        ("queues pause", {"queue": "shop.default"}, None),
        ("bindings pause", {"binding": "orders"}, None),
        ("schedules pause", {"schedule": "charge"}, None),
        ("schedules run", {"schedule": "charge"}, 1),
        ("queues resume", {"queue": "shop.default"}, None),
        ("bindings resume", {"binding": "orders"}, None),
        ("schedules resume", {"schedule": "charge"}, None),
        ("queues reset", {"queue": "payments", "tenant": "7"}, None),
    ]
    named, unnamed, *_ = trail(app)
    assert (named.who, named.via, named.outcome) == ("deploy", "python", "done")
    assert unnamed.who == unnamed.origin.partition("@")[0] == getpass.getuser()
    assert abs(named.at - app.store.info().now) < 3600


@pytest.mark.one_store
def test_a_mistake_or_a_dry_run_does_nothing_and_leaves_no_record(app):
    declare(app)
    finish(app, [job()])
    for call, name, complaint in [
        (app.pause_queue, "paymnts", "Did you mean 'payments'"),
        (app.pause_queue, None, "A queue's name must be"),
        (app.resume_binding, "order", "Did you mean 'orders'"),
        (app.run_schedule, "chrage", "Did you mean 'charge'"),
        (lambda name: app.reset_breaker(name, tenant="a"), "default", "no breaker with per_tenant"),
        (lambda by: app.find(state="failed").delete(by=by), "", "by must be"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            call(name)
    app.find(state="failed").delete(dry_run=True)
    assert (trail(app), counts(app)) == ([], {"failed": 1})


@pytest.mark.one_store
def test_an_action_on_jobs_records_its_selection_and_what_it_took(app):
    many = finish(app, [job()] * 150)
    finish(app, [job(key=b"\xff", order_hash=1)], hold=True)
    app.find(id=many).limit(120).retry(out_of_order=True)
    app.find(key=b"\xff", until="2999-01-01T01:00+01:00").cancel()
    app.find(source="line\nbreak\x00\ud800").delete()

    retry, cancel, delete = trail(app)
    listed = ",".join(map(str, many[:100]))
    assert retry.target == {"id": f"{listed} and 50 more", "limit": "120", "out_of_order": "True"}
    assert (retry.action, retry.taken) == ("jobs retry", 120)
    assert cancel.target == {"key": r"\xff", "until": "2999-01-01T00:00:00+00:00"}
    assert (cancel.taken, cancel.note) == (1, "unblocked 1")
    assert (delete.target, delete.taken) == ({"source": r"line\nbreak\x00\ud800"}, 0)


@pytest.mark.one_store
@pytest.mark.parametrize(
    ("error", "outcome"), [(StoreUnavailable, "failed"), (KeyboardInterrupt, "interrupted")]
)
def test_an_action_that_stops_half_way_records_how_far_it_got(app, monkeypatch, error, outcome):
    def delete_twice(name, ids, real=app.store.delete):
        if counts(app) == {"failed": 1}:
            raise error("password=hunter2")
        return real(name, ids)

    finish(app, [job()] * 5)
    monkeypatch.setattr(paging, "PAGE", 2)
    monkeypatch.setattr(app.store, "delete", delete_twice)
    with pytest.raises(error):
        app.find(state="failed").delete()
    assert [(each.outcome, each.taken, each.note) for each in trail(app)] == [(outcome, 4, error.__name__)]


@pytest.mark.one_store
def test_nothing_is_done_that_cannot_be_recorded_and_a_lost_ending_hides_no_outcome(app, monkeypatch, caplog):
    def put(puts, real=app.store.put):
        if refused in puts[0].value:
            raise StoreUnavailable("It is down.")
        real(puts)

    finish(app, [job()])
    monkeypatch.setattr(app.store, "put", put)
    refused = b'"running"'
    with pytest.raises(StoreUnavailable):
        app.find(state="failed").delete()
    refused = b'"done"'
    assert app.find(state="failed").delete().taken == 1
    assert [(each.outcome, each.taken) for each in trail(app)] == [("running", 1)]
    assert "The audit trail lacks the end of `jobs delete`" in caplog.text


KILLED = """
import os, signal
from shop import app
from nexjob_core.admin import paging

paging.PAGE, real, pages = 2, app.store.delete, iter(range(9))
app.store.delete = lambda *given: real(*given) if next(pages) < 2 else os.kill(os.getpid(), signal.SIGKILL)
app.find(state="failed").delete(by="cleaner")
"""


@pytest.mark.every_store
def test_an_action_whose_process_is_killed_leaves_its_record(project, store_url):
    app = project.write('app = App("shop")', store_url)
    finish(app, [job()] * 5)
    assert project.python(KILLED, "killed").wait(60) == -9

    assert counts(app) == {"failed": 1}
    assert [(each.who, each.outcome, each.taken) for each in trail(app)] == [("cleaner", "running", 4)]
    app.store.clock.advance(audit.SILENCE + 1)
    assert trail(app)[0].outcome == "interrupted"


@pytest.mark.every_store
def test_records_go_with_their_retention_and_belong_to_one_app(make_app, app):
    neighbour = make_app(app.store, "shop2")
    app.store.clock.advance(-91 * 86400)
    neighbour.pause_queue("default")
    for days in (0, 0, 0, 2, 89):
        app.store.clock.advance(days * 86400)
        app.pause_queue("default", by=f"after {days}")

    def left_by(**retention):
        list(purge_pass(app.store, "shop", Retention(batch=2, **retention).over(app.settings.retention)))
        return [each.who for each in trail(app)]

    assert len(left_by(audit=None)) == 5
    assert left_by() == ["after 2", "after 89"]
    assert left_by(audit=timedelta(days=1)) == ["after 89"]
    assert len(trail(neighbour)) == 1


@pytest.mark.one_store
def test_the_live_worker_that_keeps_records_longest_decides(make_app, app):
    keeper = make_app(app.store, "shop", retention=Retention(audit=None))
    app.store.clock.advance(-91 * 86400)
    app.pause_queue("default")
    app.store.clock.advance(91 * 86400)
    with keeper.running():
        wait_until(lambda: live_processes(app.store, "shop"))
        list(purge_pass(app.store, "shop", app.settings.retention))

    assert len(trail(app)) == 1


SHOP = """
from nexjob_connectors.kafka import Kafka
from nexjob_triggers.kafka import KafkaTrigger

app = App("shop")

@app.job(queue="payments")
def charge(body: str):
    pass

app.bind(KafkaTrigger(app.connector("events", Kafka("kafka.invalid:9092")), "orders"), charge)
"""


@pytest.mark.one_store
def test_commands_are_recorded_with_no_part_of_a_message_and_the_command_shows_them(project, store_url):
    app = project.write(SHOP, store_url)
    app.store.clock.advance(-7200)
    app.pause_queue("payments", by="[red]deploy")
    app.store.put([BINDINGS.put("shop", "old", BindingSettings("events", ("old",), ()))])
    parts = "--lines", "--key=secret-key", "--header=token=secret-header"
    project.run("send", "shop:app", "orders", "-", *parts, input="secret-body\nsecret-body\n")
    project.run("jobs", "cancel", "shop:app", "--binding=orders", NEXJOB_OPERATOR="on-call")
    project.run("bindings", "forget", "shop:app", "old")

    shown = project.run("audit", "shop:app", "--json", "--since=1h").stdout
    assert [(it["who"], it["via"], it["action"], it["target"], it["taken"]) for it in json.loads(shown)] == [
        (getpass.getuser(), "cli", "bindings forget", {"binding": "old"}, None),
        ("on-call", "cli", "jobs cancel", {"binding": "orders"}, 2),
        (getpass.getuser(), "cli", "send", {"binding": "orders", "file": "-"}, 2),
    ]
    assert "secret" not in shown
    *_, row = project.run("audit", "shop:app", "--until=1h").stdout.splitlines()
    assert re.search(r"\[red\]deploy +python, \S+ +queues pause +queue=payments +done", row)
    done = project.run("audit", "shop:app", f"--who={getpass.getuser()}", "--limit=1")
    assert ("forget" in done.stdout, "send" in done.stdout, "Raise --limit" in done.stderr) == (
        True,
        False,
        True,
    )


@pytest.mark.one_store
def test_the_dashboards_actions_are_recorded_and_shown_as_text(app, client_of):
    declare(app)
    finish(app, [job(tags=("<i>",))] * 2)
    client = client_of(app, user=lambda request: "<b>on-call")
    for path in ("queues/reset?name=payments", "schedules/run?name=charge", "forget/binding?name=orders"):
        client.post(path)
    client.post("schedules/run?name=charge")
    client.post("jobs/retry?tag=<i>")
    wait_until(lambda: "Retried 2 jobs." in text_of(client.get("jobs")))

    assert [(each.action, each.outcome, each.taken) for each in trail(app)] == [
        ("queues reset", "done", None),
        ("schedules run", "done", 1),
        ("bindings forget", "done", None),
        ("schedules run", "failed", 0),
        ("jobs retry", "done", 2),
    ]
    assert "jobs retry done <b>on-call dashboard, testclient tag <i> 2" in text_of(client.get("audit"))


class Nameless(BaseUser):
    is_authenticated = True


class ByHeader(AuthenticationBackend):
    async def authenticate(self, conn):
        return AuthCredentials(), SimpleUser(
            conn.headers["x-user"]
        ) if "x-user" in conn.headers else Nameless()


@pytest.mark.one_store
def test_the_dashboards_user_is_the_best_name_that_it_has(app):
    async def from_session(request):
        return request.headers.get("x-session")

    site = Starlette()
    site.add_middleware(AuthenticationMiddleware, backend=ByHeader())
    site.mount("/", dashboard := Dashboard(app, password="hunter2", user=from_session))
    client = PageClient(dashboard, site)
    for typed, headers in [
        ("typed", {"x-session": "hook", "x-user": "middleware"}),
        ("typed", {"x-user": "middleware"}),
        ("typed\n", {}),
        ("", {}),
        ("hunter2", {}),
    ]:
        client.post("queues/pause?name=default", auth=(typed, "hunter2"), headers=headers)

    assert [each.who for each in trail(app)] == ["hook", "middleware", r"typed\n", "anonymous", "anonymous"]


@pytest.mark.every_store
def test_the_page_reads_only_its_own_records(app, client_of, monkeypatch):
    def numbers(response):
        return list(map(int, re.findall(r"user-(\d+)", text_of(response))))

    monkeypatch.setattr(audit_page, "PAGE", 4)
    for number in range(20):
        app.pause_queue("default", by=f"user-{number}")
        app.store.clock.advance(3600 * (number == 5))
    client, read = client_of(app), spy(monkeypatch, app.store, "shared_values")

    pages = [client.get("audit")]
    while "Older" in pages[-1].text:
        pages.append(client.get(url_of(pages[-1], r'href="([^"]+)">Older')))
    assert [number for page in pages for number in numbers(page)] == list(range(20))[::-1]
    assert (len(read), max(read)) == (5, 6)
    assert numbers(client.get("audit?until=30m")) == [5, 4, 3, 2]
    assert "not the id of a record" in text_of(client.get("audit?start=%00"), 400)
    assert "Until takes a time" in text_of(client.get("audit?until=soon"), 400)
