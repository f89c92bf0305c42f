"""Acting on many jobs at once."""

import dataclasses
import html
import re
import threading

from nexjob_core import State
from nexjob_core.admin import actions, paging
from nexjob_core.dashboard import filters
from nexjob_core.dashboard.pages import acting
from tests.dashboard.helpers import finish, job, listed, text_of, work
from tests.servers.waiting import wait_until
from tests.support import counts


def agree(client, question, outcome):
    url = html.unescape(re.search(r'method="post" action="([^"]+)', question.text)[1])
    client.post(f"http://localhost{url}")
    wait_until(lambda: outcome in text_of(client.get("jobs")))


def test_deleting_takes_only_what_was_counted(app, client_of, monkeypatch):
    monkeypatch.setattr(filters, "MOST_COUNTED", 2)
    finish(app, [job(tags=("eu",))] * 3)
    finish(app, [job()], cause="c2")
    client = client_of(app)
    assert "Say which jobs" in text_of(client.post("jobs/delete"))
    assert "Delete more than 2 jobs" in text_of(client.get("confirm?verb=delete&tag=eu"))
    assert "Delete 3 jobs" in text_of(client.get("confirm?verb=delete&tag=eu&exact=yes"))
    question = client.get("confirm?verb=delete&cause=c1")
    assert "Delete 3 jobs for good?" in text_of(question)
    app.store.clock.advance(1)
    finish(app, [job()])
    agree(client, question, "Deleted 3 jobs.")
    assert counts(app) == {"failed": 2}


def test_a_long_action_goes_on_behind_the_page(shop, client_of, monkeypatch):
    go_on, first = threading.Event(), finish(shop, [job()] * 5)[0]

    def slowly(store, app, jobs):
        assert jobs[0].id == first or go_on.wait(60)
        return actions.RETRY.act(store, app, jobs)

    monkeypatch.setattr(paging, "PAGE", 2)
    monkeypatch.setitem(acting.ACTIONS, "retry", dataclasses.replace(actions.RETRY, act=slowly))
    client = client_of(shop)
    client.post("jobs/retry?cause=c1")
    wait_until(lambda: "Retried 2 jobs so far…" in text_of(client.get("jobs")))
    go_on.set()
    wait_until(lambda: "Retried 5 jobs." in text_of(client.get("jobs")))
    assert counts(shop) == {"enqueued": 5}


def test_older_jobs_that_fail_while_the_question_stands_are_left(app, client_of):
    counted = finish(app, [job()] * 3)
    backlog = app.store.enqueue([job()] * 4)
    client = client_of(app)
    question = client.get("confirm?verb=delete&cause=c1")
    assert "Delete 3 jobs" in text_of(question)
    app.store.clock.advance(1)
    work(app, [job()] * 2)
    work(app, [job()] * 2, State.ENQUEUED, delay=3600)
    app.store.delete("shop", counted[:1])
    agree(client, question, "Deleted 2 jobs of the 3 counted. The rest have changed since.")
    assert listed(client.get("jobs")) == backlog[::-1]


def test_no_more_jobs_are_taken_than_were_counted(shop, client_of):
    shop.store.enqueue([job(order_hash=1), job(order_hash=1), job(delay=60), job(delay=60)])
    client = client_of(shop)
    question = client.get("confirm?verb=cancel&state=enqueued")
    shop.store.clock.advance(61)
    shop.store.promote("shop", 10)
    agree(client, question, "Cancelled 1 job.")
    assert counts(shop)["cancelled"] == 1


def test_an_age_does_not_move_on_while_the_question_stands(shop, client_of):
    shop.store.clock.advance(-2 * 3600)
    finish(shop, [job()])
    shop.store.clock.advance(1.5 * 3600)
    recent = finish(shop, [job()])
    shop.store.clock.advance(0.5 * 3600)
    client = client_of(shop)
    question = client.get("confirm?verb=delete&since=150m&until=1h")
    shop.store.clock.advance(2400)
    agree(client, question, "Deleted 1 job.")
    assert listed(client.get("jobs")) == recent


def test_a_retry_asks_before_it_takes_a_job_that_its_key_has_gone_past(shop, client_of):
    overtaken, _ = finish(shop, [job(key=b"\xff", order_hash=1), job(key=b"b", order_hash=2)])
    finish(shop, [job(key=b"\xff", order_hash=1)], State.SUCCEEDED)
    client = client_of(shop)

    question = client.post("jobs/retry?state=failed")
    assert "Retry 1 job? " in text_of(question)
    assert "It leaves 1 job alone: a later job of the same key" in text_of(question)
    assert counts(shop) == {"failed": 2, "succeeded": 1}
    agree(client, question, "Retried 1 job")
    assert listed(client.get("jobs?state=failed&key=\\xff")) == [overtaken]

    question = client.post(f"jobs/retry?id={overtaken}")
    assert "Retry all, out of order" in text_of(question)
    agree(client, question, "Retried 1 job.")
    wait_until(lambda: counts(shop) == {"enqueued": 2, "succeeded": 1})
