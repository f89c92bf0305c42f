import re

import pytest
from fastapi import FastAPI
from starlette.responses import RedirectResponse
from starlette.testclient import TestClient

from nexjob_core import ConfigError
from nexjob_core.dashboard import Dashboard
from nexjob_core.dashboard.pages import ACTIONS
from tests.dashboard.helpers import SECTIONS, PageClient, finish, job, text_of
from tests.servers.waiting import wait_until
from tests.support import counts


@pytest.mark.parametrize("options", [{}, {"password": ""}, {"read_only": True}])
def test_it_cannot_be_mounted_unguarded(shop, options):
    with pytest.raises(ConfigError, match="password="):
        Dashboard(shop, **options)


def test_only_the_probes_need_no_password(shop):
    client = TestClient(Dashboard(shop, password="sés:ame"), "http://localhost")
    for path in (
        "/",
        "/apps/shop/jobs",
        "/apps/shop/jobs/1/body",
        "/apps/other/",
        "/static/live.js",
        "/nothing",
    ):
        assert client.get(path).status_code == 401
    assert client.post("/apps/shop/jobs/delete?state=failed").status_code == 401
    assert client.get("/", auth=("me", "sés")).status_code == 401
    assert client.get("/", headers={"authorization": b"Basic \xff"}).status_code == 401
    assert "Overview" in text_of(client.get("/", auth=("anyone", "sés:ame")))
    for probe in ("/healthz", "/readyz"):
        wait_until(lambda probe=probe: client.get(probe, headers={"host": "pod.internal"}).text == "ok\n")


async def by_header(request):
    return request.headers.get("x-role") == "admin"


@pytest.mark.parametrize(
    ("hook", "status"),
    [
        (by_header, 200),
        (lambda r: by_header(r), 200),
        (lambda r: "x-role" in r.headers, 200),
        (lambda r: RedirectResponse("/login"), 403),
    ],
)
def test_a_hook_lets_in_only_those_for_whom_it_returns_true(shop, hook, status):
    client = TestClient(Dashboard(shop, authorize=hook), "http://localhost")
    assert client.get("/").status_code == 403
    assert client.get("/", headers={"x-role": "admin"}).status_code == status


def test_the_host_is_checked(shop, client_of):
    client = client_of(shop, hosts=["jobs.example", "*.ops.example"])
    for host in ("localhost:5005", "127.0.0.1", "[::1]:5005", "JOBS.example:443", "eu.ops.example"):
        assert client.get("jobs", headers={"host": host}).status_code == 200, host
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "xjobs.example", ""):
        assert "--allow-host" in text_of(client.get("jobs", headers={"host": host}), 400)


def test_actions_are_posts_from_our_own_pages(shop, client_of):
    finish(shop, [job()])
    client, path = client_of(shop), "jobs/delete?state=failed"
    del client.headers["origin"]
    for headers in (
        {},
        {"origin": "null"},
        {"origin": "http://localhost:8000"},
        {"origin": "http://localhost", "sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site"},
    ):
        assert client.post(path, headers=headers).status_code == 403, headers
    assert client.get(path).status_code == 404
    assert counts(shop) == {"failed": 1}
    done = client.post(
        f"{path}&back=//other.example", headers={"sec-fetch-site": "same-origin"}, follow_redirects=False
    )
    assert done.headers["location"].startswith("/apps/shop/")
    for way_out in ("../../logout", "%2E%2e/.%2e/logout"):
        question = client.get("confirm", params={"verb": "retry", "id": 1, "back": way_out})
        assert 'href="/apps/shop/">Go back' in question.text
    assert "frame-ancestors 'none'" in done.headers["content-security-policy"]


def test_read_only_offers_and_takes_no_action(shop, client_of):
    (id,) = finish(shop, [job()])
    client = client_of(shop, read_only=True)
    for path in (*SECTIONS, f"jobs/{id}", "jobs?state=failed"):
        page = client.get(path)
        assert "read-only" in text_of(page)
        assert not re.search(r'/(retry|pause|confirm)\b|type="checkbox"', page.text), path
    for path in ACTIONS:
        assert "read-only" in text_of(client.post(path.format(verb="delete"), params={"id": id}), 403)
    assert counts(shop) == {"failed": 1}


def test_mounted_it_keeps_to_its_prefix_and_its_app(shop, make_app):
    other = make_app(shop.opener.url, "billing")
    (foreign,) = other.store.enqueue([other.job(name="bill")(lambda: None).prepare().job])
    (id,) = finish(shop, [job()])
    site = FastAPI()
    site.mount("/ops/apps/shop/my jobs", dashboard := Dashboard(shop, authorize=lambda _: True))
    client, root = PageClient(dashboard, site), "/ops/apps/shop/my%20jobs"
    client.base_url = "http://localhost"
    links = set()
    for path in ("", f"/apps/shop/jobs/{id}", "/apps/shop/jobs"):
        links |= set(re.findall(r'(?:href|src)="([^"#]+)', client.get(root + path).text))
    assert len(links) > 20
    for link in links:
        assert link.startswith(root)
        assert client.get(link.replace("&amp;", "&")).status_code == 200, link
    assert client.get(f"{root}/apps/billing/").status_code == 404
    assert client.get(f"{root}/apps/shop/jobs/{foreign}").status_code == 404
    assert (
        client.post(f"{root}/apps/shop/jobs/delete?id={foreign}&back=jobs").url.raw_path.decode()
        == f"{root}/apps/shop/jobs"
    )
    assert counts(other) == {"enqueued": 1}
