"""What is done with each page's code, and what must come of it. Parameters after `page` are fixtures."""

import asyncio
import inspect
from unittest.mock import Mock

import httpx
from starlette.applications import Starlette

STORIES = {}
ORDER = {"id": 17, "cents": 1200}
CHARGE = {"order_id": 17, "cents": 1200}


def story(name):
    def register(function):
        STORIES[name] = function, list(inspect.signature(function).parameters)[1:]

    return register


def states(harness, job=None):
    return [each.state for each in harness.jobs(job)]


def destinations(harness):
    return [message.destination for message in harness.published()]


def handle(harness, binding, body, **parts):
    """Sends a message, and runs whatever comes of it."""
    harness.send(binding, body, **parts)
    harness.drain()


@story("README")
def _(page, capsys):
    handle(page.run(), "orders", "<order/>")
    assert capsys.readouterr().out == "<order/>\n"


@story("transactions")
def _(page, postgres):
    page.store = postgres.url
    page.harness.sql("create table ledger (id int, cents int); create table orders (like ledger)")
    page.give(url=page.harness.url)
    harness = page.run()
    for id in (17, 18):
        page["book"].enqueue(page["Order"](id, 1200))
    page["unbook"].enqueue(18)
    harness.drain()
    assert harness.sql("table ledger") == harness.sql("table orders") == [(17, 1200)]
    assert harness.enqueued("charge") == [CHARGE]
    assert [message.text for message in harness.published()] == ["ordered"]


@story("sqlalchemy")
def _(page):
    page.harness.sql("create table payments (id int primary key, cents int)")
    harness = page.run()
    for id in (17, 18, 19):
        page["pay"].enqueue(page["Order"](id, 1200))
    harness.drain()
    page["refund"].enqueue(18)
    page["void"].enqueue(19)
    harness.drain()
    assert harness.sql("select * from payments order by id") == [(17, 1200), (18, 0)]


@story("dashboard")
def _(page):
    site, session = Starlette(), {}
    page.give(site=site)
    page.run()

    async def logged_in(scope, receive, send):
        await site(scope | {"session": session}, receive, send)

    async def visit():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(logged_in), follow_redirects=True
        ) as client:
            return (await client.get("http://shop.example.com/ops/jobs/")).status_code

    assert asyncio.run(visit()) == 403
    session["role"] = "operator"
    assert asyncio.run(visit()) == 200


@story("adding-a-store")
def _(page):
    page.run()
    database = Mock()
    backend = page["backend"].__wrapped__(database)
    assert (backend.url, backend.count_traces) == (database.url, database.count_rows_of_jobs)


@story("sqs")
def _(page, capsys):
    handle(page.run(), "orders.fifo", "first", key="ann")
    assert capsys.readouterr().out == "0 b'ann' () b'first'\n"
    assert destinations(page.harness) == [page["aws"].queue("shipments.fifo")]


@story("pubsub")
def _(page, capsys):
    handle(page.run(), "orders", "first", key="ann")
    assert capsys.readouterr().out == "0 b'ann' () b'first'\n"
    assert destinations(page.harness) == [page["gcp"].topic("shipments")]


@story("servicebus")
def _(page, capsys):
    handle(page.run(), "orders", "first", key="ann")
    assert capsys.readouterr().out == "0 b'ann' () b'first'\n"
    assert destinations(page.harness) == [page["bus"].queue("invoices"), page["bus"].topic("booked")]


@story("salesforce")
def _(page, monkeypatch, capsys):
    monkeypatch.setenv("SALESFORCE_CLIENT_ID", "id")
    monkeypatch.setenv("SALESFORCE_CLIENT_SECRET", "secret")
    header = {"changeType": "UPDATE", "recordIds": ["001"], "changedFields": ["Phone"]}
    handle(page.run(), "/data/AccountChangeEvent", {"ChangeEventHeader": header})
    assert capsys.readouterr().out == "UPDATE ['001'] ['Phone']\n"
    assert destinations(page.harness) == [page["placed"], page["accounts"]]
