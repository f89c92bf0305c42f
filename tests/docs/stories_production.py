"""The stories of the tutorial, and of the guides to production and to moving from other tools."""

import os
from unittest.mock import Mock

from starlette.testclient import TestClient

from tests.docs.stories import ORDER, handle, states, story
from tests.support import counts, wait_for_counts


@story("tutorial")
def _(page, monkeypatch):
    """test_tutorial.py follows the page with real processes. This only reaches each statement."""
    page.run()
    first, last = page.harnesses.values()
    handle(first, "orders", {"id": 1, "item": "tea"})
    assert states(first) == ["succeeded"]
    assert page["nexjob_app"].__wrapped__() is page["app"]
    page["test_an_unknown_item_fails_after_two_attempts"](last)
    with monkeypatch.context() as patch:
        patch.setenv("CRASH", "1")
        patch.setattr(os, "_exit", crash := Mock())
        page["test_an_order_is_written_to_the_ledger"](last)
    crash.assert_called_once_with(1)


@story("running")
def _(page):
    page.store = None
    page.run()
    found = counts(page["app"])
    assert found["succeeded"] >= 1
    assert sum(found.values()) == 2


@story("gunicorn")
def _(page):
    page.store = None
    app, charge = page["app"], page["charge"]
    page.run()
    page["site"].post("/orders/{order_id}/payment")(page["pay"])  # the page makes `site` a second time
    with TestClient(page["site"]) as client:
        assert client.post("/orders/17/payment?cents=1200").json() == {"job": 1}
        wait_for_counts(app, succeeded=1)

    page["post_worker_init"](Mock())
    try:
        assert charge.enqueue(18, 500).wait() == "succeeded"
    finally:
        page["worker_exit"](Mock(), Mock())
    assert not app.runtimes


@story("scaling")
def _(page, monkeypatch, capsys):
    monkeypatch.setenv("DATABASE_URL", "memory://")
    monkeypatch.setenv("KAFKA_SERVERS", "kafka.invalid:9092")
    monkeypatch.setenv("PARTITIONS", "0,1")
    handle(page.run(), "orders", "first")
    assert capsys.readouterr().out == "first\n"


@story("tuning")
def _(page):
    page.give(search=(search := Mock()))
    harness = page.run()
    for id in range(3):
        harness.send("products", {"id": id, "price": 5})
    harness.drain()
    search.index_many.assert_called_once_with([page["Product"](id, 5) for id in range(3)])


@story("sharing")
def _(page):
    page.run()
    [job] = page.harnesses[page["billing"]].jobs()
    assert (job.name, job.queue) == ("send_invoice", "invoices")


@story("erasing-data")
def _(page):
    record_order = page["record_order"]
    record_order.using(order_key="customer-4").enqueue("tea")
    record_order.enqueue("for ann@example.com")
    page.harness.drain()
    record_order.using(order_key="customer-4").enqueue("cake")
    other = record_order.using(order_key="customer-5").enqueue("tea")
    harness = page.run()
    assert [job.id for job in harness.jobs()] == [other.id]
    tables = harness.sql("select name from sqlite_master where type = 'table'")
    stored = repr([harness.sql(f"select * from {table}") for (table,) in tables])
    assert [text in stored for text in ("customer-4", "ann@", "customer-5")] == [False, False, True]


@story("failover")
def _(page):
    assert states(page.run()) == ["enqueued"]


@story("from-celery")
def _(page):
    harness = page.run()
    harness.drain(over=59)
    assert states(harness) == ["scheduled"]
    harness.drain(over=1)
    assert states(harness) == ["succeeded"]


@story("from-consumer")
def _(page):
    saved = []
    page.give(save=saved.append)
    handle(page.run(), "orders", ORDER)
    assert saved == [page["Order"](**ORDER)]
