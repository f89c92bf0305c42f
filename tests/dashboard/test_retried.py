"""Following a group that has been retried, and the keys that failed jobs hold."""

import pytest

from nexjob_core import Retry
from nexjob_core.admin.retried import retried
from nexjob_core.fleet import retries
from nexjob_core.store import DedupeKey, DedupePolicy, State
from tests.dashboard.helpers import finish, job, listed, text_of, url_of, work
from tests.servers.waiting import wait_until
from tests.support import wait_for_counts


def recounted(app, seconds=retries.PASS_INTERVAL):
    app.store.clock.advance(seconds)
    retries.count_retried(app.store, app.name)
    return [{fate: n for fate, n in each.jobs.items() if n} for each in retried(app.store, app.name)]


@pytest.mark.every_store
def test_a_retried_group_stays_on_show_with_its_jobs_until_it_has_drained(app, client_of, monkeypatch):
    monkeypatch.setattr(retries, "PART", 4)
    ids = finish(app, [job()] * 10)
    finish(app, [job("email")], cause="c2")
    app.find(cause="c1").retry()
    assert "Errorc1 10 jobs of charge" in text_of(client_of(app).get("failures"))

    work(app, [job()] * 3, State.SUCCEEDED)
    work(app, [job()] * 2, State.FAILED, "c3")
    work(app, [job()], State.ENQUEUED, delay=600)
    app.find(id=ids[-1]).delete()
    assert recounted(app) == [{"succeeded": 3, "failed": 2, "retrying": 1, "waiting": 3, "gone": 1}]
    client = client_of(app)
    page = client.get("failures")
    assert "draining 3 1 3 2" in text_of(page)
    for fate, jobs in {"succeeded": ids[:3], "failed": ids[3:5], "waiting": ids[6:9]}.items():
        assert listed(client.get(url_of(page, f'href="([^"]+fate={fate})"'))) == jobs

    app.store.clock.advance(600)
    app.store.promote("shop", 10)
    work(app, [job()] * 4, State.SUCCEEDED)
    assert recounted(app) == [{"succeeded": 7, "failed": 2, "gone": 1}]
    assert "drained 0 0 7 2" in text_of(client_of(app).get("failures"))
    assert recounted(app, retries.KEPT_ONCE_DRAINED) == []
    assert app.store.shared_values("shop/retried") == []


def test_a_pass_and_a_page_read_only_a_few_parts(shop, client_of, monkeypatch):
    monkeypatch.setattr(retries, "PART", 5)
    ids = finish(shop, [job()] * 60)
    shop.find(cause="c1").retry()
    work(shop, [job()] * 60, State.SUCCEEDED)
    assert recounted(shop) == [{"succeeded": 50, "waiting": 10}]
    assert recounted(shop) == [{"succeeded": 60}]

    client = client_of(shop)
    pages = [client.get(f"retried/{retried(shop.store, 'shop')[0].id}")]
    while ">Next<" in pages[-1].text:
        pages.append(client.get(url_of(pages[-1], 'href="([^"]+)">Next')))
    assert ([id for page in pages for id in listed(page)], len(pages)) == (ids, 4)
    assert "no longer followed" in text_of(client.get("retried/nothing"), 404)


def test_a_job_that_the_retry_could_not_take_has_not_failed_again(shop):
    unique = job(dedupe_key=DedupeKey("charge", b"k" * 16, DedupePolicy()))
    finish(shop, [unique, job()])
    shop.store.enqueue([unique])
    assert shop.find(cause="c1").retry().refused == 1
    assert recounted(shop) == [{"waiting": 1}]


def test_a_worker_counts_them(shop):
    is_mended = False

    @shop.job(retry=Retry(attempts=1))
    def charge(number: int):
        if not (is_mended and number):
            raise ConnectionError

    for number in range(3):
        charge.enqueue(number)
    with shop.running():
        wait_for_counts(shop, failed=3)
        is_mended = True
        shop.find(cause=shop.store.job_counts("shop", by_cause=True)[0].cause).retry()
        (retry,) = wait_until(lambda: [each for each in retried(shop.store, "shop") if each.is_drained])
    assert (retry.error, retry.jobs["succeeded"], retry.jobs["failed"]) == ("ConnectionError", 2, 1)


@pytest.mark.every_store
def test_a_held_key_is_listed_though_nothing_waits_behind_it(app, client_of):
    (alone,) = finish(app, [job(key=b"a", order_hash=1)], hold=True)
    head, _ = finish(app, [job(key=b"b", order_hash=2)] * 2, hold=True)
    page = client_of(app).get("blocked")
    assert "2 keys held" in text_of(page)
    assert listed(page) == [head, alone]
