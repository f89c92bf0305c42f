"""The stories of the pages on writing jobs and binding messages to them."""

import gzip
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx

from nexjob_core import Properties, current_job
from tests.docs.stories import CHARGE, ORDER, destinations, handle, states, story
from tests.servers.waiting import wait_until


def answer_with(monkeypatch, respond):
    """Has `respond` answer the calls of `httpx.get` and `httpx.post`. Returns the list of their requests."""
    requests = []
    client = httpx.Client(transport=httpx.MockTransport(lambda it: requests.append(it) or respond(it)))
    monkeypatch.setattr(httpx, "get", client.get)
    monkeypatch.setattr(httpx, "post", client.post)
    return requests


@story("jobs")
def _(page):
    harness = page.run()
    assert harness.enqueued("charge")[0] == CHARGE
    assert states(harness, "charge") == ["enqueued", "scheduled", *["enqueued"] * 1001]
    assert states(harness, "bind_book") == ["waiting"]
    page["reserve"].enqueue(19)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(page["checkout"])
        wait_until(lambda: harness.enqueued("total"))
        harness.drain(timeout=120)
        assert waiting.result() == 1200
    assert states(harness, "bind_book") == ["succeeded"]
    assert harness.enqueued("charge")[-1] == {"order_id": 19, "cents": 1200}


@story("failures")
def _(page, caplog, monkeypatch):
    answer_with(monkeypatch, lambda request: httpx.Response(402 if b"1200" in request.content else 503))
    harness = page.run()
    declined, _ = page["charge"].enqueue(17, 1200), page["charge"].enqueue(18, 0)
    harness.drain(over=2 + 4 + 8 + 16, tolerate=(page["Declined"], httpx.HTTPStatusError))
    assert [job.attempts for job in harness.jobs("charge", state="failed")] == [1, 5]
    assert f"Job {declined.id} failed: no funds" in caplog.text

    statuses = {"GET": iter([202, 200]), "POST": iter([429, 200])}
    answer_with(
        monkeypatch, lambda it: httpx.Response(next(statuses[it.method]), headers={"Retry-After": "30"})
    )
    jobs = [page[name].enqueue("https://partner.invalid") for name in ("download_report", "call_partner")]
    harness.drain(over=29)
    assert [job.state() for job in jobs] == ["scheduled"] * 2
    harness.drain(over=2)
    assert [job.state() for job in jobs] == ["succeeded"] * 2


@story("order")
def _(page):
    harness = page.run()
    for customer in ("ann", "ann", "bob", "customer-4"):
        harness.send("orders", "", headers={"customer": customer})
    assert states(harness, "charge") == ["enqueued", "waiting", "enqueued"]
    assert states(harness, "record_order") == ["enqueued", "waiting", "enqueued", "enqueued"]


@story("batches")
def _(page):
    harness = page.run()
    for id, price in enumerate([5, -1, 7]):
        harness.send("products", {"id": id, "price": price})
    harness.drain(tolerate=ValueError)
    assert states(harness) == ["succeeded", "scheduled", "succeeded"]
    assert [message.json() for message in harness.published()] == [0, 2]


@story("long-jobs")
def _(page, monkeypatch):
    page.store = None
    monkeypatch.setenv("NEXJOB_SHUTDOWN_TIMEOUT", "0")
    page.run()
    app, written, write_page = page["app"], [], page["write_page"]

    def write_and_stall(number):
        write_page(number)
        written.append(number)
        if number == 1:
            wait_until(lambda: current_job().cancelled)

    page.give(write_page=write_and_stall)
    export = page["export"].enqueue(4)
    with app.running():
        wait_until(lambda: written == [0, 1])
    assert (written, export.state()) == ([0, 1], "enqueued")
    with app.running():
        assert export.wait() == "succeeded"
    assert written == [0, 1, 2, 3]


@story("middleware")
def _(page, monkeypatch, caplog):
    posted, client = [], httpx.AsyncClient
    transport = httpx.MockTransport(lambda request: posted.append(request.url) or httpx.Response(200))
    monkeypatch.setattr(httpx, "AsyncClient", partial(client, transport=transport))
    caplog.set_level(logging.INFO)
    harness = page.run()
    page["call_back"].enqueue("https://shop.invalid/done")
    harness.drain()
    assert posted == ["https://shop.invalid/done"]
    assert "call_back took" in caplog.text


@story("schedules")
def _(page):
    harness = page.run()
    harness.drain(over=30)
    assert harness.enqueued("poll") == [{"region": "eu"}] * 3


@story("throttles")
def _(page, monkeypatch):
    requests = answer_with(monkeypatch, lambda _: httpx.Response(503 if len(requests) <= 5 else 200))
    harness = page.run()
    for id in range(5):
        page["charge"].enqueue(id, 1200), page["refund"].enqueue(id)
    harness.drain(over=59, tolerate=httpx.HTTPStatusError)
    assert len(requests) == 5
    harness.drain(over=300)
    assert states(harness) == ["succeeded"] * 10


@story("tenants")
def _(page, monkeypatch):
    requests = answer_with(monkeypatch, lambda it: httpx.Response(503 if "acme" in it.url.host else 200))
    harness = page.run()
    for id, account in enumerate(["acme"] * 5 + ["globex"]):
        for _ in range(2):
            harness.send("events", {"event_id": id, "account": {"id": account}})
    harness.drain(over=10, tolerate=httpx.HTTPStatusError)
    assert sorted(request.url.host for request in requests) == ["acme.example"] * 3 + ["globex.example"] * 2


@story("bindings")
def _(page, capsys):
    harness = page.run()
    handle(harness, "orders", "first")
    assert capsys.readouterr().out == "first\n"
    assert [job.name for job in harness.send("returns", "")] == ["book", "notify"]


@story("bodies")
def _(page, capsys):
    harness = page.run()
    handle(harness, "payments", {"type": "disputed", "reason": "late"})
    handle(harness, "ticks", page["Timestamp"](seconds=6))
    handle(harness, "invoices", '<invoice number="A1"/>')
    handle(harness, "packed-orders", gzip.compress(json.dumps(ORDER).encode()))
    handle(harness, "timers", page["Duration"](seconds=9), protobuf_type="google.protobuf.Duration")
    assert capsys.readouterr().out == "Disputed(type='disputed', reason='late')\nA1\n17\nDuration 9\n"
    assert [message.body for message in harness.published()] == [b"\x08\x07"]


@story("fields")
def _(page):
    harness = page.run()
    for kind, id in [("paid", 1), ("paid", 1), ("ping", 2), ("paid", 3)]:
        harness.send("hooks", {"type": kind, "event_id": id, "account": {"id": "acme"}})
    assert [(job.state, job.tenant) for job in harness.jobs()] == [("enqueued", "acme"), ("waiting", "acme")]


@story("routing")
def _(page):
    harness = page.run()
    harness.send("clicks", "click")
    harness.send("uploads", "", headers={"type": "scan"})
    harness.send("uploads", "")
    harness.send("orders", b"\xff")
    harness.drain(tolerate=page["BadMessage"])
    assert [job.name for job in harness.jobs(state="succeeded")] == ["scan", "other"]
    assert destinations(harness) == [page["events"].topic("clicks"), page["events"].topic("orders.dead")]
    origin = json.loads(harness.published()[1].header("nexjob-origin"))
    assert list(origin) == ["job", "id", "attempts", "source"]


@story("pipelines")
def _(page, postgres):
    page.store = postgres.url
    harness = page.run()
    harness.sql("create table ledger (id int, cents int)")
    handle(harness, "orders", ORDER, key="ann")
    assert harness.sql("table ledger") == [(17, 1200)]
    assert [(message.key, message.json()["id"]) for message in harness.published()] == [(b"ann", 17)]
    assert harness.enqueued("charge") == [CHARGE]
    handle(harness, "questions", "?", properties=Properties(message_id="q-1"))
    assert harness.published()[-1].properties.correlation_id == "q-1"


@story("renaming")
def _(page):
    page.run()
    assert page["send_bill"].enqueue("ann").name == "send_invoice"
    assert page["send_receipt"].aliases == ("mail_receipt",)
