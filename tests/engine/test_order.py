import random
import threading
from collections import defaultdict

import pytest

from nexjob_core import Retry, State, current_job
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, wait_for_counts


def test_each_key_runs_one_at_a_time_and_in_order_through_retries(make_app, store_url):
    runs, active, overlaps = defaultdict(list), set(), []
    flaky = set(random.Random(1).sample(range(600), 60))

    def declare():
        app = make_app(store_url)

        @app.job(retry=Retry(backoff=0.01))
        def job(key: int, n: int):
            if key in active:
                overlaps.append(n)
            active.add(key)
            threading.Event().wait(0.001)
            runs[key].append(n)
            active.discard(key)
            if n in flaky and current_job().attempt == 1:
                raise ConnectionError

        return app, job

    (app, job), (other, _) = declare(), declare()
    with app.running(), other.running():
        for start in range(0, 600, 50):
            app.enqueue_many(job.using(order_key=n % 7).prepare(n % 7, n) for n in range(start, start + 50))
        wait_for_counts(app, succeeded=600)
    assert not overlaps
    assert runs == {key: [n for n in range(key, 600, 7) for _ in range(1 + (n in flaky))] for key in range(7)}


def test_other_keys_run_beside_a_key_that_is_stuck(app):
    @app.job(retry=Retry(backoff=3600))
    def job(fail: bool):
        assert not fail

    stuck, free = job.using(order_key="stuck"), job.using(order_key="free")
    app.enqueue_many([stuck.prepare(True), stuck.prepare(False), free.prepare(False), free.prepare(False)])
    with app.running():
        wait_for_counts(app, scheduled=1, waiting=1, succeeded=2)


@pytest.mark.every_store
@pytest.mark.mysql_too
def test_priority_and_delay_never_reorder_a_key(app):
    order = []

    @app.job
    def job(n: int):
        order.append(n)

    keyed = job.using(order_key="k")
    app.enqueue_many([keyed.using(delay=600).prepare(1), keyed.using(priority=9).prepare(2), job.prepare(0)])
    with app.running():
        wait_for_counts(app, scheduled=1, waiting=1, succeeded=1)
        app.store.clock.advance(600)
        wait_for_counts(app, succeeded=3)
    assert order == [0, 1, 2]


def test_a_key_carries_on_behind_a_job_that_has_failed(app):
    @app.job(retry=Retry(attempts=1))
    def job(fail: bool):
        assert not fail

    app.enqueue_many(job.using(order_key="k").prepare(fail) for fail in (True, False))
    with app.running():
        wait_for_counts(app, failed=1, succeeded=1)


@pytest.mark.every_store
@pytest.mark.mysql_too
def test_follow_ups_are_stored_with_a_success_and_never_with_a_failure(app):
    charged = []

    @app.job
    def charge(attempt: int):
        charged.append(attempt)

    @app.job(retry=Retry(backoff=0))
    def book():
        charge.enqueue_on_success(current_job().attempt)
        assert current_job().attempt == 3

    with app.running():
        book.enqueue()
        wait_for_counts(app, succeeded=2)
    assert charged == [3]


def test_follow_ups_keep_their_parents_order_without_waiting_for_its_backlog(app):
    go, charged = threading.Event(), []

    @app.job(retry=Retry(backoff=0.05))
    def charge(n: int):
        assert n != 1 or current_job().attempt > 1
        charged.append(n)

    @app.job
    def book(n: int):
        if n == 4:
            go.wait()
        charge.enqueue_on_success(n)

    app.enqueue_many(book.using(order_key="k").prepare(n) for n in range(5))
    with app.running():
        try:
            wait_until(lambda: len(charged) == 4)
        finally:
            go.set()
        wait_for_counts(app, succeeded=10)
    assert charged == [0, 1, 2, 3, 4]
    assert {job.key for job in all_jobs(app, names=("charge",))} == {b"k"}


def test_a_key_is_shared_by_the_jobs_of_an_app(app):
    first = app.job(name="first")(lambda: None).using(order_key="k", delay=60).enqueue()
    second = app.job(name="second")(lambda: None).using(order_key=b"k").enqueue()
    assert (first.state(), second.state()) == (State.SCHEDULED, State.WAITING)
    assert counts(app) == {"scheduled": 1, "waiting": 1}
