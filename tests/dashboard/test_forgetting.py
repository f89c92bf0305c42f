"""A binding that has been removed from the code, in the commands and on the page."""

import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core.admin import controls
from nexjob_core.app.announcement import announcement
from nexjob_core.brokers import Position
from nexjob_core.fleet.shared import BINDINGS, GAPS, PROCESSES
from nexjob_core.fleet.values import BindingState, Gap, Process
from nexjob_triggers.kafka import KafkaTrigger
from tests.dashboard.helpers import text_of


@pytest.fixture
def earlier(make_app, shop):
    """The release of `shop` that had the binding, and what its trigger left in the store."""
    app = make_app(shop.opener.url)
    app.bind(KafkaTrigger(app.connector("events", Kafka("127.0.0.1:1")), "orders"), "record")
    binding = app.bindings["orders"]
    app.store.put(
        [
            *announcement(app.name, app.declarations, app.bindings).puts,
            BINDINGS.put("shop", "orders", binding.settings),
            GAPS.put("shop", "orders", Gap("Offsets 3 to 5 are gone.")),
            binding.positions(app.store).swap(Position("orders", "0", b"17")),
        ]
    )
    return app


def test_status_names_the_command_which_keeps_the_positions_and_the_pause(earlier, project):
    project.write('app = App("shop")', earlier.opener.url)
    controls.set_binding_paused(earlier.store, "shop", "orders", True)
    assert "gone for good, run: nexjob bindings forget orders" in project.run("status", "shop:app").stdout

    project.run("bindings", "forget", "shop:app", "orders")

    left = {record.key for record in earlier.store.shared_values("shop/") if "orders" in record.key}
    assert left == {"shop/position/events/orders 0", "shop/paused-binding/orders", "shop/gap/orders"}


def test_the_button_forgets_only_what_is_neither_run_nor_declared(earlier, shop, client_of):
    def forget(client):
        return text_of(client.post("forget/binding?name=orders&back=bindings"))

    declaring, client = client_of(earlier), client_of(shop)
    assert "Forget" not in text_of(declaring.get("bindings"))
    assert "still declares orders" in forget(declaring)

    state = BindingState("orders", earlier.bindings["orders"].settings)
    shop.store.put([PROCESSES.put("shop", "old:1", Process("old", 1, "", 0, 600, None, (state,)))])
    assert "Forget" not in text_of(client.get("bindings"))
    assert "A live process still declares the binding orders" in forget(client)

    shop.store.clock.advance(601)
    assert "Forget" in text_of(client.get("bindings"))
    assert "No bindings" in forget(client)
