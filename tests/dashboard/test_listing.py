"""Finding one's way among many jobs."""

from datetime import UTC, datetime

import pytest

from nexjob_core import State
from nexjob_core.admin.search import moment
from nexjob_core.dashboard import filters, formats
from nexjob_core.dashboard.pages import audit
from nexjob_core.dashboard.pages import jobs as job_pages
from tests.dashboard.helpers import finish, job, listed, text_of, url_of


def follow(client, page, label):
    return client.get(url_of(page, rf'href="([^"]+)"\s*>{label}<'))


def test_a_keys_jobs_are_paged_both_ways_in_either_order(app, client_of, monkeypatch):
    monkeypatch.setattr(job_pages, "PAGE", 2)
    ids = app.store.enqueue([job(key=b"ann"), job(key=b"bob")] * 5)[::2]
    client = client_of(app)
    newest = client.get("jobs?key=ann&since=1h")
    for page, wanted, on, back in [
        (newest, ids[::-1], "Older", "Newer"),
        (follow(client, newest, "Oldest first"), ids, "Newer", "Older"),
    ]:
        assert (listed(page), f">{back}<" in page.text) == (wanted[:2], False)
        assert listed(page := follow(client, page, on)) == wanted[2:4]
        assert (listed(page := follow(client, page, on)), f">{on}<" in page.text) == (wanted[4:], False)
        assert listed(page := follow(client, page, back)) == wanted[2:4]
        assert (listed(page := follow(client, page, back)), f">{back}<" in page.text) == (wanted[:2], False)


def test_the_audit_trail_is_paged_both_ways(shop, client_of, monkeypatch):
    monkeypatch.setattr(audit, "PAGE", 1)
    for name in ("first-one", "second-one", "third-one"):
        shop.pause_queue("default", by=name)
    client = client_of(shop)
    page = client.get("audit")
    for way, name in [("Older", "second"), ("Older", "first"), ("Newer", "second"), ("Newer", "third")]:
        assert f"{name}-one" in text_of(page := follow(client, page, way))
    assert ">Newer<" not in page.text


@pytest.mark.parametrize("key", [b"ann", None])
def test_a_holder_lists_what_waits_behind_it(app, client_of, key):
    (holder,) = finish(app, [job(key=key, order_hash=1)], hold=True)
    waiting = app.store.enqueue([job(key=key, order_hash=1)] * 2)
    app.store.enqueue([job("mail", key=key, order_hash=2)] * 2)
    assert listed(client_of(app).get(f"jobs/{holder}")) == waiting


def test_a_time_or_a_key_keeps_the_counts(shop, client_of, monkeypatch):
    finish(shop, [job(key=b"bob")] * 4)
    shop.store.clock.advance(7200)
    finish(shop, [job(key=b"ann")] * 2)
    finish(shop, [job(key=b"ann")], State.SUCCEEDED)
    client = client_of(shop)
    for query in ("key=ann", "since=1h", "since=1h&state=failed&name=charge"):
        assert "Processing 0 Succeeded 1 Failed 2 " in text_of(client.get(f"jobs?{query}"))
    monkeypatch.setattr(filters, "MOST_COUNTED", 2)
    assert "Processing Succeeded 1+ Failed 1+ " in text_of(client.get("jobs?since=1h"))


def test_a_time_is_taken_as_the_dashboard_shows_it():
    now = datetime(2030, 1, 31, 9, tzinfo=UTC).timestamp()
    for age in (30, 300, 7200, 3 * 86400):
        for text in (formats.utc(now - age), formats.relative(now - age, now)):
            assert moment(text, "Since", now) == now - age, text
    assert moment(" 2h ", "Since", now) == now - 7200


def test_a_download_is_named_for_what_it_holds(shop, client_of):
    bodies = {b'{"a": 1}': "json", b"<html>": "txt", b'{"a": ': "txt", b"\xff\x00": "bin"}
    client = client_of(shop)
    for id, suffix in zip(
        shop.store.enqueue([job(body=body) for body in bodies]), bodies.values(), strict=True
    ):
        assert client.get(f"jobs/{id}/body").headers["content-disposition"].endswith(f'job-{id}.{suffix}"')
