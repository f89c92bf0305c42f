"""Wrong passwords, and empty ones."""

import time
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

from nexjob_core import ConfigError
from nexjob_core.cli.dashboard import serving
from nexjob_core.dashboard import Dashboard, guesses


def browser(dashboard, address="192.0.2.1"):
    return TestClient(dashboard, "http://localhost", client=(address, 1))


def status(client, password):
    return client.get("/static/icon.svg", auth=("ann", password)).status_code


def use_up(client):
    assert [status(client, f"guess {n}") for n in range(guesses.MOST_WRONG)] == [401] * guesses.MOST_WRONG


def test_after_ten_wrong_passwords_an_address_waits(shop, caplog, monkeypatch):
    dashboard = Dashboard(shop, password="sesame")
    stranger = browser(dashboard)
    assert {stranger.get("/").status_code for _ in range(20)} == {401}  # no password is no guess
    use_up(stranger)
    refusal = stranger.get("/", auth=("ann", "sesame"))
    assert (refusal.status_code, 0 < int(refusal.headers["retry-after"]) <= 60) == (429, True)
    assert caplog.messages == ["The dashboard has had 10 wrong passwords from '192.0.2.1'."]
    assert (stranger.get("/healthz").status_code, status(browser(dashboard, "192.0.2.2"), "sesame")) == (
        200,
        200,
    )
    later = time.monotonic() + guesses.PERIOD
    monkeypatch.setattr(guesses, "time", SimpleNamespace(monotonic=lambda: later))
    assert status(stranger, "sesame") == 200


def test_a_stranger_behind_the_same_proxy_cannot_lock_out_a_known_browser(shop):
    known = browser(Dashboard(shop, password="sesame"))
    assert status(known, "sesame") == 200
    restarted = Dashboard(shop, password="sesame")
    stranger, operator = browser(restarted), browser(restarted)
    operator.cookies = known.cookies
    use_up(stranger)
    stranger.cookies = {guesses.COOKIE: "made.up"}
    assert (status(stranger, "sesame"), status(operator, "sesame")) == (429, 200)
    use_up(operator)  # the cookie is no password, and has its own limit
    assert status(operator, "sesame") == 429


def test_many_addresses_share_a_count(shop, monkeypatch):
    monkeypatch.setattr(guesses, "MOST_CLIENTS", 1)
    dashboard = Dashboard(shop, password="sesame")
    use_up(browser(dashboard, "2001:db8::1"))
    assert status(browser(dashboard, "2001:db8::2"), "guess") == 429
    use_up(browser(dashboard, "192.0.2.1"))
    assert status(browser(dashboard, "192.0.2.2"), "guess") == 429


@pytest.mark.parametrize("password", ["", " \n"])
def test_an_empty_password_is_refused_by_name(shop, monkeypatch, password):
    with pytest.raises(ConfigError, match="password= is empty"):
        Dashboard(shop, password=password, authorize=lambda request: True)
    monkeypatch.setenv("NEXJOB_DASHBOARD_PASSWORD", password)
    with pytest.raises(ConfigError, match="NEXJOB_DASHBOARD_PASSWORD is empty"), serving([shop], port=0):
        pass
