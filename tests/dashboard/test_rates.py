"""Each rate on show is that of the thing beside it."""

import re

from nexjob_core import SKIP, Route
from nexjob_core.admin.loads import loads
from nexjob_core.admin.overview import overview
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import PROCESSES
from nexjob_core.fleet.values import BindingSettings, BindingState, Process
from nexjob_core.store import State
from tests.dashboard.helpers import finish, job, text_of
from tests.intake.topics import Topics
from tests.servers.waiting import wait_until


def start_of_a_minute(app):
    app.store.clock.advance(-app.store.info().now % 60 + 1)
    return app.store.info().now // 60 * 60


def rate_ten_seconds_after_a_start(app, jobs):
    with app.running(workers=False):
        (process,) = wait_until(lambda: live_processes(app.store, "shop")).values()
        finish(app, [job()] * jobs, State.SUCCEEDED)
        return loads(app.store, "shop", [], process.started_at + 10)["payments", "charge"].rate


def test_a_first_start_is_measured_from_then(shop):
    start_of_a_minute(shop)
    assert rate_ten_seconds_after_a_start(shop, 100) == 10


def test_a_restart_does_not_put_the_earlier_jobs_into_its_own_few_seconds(shop):
    start_of_a_minute(shop)
    finish(shop, [job()] * 300, State.SUCCEEDED)
    shop.store.clock.advance(30)
    assert 0 < rate_ten_seconds_after_a_start(shop, 100) <= 10


def test_a_route_splits_its_rate_among_its_jobs(shop):
    topics = Topics(shop, "orders")
    shop.bind(
        topics, Route(header="type", jobs={"paid": "pay", "lost": "refund", "new": "open"}, default=SKIP)
    )
    for kind in ["paid"] * 30 + ["lost"] * 10 + ["ping"] * 5:
        topics.put(b"{}", headers=[("type", kind)])

    def has_reported():
        processes = live_processes(shop.store, "shop").values()
        return any(state.stored == 40 for process in processes for state in process.bindings)

    with shop.running(workers=False):
        wait_until(has_reported)
        (binding,) = overview(shop.store, "shop", {}).bindings
    shares = {name: round(rate / binding.rate, 2) for name, rate in binding.job_rates.items()}
    assert shares == {"pay": 0.75, "refund": 0.25, "open": 0}


def test_each_leg_of_the_flow_has_its_own_part_of_a_rate(shop, client_of, monkeypatch):
    states = (
        BindingState("eu", BindingSettings("events", ("eu",), ("charge",)), rate=6),
        BindingState(
            "us",
            BindingSettings("events", ("us",), ("charge", "email")),
            rate=5,
            routed={"charge": 2, "email": 3},
            routed_rates={"charge": 2, "email": 3},
        ),
    )
    now = start_of_a_minute(shop) + 20
    shop.store.put([PROCESSES.put("shop", "p", Process("host", 1, "", 0, 3600, None, states))])
    finish(shop, [job(queue="shop.default")] * 8 * 80, State.SUCCEEDED)
    monkeypatch.setattr("nexjob_core.dashboard.readings.loads", lambda *given: loads(*given[:3], now))

    flow = text_of(client_of(shop).get("")).partition(" Flow ")[2]

    assert re.findall(r"((?:≈ )?[\d.]+)/s", flow) == ["6", "≈ 6", "2", "≈ 2", "3", "0"]
