"""Every gap is kept, and adds up, until someone acknowledges it."""

import re

import pytest
from confluent_kafka import TopicPartition

from nexjob_core.errors import Conflict
from nexjob_core.fleet.audit import records
from nexjob_core.fleet.gaps import LONGEST_TEXT, adding_gaps
from nexjob_core.fleet.shared import BINDINGS, GAPS
from nexjob_core.fleet.values import BindingSettings, Kind
from nexjob_core.store import Put
from tests.dashboard.helpers import text_of, url_of
from tests.kafka.harness import Shop, numbered, send


def add_gap(app, text="Offsets 3 to 5 are gone.", lost=3):
    app.store.put([adding_gaps(app.store, app.name, "orders", [text], lost)])


def test_all_71_records_that_retention_took_are_named_and_counted(kafka, tmp_path, views_of):
    topic = kafka.create_topic(partitions=1)
    shop = Shop(f"sqlite:///{tmp_path}/jobs.db", kafka.servers, topic)
    shop.drain()
    for count, end in ((49, 49), (22, 71)):
        send(kafka.servers, topic, numbered("lost", count))
        [answer] = kafka.admin.delete_records([TopicPartition(topic, 0, end)]).values()
        answer.result(60)
        shop.drain()
    views = views_of(shop.app)

    with shop:
        shop.settle()
        for text in (text_of(views.page()), views.run("status").stdout, views.run("doctor").stdout):
            assert "has had 2 gaps, of at least 71 messages" in text
            assert re.findall(r"deleted offsets (\d+) to (\d+)", text) == [("0", "48"), ("49", "70")]
        assert views.run("doctor").exit_code == 1
        assert shop.runtime.alerts() == []

        assert "2 gaps, of at least 71 messages" in views.run("bindings", "acknowledge", topic).stdout

        assert "gap" not in views.alerts()
    (record,) = records(shop.app.store, "shop", size=10)
    assert (record.action, record.via, record.target) == ("bindings acknowledge", "cli", {"binding": topic})
    assert "71 messages: Kafka deleted offsets 0 to 48" in record.note
    shop.app.close()


@pytest.mark.every_store
def test_a_gap_of_the_released_version_shows_and_is_added_to(app, views):
    app.store.put([Put("shop/gap/orders", b'{"text":"The first is gone."}')])
    app.store.clock.advance(3600)
    first = views.alerts()["gap"]
    add_gap(app)

    both = views.alerts()["gap"]

    assert (first["title"], first["cause"]) == ("The binding orders has had 1 gap", "The first is gone.")
    assert both["cause"] == "The first is gone. Offsets 3 to 5 are gone."
    assert both["since"] < app.store.info().now - 3500
    app.acknowledge_gaps("orders", by="on call")
    assert views.alerts() == {}
    assert [record.who for record in records(app.store, "shop", size=10)] == ["on call"]


@pytest.mark.one_store
def test_gaps_are_bounded_in_size_and_two_triggers_lose_none(app):
    for number in range(300):
        add_gap(app, f"Gap {number} {'x' * 100}.")
    slower = adding_gaps(app.store, app.name, "orders", ["Another."], 1)
    add_gap(app, "The last.")

    with pytest.raises(Conflict):
        app.store.put([slower])

    gap = GAPS.get(app.store, app.name, "orders").value
    assert (gap.count, gap.lost) == (301, 903)
    assert len(gap.text) < LONGEST_TEXT + 10
    assert gap.text.startswith("Gap 0 ")
    assert gap.text.endswith("The last.")


@pytest.mark.one_store
def test_the_button_acknowledges_only_the_gaps_that_were_on_the_page(app, views):
    def press(page):
        token = re.search(r'name="token" value="(.*?)"', page.text)[1]
        return text_of(
            views.client.post(url_of(page, r'action="(.*?acknowledge.*?)"'), data={"token": token})
        )

    add_gap(app, "<b>First</b>.")
    app.store.clock.advance(1)
    page = views.page()
    app.store.clock.advance(1)
    add_gap(app)
    app.store.clock.advance(1)

    assert "&lt;b&gt;First" in page.text
    assert "have changed since you looked" in press(page)
    assert "Acknowledged for orders: 2 gaps" in press(views.page())
    assert views.are_well()


@pytest.mark.one_store
def test_forgetting_a_binding_keeps_its_gaps(app, views):
    app.store.put([BINDINGS.put(app.name, "orders", BindingSettings("events", ("orders",), ("record",)))])
    assert views.run("bindings", "acknowledge", "orders").stdout == "orders has no gap to acknowledge.\n"
    add_gap(app)

    app.operator().forget(Kind.BINDING, "orders")

    assert views.alerts().keys() == {"gap"}
