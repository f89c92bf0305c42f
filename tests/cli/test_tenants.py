"""What the commands show of tenants, and do to them."""

import json

import pytest
from typer.testing import CliRunner

from nexjob_core import Breaker, ConfigError, Retry, RetryLater, Throttle
from nexjob_core.admin import controls
from nexjob_core.admin.tenants import parse_tenant, tenant_label, tripped_breakers
from nexjob_core.cli import cli
from nexjob_core.fleet.shared import BREAKER_SETTINGS, CIRCUITS, THROTTLE_SETTINGS
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import Put, State
from nexjob_core.support.text import tenant_text
from tests.dashboard.helpers import AWKWARD_TENANTS, announce, job, skip_messages, trip, use_permits
from tests.support import all_jobs, counts


@pytest.fixture
def run(monkeypatch):
    """Runs a command on an app in this process, and returns its lines with single spaces."""

    def run(app, *words):
        for module in ("selection", "status", "queues"):
            monkeypatch.setattr(f"nexjob_core.cli.{module}.load_app", lambda target: app)
        done = CliRunner().invoke(cli, words, env={"NEXJOB_APP": "shop"}, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        if "--json" in words:
            return json.loads(done.stdout)
        return [" ".join(line.split()) for line in done.stdout.splitlines()]

    return run


def test_a_label_is_one_visible_line_that_names_only_its_tenant():
    tenants = [*AWKWARD_TENANTS, tenant_text(b"\xff\0"), tenant_text("x" * 300), r'\x22"']
    labels = list(map(tenant_label, tenants))
    assert list(map(parse_tenant, labels)) == tenants
    assert all(label and label.isprintable() and label == label.strip() for label in labels)
    assert [parse_tenant(typed) for typed in ("", "x" * 300, "\udcff\0")] == [
        tenant_text(given) for given in ("", "x" * 300, b"\xff\0")
    ]


@pytest.mark.every_store
def test_jobs_are_selected_by_tenant_and_the_empty_one_is_not_none(app, run):
    none, *ids = app.store.enqueue([job(tenant=tenant) for tenant in (None, *AWKWARD_TENANTS)])
    for id, tenant in zip(ids, AWKWARD_TENANTS, strict=True):
        found = run(app, "jobs", "list", "--json", f"--tenant={tenant_label(tenant)}")
        assert [(each["id"], each["tenant"]) for each in found] == [(id, tenant)]
    assert run(app, "jobs", "show", str(none), "--json")["tenant"] is None

    assert run(app, "jobs", "cancel", "--tenant", "") == ["Cancelled 1 job."]
    assert run(app, "jobs", "replay", "--tenant", "acme") == ["Replayed 0 jobs."]
    assert run(app, "jobs", "replay", "--tenant", '""') == ["Replayed 1 job."]
    assert [each.state for each in all_jobs(app, tenant="")] == ["cancelled", "enqueued"]
    assert run(app, "jobs", "delete", "--tenant", "", "--yes") == ["Deleted 2 jobs."]
    assert counts(app) == {"enqueued": len(AWKWARD_TENANTS)}


@pytest.mark.one_store
def test_a_tenant_is_printed_only_where_there_is_one(app, run):
    (none,) = app.store.enqueue([job()])
    for words in (("jobs", "list"), ("jobs", "show", str(none)), ("status",)):
        assert "tenant" not in "".join(run(app, *words))

    empty, _ = app.store.enqueue([job(tenant=""), job(tenant="[bold]\x1b[2J\n")])
    heading, _, *rows = run(app, "jobs", "list")
    assert heading.startswith("id job queue tenant state")
    assert [row.split()[3] for row in rows] == [r"[bold]\x1b[2J\x0a", '""', "enqueued"]
    assert 'tenant ""' in run(app, "jobs", "show", str(empty))


@pytest.mark.every_store
def test_status_shows_the_largest_tenants_and_what_holds_tenants_back(app, run):
    app.queue("payments", breaker=Breaker(per_tenant=True))
    app.job(name="charge", throttle=Throttle("psp", concurrency=3, per_tenant=True))(lambda: None)
    announce(app)
    app.store.enqueue([job(tenant=f"t{n}") for n in range(12) for _ in range(n)] + [job(tenant="")] * 20)
    trip(app, "payments", "", *(f"t{n}" for n in range(10)))
    trip(app, "payments", "a", circuit=Circuit(Stage.OPEN, until=1))
    trip(app, "payments", "failed once", circuit=Circuit(failures=1))
    trip(app, "payments", "recovered", circuit=Circuit(Stage.RECOVERING, until=1))
    app.store.put([CIRCUITS.put("shop", "payments", Circuit(Stage.HALF_OPEN))])
    use_permits(app, "psp", a=2, b=3)

    found = run(app, "status", "--json")["tenants"]
    assert [each["tenant"] for each in found["largest"]] == ["", *(f"t{n}" for n in range(11, 2, -1))]
    assert [each["stage"] for each in found["breakers"]["payments"]] == ["open"] * 11 + ["half-open"]
    assert found["throttles"] == {"psp": 5}
    assert set(run(app, "status")) > {
        '"" 20',
        '"" payments open',
        "psp (per tenant) 5",
    }
    assert {alert["title"] for alert in run(app, "status", "--json")["alerts"]} > {
        "The breaker of payments is half-open for jobs with no tenant",
        "The breaker of payments holds back 12 tenants",
    }


@pytest.mark.one_store
def test_status_counts_skipped_messages_once_there_are_some(app, run):
    skip_messages(app, 0, 0)
    assert "binding jobs state triggers lag a minute" in run(app, "status")
    skip_messages(app, 1200, 34)
    assert "orders charge starting 2 0 1,234" in run(app, "status")
    assert run(app, "status", "--json")["bindings"][0]["skipped"] == 1234


@pytest.mark.one_store
def test_a_reset_lets_one_tenant_or_all_go_on_in_a_running_worker(fleet, run):
    app = fleet.app
    app.queue("default", breaker=Breaker(failures=1, open_for=3600, per_tenant=True))
    fleet.declare(retry=Retry(attempts=1))
    worker = fleet.worker()
    for tenant in ("", "a", "b"):
        fleet.receive(None, tenant=tenant)
    fleet.work(0.2, worker)
    worker.end(*worker.running, error=OSError())
    fleet.work(0.2, worker)
    assert run(app, "jobs", "retry", "--tenant", "a") == ["Retried 1 job."]
    assert run(app, "jobs", "retry", "--state", "failed") == ["Retried 2 jobs."]

    def succeeded_after(*options):
        (told,) = run(app, "queues", "reset", "default", *options)
        fleet.work(2, ending=[worker])
        done = all_jobs(app, states=(State.SUCCEEDED,))
        return told.removeprefix("The breaker of shop.default "), [each.tenant for each in done]

    assert succeeded_after("--tenant", "c") == ("was already closed for the tenant c.", [])
    assert succeeded_after("--tenant", "") == ('is closed for the tenant "".', [""])
    assert succeeded_after() == ("is closed for every tenant.", ["", "a", "b"])


@pytest.mark.every_store
def test_a_reset_recalls_the_canaries_of_its_own_queues_tenants(app, monkeypatch):
    monkeypatch.setattr(controls, "CIRCUITS_AT_ONCE", 2)
    for queue in ("pay", "payments"):
        app.queue(queue, breaker=Breaker(per_tenant=True))
        for tenant in ("", "a", "ab", "b/c"):
            (id,) = app.store.enqueue([job(queue=queue, tenant=tenant, delay=3600)])
            trip(app, queue, tenant, circuit=Circuit(Stage.HALF_OPEN, canaries=(id,)))
    announce(app)

    def left():
        tripped = tripped_breakers(app.store, "shop", 0)
        return len(tripped["pay"]), len(tripped["payments"]), counts(app)["scheduled"]

    controls.reset_tenants_breaker(app.store, "shop", "pay", "a")
    assert left() == (3, 4, 7)
    controls.reset_breaker(app.store, "shop", "pay")
    assert left() == (0, 4, 4)


@pytest.mark.one_store
def test_a_breaker_that_all_tenants_share_is_not_reset_for_one(app, run):
    app.queue("payments", breaker=Breaker())
    with pytest.raises(ConfigError, match="payments has no breaker with per_tenant=True"):
        run(app, "queues", "reset", "payments", "--tenant", "acme")


@pytest.mark.one_store
def test_the_settings_that_the_first_release_stored_are_not_per_tenant(app):
    stored = {
        BREAKER_SETTINGS: b'{"failures":5}',
        THROTTLE_SETTINGS: b'{"concurrency":3,"rate":null,"per":1.0,"jobs":["charge"]}',
    }
    app.store.put([Put(kind.key("shop", "old"), value) for kind, value in stored.items()])
    assert [kind.values(app.store, "shop")["old"].per_tenant for kind in stored] == [False, False]


@pytest.mark.every_store
def test_status_names_the_reason_of_a_job_that_keeps_asking_to_run_later(fleet, run):
    fleet.declare(retry=Retry(attempts=1))
    fleet.receive(None)
    worker = fleet.worker()
    for _ in range(2):
        fleet.app.store.promote("shop", 100)
        fleet.work(0.1, worker)
        worker.end(*worker.running, error=RetryLater(30, "Not ready"))
        fleet.work(0.1, worker)
        assert any(
            line.endswith("book 0 1 RetryLater: Not ready, in 30 s.") for line in run(fleet.app, "status")
        )
        fleet.pass_time(30)
