import html
import re

import pytest
from msgspec.structs import replace

from nexjob_core import Breaker, Retry, RetryLater, State, Throttle
from nexjob_core.admin import controls
from nexjob_core.app.announcement import announcement
from nexjob_core.dashboard import charts
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import BINDINGS, CIRCUITS, PAUSED_BINDINGS
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.maintenance.schedules import fire_schedules
from nexjob_core.messages.envelope import Envelope, encode_envelope
from nexjob_core.store import Minute
from nexjob_core.store.hashes import broker_ref_of
from tests.dashboard.helpers import SECTIONS, finish, job, listed, record, skip_messages, text_of, url_of
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts


def test_each_filter_selects_its_jobs(app, client_of):
    app.store.put([BINDINGS.put("shop", "orders", BindingSettings("events", ("orders",), ("charge",)))])
    (failed,) = finish(app, [job(key=b"\xff\0k", tags=("eu",))])
    (done,) = finish(app, [job("email", queue="mail")], State.SUCCEEDED)
    (ready,) = app.store.enqueue([job(binding="orders")])
    client = client_of(app)
    for query, ids in {
        "": [ready, done, failed],
        "state=failed&state=succeeded": [done, failed],
        "name=charge&queue=": [ready, failed],
        "queue=mail": [done],
        "tag=eu": [failed],
        "key=%FF%00k": [failed],
        "cause=c1": [failed],
        "binding=orders": [ready],
        "binding=orders&name=email": [],
        f"below={done}": [failed],
        "since=1h&until=2999-01-01": [ready, done, failed],
        "until=2020-01-01T10:00": [],
    }.items():
        assert listed(client.get(f"jobs?{query}")) == ids, query
    assert "Enqueued 1 Processing 0 Succeeded 0 Failed 1" in text_of(client.get("jobs?name=charge"))
    for query, told in {
        "state=faild": "Did you mean 'failed'?",
        "since=yesterday": "Since takes a time",
        "name=%00": "printable",
        f"id={'9' * 30}": "is not a job's id",
    }.items():
        assert told in text_of(client.get(f"jobs?{query}"), 400)
    assert "Did you mean 'orders'?" in text_of(client.get("jobs?binding=order"))


def test_a_time_filter_finds_its_place_among_many(app, client_of, monkeypatch):
    monkeypatch.setattr("nexjob_core.admin.paging.CLOSE_ENOUGH", 2)
    app.store.clock.advance(-4.5 * 3600)
    hours = []
    for _ in range(4):
        hours.append(app.store.enqueue([job()] * 40)[::-1])
        app.store.clock.advance(3600)
    client = client_of(app)
    assert listed(client.get("jobs?since=3h&until=2h")) == hours[2]
    first = client.get("jobs?until=3h")
    older = html.unescape(re.search(r'href="([^"]+)">Older', first.text)[1])
    assert listed(first) + listed(client.get(f"http://localhost{older}")) == hours[1] + hours[0]


def test_one_box_finds_an_id_a_key_or_a_position(app, client_of):
    a, b, c, keyed, message = app.store.enqueue(
        [
            record("orders", 1, 700),
            record("orders", 2, 700),
            record("eu:refunds", 2, 700),
            job(key=b"700"),
            job(broker_ref=broker_ref_of("urn:7:1")),
        ]
    )
    client = client_of(app)

    def found(text):
        response = client.get("search", params={"find": text})
        return int(one[1]) if (one := re.search(r"jobs/(\d+)$", response.url.path)) else listed(response)

    assert found("700") == [c, b, a, keyed]
    assert found("2:700") == [c, b]
    assert found("orders:700") == [b, a]
    assert found(" orders:2:700 ") == b
    assert found("eu:refunds:2:700") == c
    assert found("urn:7:1") == message
    assert found(f"#{keyed}") == keyed
    for nothing in ("orders:3:700", "9" * 5000, "\0", "²", ""):
        assert found(nothing) == []


@pytest.mark.parametrize(
    ("body", "encoding", "shown"),
    [
        (b'{"a":1.10}', "utf-8", '{ "a": 1.10 }'),
        ("café".encode("utf-16"), "utf-16", "café"),
        (b"\xff\x00A", "utf-8", "00000000 ff 00 41 ..A"),
        (b"[" * 100_000, "utf-8", "only the start"),
        (b"x" + "é".encode() * 3_000_000, "utf-8", "xéééé"),
        (b"", "utf-8", "It is empty."),
        (None, "utf-8", "It is null."),
    ],
    ids=["json", "utf-16", "binary", "deep", "huge", "empty", "null"],
)
def test_any_message_gives_a_sound_and_bounded_page(shop, client_of, body, encoding, shown):
    headers = [(b"\xff", b"\xfe" * 5000), *[("n", n) for n in range(5000)]]
    envelope = encode_envelope(Envelope("orders", encoding, 1e19, {}, headers))
    (id,) = shop.store.enqueue([job(body=body, key=b"\xff" * 10_000, envelope=envelope)])
    client = client_of(shop)
    assert shown in text_of(client.get(f"jobs/{id}"))
    for view in ("json", "text", "hex"):
        assert len(client.get(f"jobs/{id}?view={view}").raise_for_status().content) < 100_000
    saved = client.get(f"jobs/{id}/body")
    assert (saved.content, saved.headers["content-type"]) == (body or b"", "application/octet-stream")


def test_thousands_of_queues_and_causes_give_bounded_pages(shop, client_of):
    finish(shop, [job(f"job-{n}", queue=f"queue-{n:04}") for n in range(2000)], State.SUCCEEDED)
    for n in range(45):
        finish(shop, [job()], cause=f"c{n}")
    client = client_of(shop)
    for path in SECTIONS:
        assert len(client.get(path).raise_for_status().content) < 150_000, path
    assert "41 to 45 of 45" in text_of(client.get("failures?from=40"))
    assert "queue-1999" in text_of(client.get("queues?q=E-1999"))


def test_a_blocked_key_shows_its_cause_and_can_be_freed(app, client_of):
    head, second, _ = finish(app, [job(key=b"customer-1", order_hash=1)] * 3, hold=True)
    client = client_of(app)
    assert re.search(rf"customer-1 failed charge #{head} Holds the key .* 2 ", text_of(client.get("blocked")))
    assert "Failed jobs hold 1 key" in text_of(client.get(""))
    controls.set_paused(app.store, "shop", "payments", True)
    behind = client.get(f"jobs/{second}")
    assert listed(behind) == [head]
    assert "Its queue is paused. No live worker runs this job" in text_of(behind)
    client.post(f"jobs/cancel?id={head}")
    wait_for_counts(app, failed=1, enqueued=1, waiting=1)


@pytest.mark.every_store
def test_a_stores_url_is_enough_to_see_and_steer(make_app, store_url, client_of):
    app, billing = make_app(store_url), make_app(store_url, "billing")
    app.queue("mail", breaker=Breaker(failures=1, open_for=3600))
    email = app.job(name="email", queue="mail", retry=Retry(attempts=1))(lambda: 1 / 0)
    report = app.job(name="report", throttle=Throttle("psp", concurrency=3, rate=100))(lambda: None)
    app.schedule("0 3 1 1 *", report.prepare(), zone="Europe/Paris")
    app.store.put([BINDINGS.put("shop", "orders", BindingSettings("events", ("orders",), ("email",)))])
    client = client_of(store_url)
    assert "No app yet" in text_of(client.get("http://localhost/"))
    with app.running(concurrency=7), billing.running():
        email.enqueue().wait()
        wait_until(lambda: CIRCUITS.read(app.store, "shop") and live_processes(app.store, "billing"))
        assert 'href="/apps/billing/"' in client.get("").text
        assert re.search(r"alive \d of 7 all", text_of(client.get("workers")))
        assert "psp active report 0 of 3 100 in 1 s" in text_of(client.get("throttles"))
        assert re.search(
            r"active report .* 0 3 1 1 \* Europe/Paris .*-01-01 02:00:00 UTC",
            text_of(client.get("schedules")),
        )
        assert "breaker open" in text_of(client.get("queues"))
    assert "Breaker closed: 0 of 1 failure" in text_of(client.post("queues/reset?name=mail&back=queues"))
    assert "Resume" in text_of(client.post("bindings/pause?name=orders&back=bindings"))
    assert list(PAUSED_BINDINGS.read(app.store, "shop")) == ["orders"]
    assert "has no queue 'nope'" in text_of(client.post("queues/pause?name=nope"), 404)
    assert "Stored job" in text_of(client.post("schedules/run?name=report"))
    assert "does not overlap" in text_of(client.post("schedules/run?name=report"))
    assert counts(app) == {"failed": 1, "enqueued": 1}


def test_a_binding_counts_skipped_messages_once_there_are_some(shop, client_of):
    client = client_of(shop)
    skip_messages(shop, 0, 0)
    assert "Skipped" not in text_of(client.get("bindings"))
    skip_messages(shop, 1200, 34)
    assert "Skipped 1,234 messages" in text_of(client.get("bindings"))


@pytest.mark.every_store
@pytest.mark.parametrize("tenant", [None, "acme"])
def test_a_job_that_keeps_asking_to_run_later_stays_among_the_failures(fleet, client_of, tenant):
    fleet.declare(retry=Retry(attempts=1))
    (id,), worker = fleet.receive(None, tenant=tenant), fleet.worker()

    def is_shown():
        shown = text_of(client_of(fleet.app).get("failures"))
        return "RetryLater Not ready, in 30 s. In book last hour 0 failed 1 retrying" in shown

    for round in range(2):
        fleet.pass_time(30)
        fleet.app.store.promote("shop", 100)
        fleet.work(0.1, worker)
        assert is_shown() == bool(round)  # also while it runs again
        worker.end(id, error=RetryLater(30, "Not ready"))
        fleet.work(0.1, worker)
        assert (counts(fleet.app), is_shown()) == ({"scheduled": 1}, True)

    client = client_of(fleet.app)
    client.post(url_of(client.get("failures"), r'action="([^"]+/retry[^"]+)"')).raise_for_status()
    wait_for_counts(fleet.app, enqueued=1)


def test_a_paused_schedule_skips_its_occurrences(shop, client_of):
    shop.schedule("0 3 * * *", shop.job(name="report")(lambda: None).prepare(), overlap=True)
    shop.store.put(announcement(shop.name, shop.declarations, shop.bindings).puts)
    client = client_of(shop)

    def fire(days_later):
        shop.store.clock.advance(days_later * 86400)
        fire_schedules(shop.store, "shop", shop.schedules.values())
        return counts(shop)

    fire(0)
    client.post("schedules/pause?name=report")
    assert fire(2) == {}
    client.post("schedules/resume?name=report")
    assert fire(0) == {}
    assert fire(1) == {"enqueued": 1}


def test_the_charts_draw_the_minutes():
    now = 6000 * 60 + 30
    minute = Minute(6000 * 60, "q", "n", State.SUCCEEDED, "", 30, 6)
    earlier = replace(minute, start=5941 * 60, count=10, wait_seconds=10)
    minutes = [minute, earlier, replace(earlier, state=State.FAILED), replace(earlier, start=5940 * 60)]
    throughput, failures, wait = charts.charts(minutes, now, 1)
    assert (throughput.headline, throughput.top) == ("40", "30")
    assert [bar.heights for bar in throughput.bars] == [[33.3], *[[0]] * 58, [100]]
    assert failures.bars[0].label == "03:01 UTC: 10 failed, 0 retried"
    assert (wait.headline, wait.bars[-1].label) == ("520 ms", "04:00 UTC: 200 ms wait")


def test_an_outage_of_the_store_is_named_and_passes(own_postgres, make_app, client_of):
    client = client_of(make_app(own_postgres.url))
    text_of(client.get("jobs"))
    own_postgres.crash()
    page = client.get("jobs")
    assert "PostgreSQL is unavailable" in text_of(page, 503)
    assert own_postgres.password not in page.text
    assert re.search("The store does not answer .* First seen at .* Run: nexjob doctor", text_of(page, 503))
    assert client.get("http://localhost/healthz").status_code == 200
    ready = client.get("http://localhost/readyz")
    assert text_of(ready, 503) == "store-unreadable: The store does not answer."
    own_postgres.start()
    assert "No job matches" in text_of(client.get("jobs"))


def test_the_list_of_a_queue_whose_last_job_has_gone_is_empty_and_no_error(shop, client_of):
    page = text_of(client_of(shop).get("jobs?queue=urgent"))
    assert "No job matches" in page
    assert "has no queue 'urgent'" in page
