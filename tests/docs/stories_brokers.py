"""The stories of the brokers' pages, and of change data capture."""

import json

import psycopg

from tests.docs.stories import ORDER, destinations, handle, states, story

BOOKING = ORDER | {"customer": "ann", "region": "eu"}


@story("kafka")
def _(page, capsys):
    harness = page.run()
    page["book"].enqueue(BOOKING)
    handle(harness, "orders", "first", offset=7)
    assert capsys.readouterr().out == "0 7 None () b'first'\n"
    assert destinations(harness) == [page["events"].topic("booked")]


@story("rabbitmq")
def _(page, capsys):
    harness = page.run()
    page["book"].enqueue(BOOKING)
    handle(harness, "orders", "first", routing_key="order.made")
    assert capsys.readouterr().out == "order.made () b'first'\n"
    assert [message.key for message in harness.published()] == [b"ann", None, b"eu"]


@story("change-data-capture")
def _(page, postgres, monkeypatch):
    def send(id, op, email=None):
        change = {"payload": {"op": op, "after": None if op == "d" else {"id": id, "email": email}}}
        harness.send("changes", change if op else None, key=json.dumps({"payload": {"id": id}}))

    monkeypatch.setenv("DATABASE_URL", postgres.url)
    monkeypatch.setenv("KAFKA_SERVERS", "kafka.invalid:9092")
    page.store = postgres.url
    harness = page.run()
    harness.sql(page.page.blocks("sql")[0].text)

    for change in [(1, "r", "old"), (2, "c", "gone"), (1, "u", "new"), (2, "d"), (2, None)]:
        send(*change)
    harness.drain()
    assert harness.sql("table customers") == [(1, "new")]

    for change in [(1, "u", None), (1, "u", "held"), (3, "c", "free")]:
        send(*change)
    harness.drain(over=86_400, tolerate=psycopg.errors.NotNullViolation)
    assert states(harness)[-3:] == ["failed", "waiting", "succeeded"]
    assert harness.sql("table customers order by id") == [(1, "new"), (3, "free")]
