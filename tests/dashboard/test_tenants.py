"""What the dashboard shows of tenants, and does to them."""

import html
import re

import pytest

from nexjob_core import Breaker, Throttle
from nexjob_core.admin.tenants import tenant_label
from nexjob_core.fleet.shared import CIRCUITS, tenant_circuits
from nexjob_core.policies.breaker import Circuit, Stage
from tests.dashboard.helpers import (
    AWKWARD_TENANTS,
    SECTIONS,
    announce,
    finish,
    job,
    listed,
    text_of,
    trip,
    url_of,
    use_permits,
)
from tests.engine.faults import Hooked
from tests.support import all_jobs


@pytest.fixture
def hooks(shop):
    shop.queue("payments", breaker=Breaker(per_tenant=True))
    shop.job(name="charge", throttle=Throttle("psp", concurrency=3, rate=9, per_tenant=True))(lambda: None)
    announce(shop)
    return shop


def test_any_tenant_stays_text_and_its_link_lists_only_its_jobs(hooks, client_of):
    _, *ids = hooks.store.enqueue([job(tenant=tenant) for tenant in (None, *AWKWARD_TENANTS)])
    trip(hooks, "payments", *AWKWARD_TENANTS)
    client = client_of(hooks)
    pages = [client.get(path) for path in ("", "jobs", "queues")]
    for id, tenant in zip(ids, AWKWARD_TENANTS, strict=True):
        page = client.get(f"jobs/{id}")
        assert f"Tenant {tenant_label(tenant)} " in text_of(page)
        its_jobs = client.get(url_of(page, r'Tenant</dt><dd>\s*<a class="code" href="([^"]+)"'))
        assert listed(its_jobs) == [id]
        assert html.unescape(re.search(r'name="tenant" value="([^"]*)"', its_jobs.text)[1]) == tenant_label(
            tenant
        )
        pages += [page, its_jobs]
    for page in pages:
        assert not re.search("<script>|\x1b|\u202e", page.raise_for_status().text), page.url
    assert len(listed(client.get("jobs?tenant="))) == len(ids) + 1
    for typed in ("%00%FF", "x" * 5000):
        assert listed(client.get(f"jobs?tenant={typed}")) == []


def test_tabs_pages_and_actions_keep_the_tenant(shop, client_of):
    ids = shop.store.enqueue([job(tenant=tenant) for _ in range(52) for tenant in ("", None, "acme")])[::3]
    client = client_of(shop)
    first = client.get(url_of(client.get('jobs?tenant=""'), r'href="([^"]+state=enqueued)"'))
    older = client.get(url_of(first, r'href="([^"]+)">Older'))
    assert listed(first) + listed(older) == ids[::-1]
    question = client.get(url_of(older, r'href="([^"]+verb=cancel[^"]+)"'))
    assert "Cancelled 52 jobs." in text_of(client.post(url_of(question, r'method="post" action="([^"]+)"')))
    assert [each.id for each in all_jobs(shop) if each.state == "cancelled"] == ids


def test_a_blocked_key_names_its_tenant(shop, client_of):
    shop.store.enqueue([job(key=b"k", order_hash=1, tenant="acme", delay=3600)] * 2)
    assert "Of the tenant acme" in text_of(client_of(shop).get("blocked"))


def test_breakers_are_shown_and_reset_for_one_tenant_or_for_all(hooks, client_of):
    client, others = client_of(hooks), [f"t{n:02}" for n in range(60)]
    held, free, none = hooks.store.enqueue([job(tenant=tenant) for tenant in ("", "acme", None)])
    trip(hooks, "payments", "", *others)
    hooks.store.put([CIRCUITS.put("shop", "payments", Circuit(Stage.HALF_OPEN))])

    assert re.search('payments holds back 61 tenants warning, [^"]+ "", t00', text_of(client.get("")))
    queues = text_of(client.get("queues"))
    assert "Breaker per tenant: holds back 61 tenants It is half-open for jobs with no tenant" in queues
    assert "These are the first 50 of 61." in queues
    assert "t59" not in queues
    assert "t59 Tries a job in" in text_of(client.get("queues?tenant=T59"))
    assert "Its queue's breaker is half-open." in text_of(client.get(f"jobs/{none}"))
    assert "breaker" not in text_of(client.get(f"jobs/{free}"))

    its_own = client.get(
        url_of(client.get(f"jobs/{held}"), r'href="([^"]+)">Its tenant&#39;s breaker is open')
    )
    after = client.post(url_of(its_own, r'action="([^"]+/reset[^"]+&amp;tenant=[^"]+)"'))
    assert 'The breaker of payments is closed for the tenant "".' in text_of(after)
    assert list(tenant_circuits("payments").read(hooks.store, "shop")) == others
    after = client.post(url_of(after, r'action="([^"]+)"><button[^>]+>Reset all'))
    assert "Breaker per tenant: opens after 5 failures" in text_of(after)
    assert hooks.store.shared_values("shop/tenant-") == []
    assert CIRCUITS.read(hooks.store, "shop") == {}


def test_a_throttle_says_that_its_limits_are_for_each_tenant(hooks, client_of):
    use_permits(hooks, "psp", a=2, b=3)
    shown = text_of(client_of(hooks).get("throttles"))
    assert "psp Per tenant no worker charge 5 in all, up to 3 each 9 in 1 s each" in shown


def test_only_the_queues_page_counts_tenants_and_its_readers_share_the_count(
    make_app, client_of, monkeypatch
):
    monkeypatch.setattr("nexjob_core.dashboard.readings.TENANTS_KEPT", 3600)
    app = make_app(store := Hooked("memory://"))
    app.store.enqueue([job(tenant=tenant) for tenant in ("small", "large", "large", None)])
    client = client_of(app)
    for path in set(SECTIONS) - {"queues"}:
        client.get(path).raise_for_status()
    assert store.calls["tenant_counts"] == 0
    for _ in range(2):
        assert "Tenant Unfinished large 2 small 1" in text_of(client.get("queues"))
    assert (store.calls["tenant_counts"], store.calls["ready_tenants"]) == (1, 0)


def test_an_app_with_no_tenants_shows_nothing_of_them(shop, client_of):
    shop.queue("payments", breaker=Breaker())
    shop.job(name="charge", throttle=Throttle("psp", concurrency=3))(lambda: None)
    announce(shop)
    head, _ = finish(shop, [job(key=b"k", order_hash=1)] * 2, hold=True)
    client = client_of(shop)
    for path in (*SECTIONS, f"jobs/{head}"):
        assert "tenant" not in client.get(path).raise_for_status().text.lower(), path
