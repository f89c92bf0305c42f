"""Jobs that wait for, keep out or hold up other jobs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from nexjob_core import Idempotency, Retention, Retry, State
from nexjob_core.admin import actions
from nexjob_core.admin.selection import Selection
from nexjob_core.store import Where
from tests.support import all_jobs, counts, details, wait_for_counts

ONCE = Retry(attempts=1)


def work(fail: bool = False):
    assert not fail


@pytest.fixture
def app(make_app, store_url):
    return make_app(store_url, heartbeat_timeout=10**6)


def test_a_live_job_with_the_key_wins_even_in_a_race(app):
    job = app.job(work).using(idempotency_key="c-17")
    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(lambda _: job.enqueue(), range(16)))
    assert len({handle.id for handle in handles}) == 1
    assert sorted(handle.duplicate for handle in handles) == [False] + [True] * 15
    assert not app.job(name="other")(work).using(idempotency_key="c-17").enqueue().duplicate


@pytest.mark.parametrize("purged", [False, True])
def test_by_default_a_success_keeps_its_key_for_a_day_and_a_failure_does_not(app, purged):
    job = app.job(retry=ONCE, retention=Retention(purge_on_success=purged))(work).using(idempotency_key=17)
    with app.running():
        assert job.enqueue(fail=True).wait() is State.FAILED
        second = job.enqueue()
        assert (second.duplicate, second.wait()) == (False, State.SUCCEEDED)
    app.store.clock.advance(86_000)
    assert job.enqueue() == second
    app.store.clock.advance(400)
    assert not job.enqueue().duplicate


def test_a_policy_says_which_endings_keep_the_key(app):
    job = app.job(retry=ONCE, idempotency=Idempotency(after=["failed"]))(work).using(idempotency_key="k")
    with app.running():
        assert job.enqueue().wait() is State.SUCCEEDED
        assert job.enqueue(fail=True).wait() is State.FAILED
    assert job.enqueue().duplicate


def test_a_failed_job_is_not_retried_while_a_newer_one_has_its_key(project, store_url):
    app = project.write(
        "app = App('shop')\njob = app.job(name='job', retry=Retry(attempts=1))(lambda: 1 / 0)", store_url
    )
    job = app.jobs["job"].using(idempotency_key="k")
    with app.running():
        (failed := job.enqueue()).wait()
    newer = job.enqueue()
    refused = project.run("jobs", "retry", "shop:app", failed.id, status=1)
    assert "whose idempotency key no other job has taken" in refused.stderr
    project.run("jobs", "cancel", "shop:app", newer.id)
    project.run("jobs", "retry", "shop:app", failed.id)
    assert (failed.state(), job.enqueue()) == (State.ENQUEUED, failed)


def test_a_child_runs_after_all_of_its_parents(app):
    order = []
    job = app.job(name="job")(lambda n: order.append(n))
    parents = [*app.enqueue_many(job.prepare(0) for _ in range(50)), job.using(delay=60).enqueue(1)]
    child = job.using(depends_on=parents).enqueue(2)
    job.using(depends_on=child).enqueue(3)
    with app.running():
        wait_for_counts(app, succeeded=50, scheduled=1, waiting=2)
        app.store.clock.advance(60)
        wait_for_counts(app, succeeded=53)
    assert order[50:] == [1, 2, 3]


@pytest.mark.parametrize("purged", [False, True])
def test_a_child_that_is_added_just_as_its_parent_finishes_runs(app, purged):
    parent, child = app.job(name="parent", retention=Retention(purge_on_success=purged))(work), app.job(work)
    with app.running():
        handles = [child.using(depends_on=parent.enqueue()).enqueue() for _ in range(150)]
        assert {handle.wait() for handle in handles} == {State.SUCCEEDED}


@pytest.mark.mysql_too
def test_a_failed_parent_cancels_its_descendants_and_they_say_why(app):
    job = app.job(retry=ONCE)(work)
    fine, failing = job.enqueue(), job.enqueue(fail=True)
    child = job.using(depends_on=[fine, failing]).enqueue()
    grandchild = job.using(depends_on=child.id).enqueue()
    with app.running():
        wait_for_counts(app, succeeded=1, failed=1, cancelled=2)
        assert job.using(depends_on=failing).enqueue().wait() is State.CANCELLED
    assert [details(app, handle.id).attempts[0].error.message for handle in (child, grandchild)] == [
        f"It depends on job {failing.id}, which ended as failed.",
        f"It depends on job {child.id}, which ended as cancelled.",
    ]


@pytest.mark.parametrize(
    ("action", "ran"),
    [(actions.RETRY, [1, 2, 3]), (actions.CANCEL, [2, 3]), (actions.DELETE, [2, 3])],
    ids=range(3),
)
def test_a_failed_job_holds_its_key_until_an_operator_acts(app, action, ran):
    broken, order = {1}, []

    @app.job(retry=ONCE, on_failure="hold")
    def job(n: int):
        assert n not in broken
        order.append(n)

    keyed = job.using(order_key="k")
    with app.running():
        failed, _ = keyed.enqueue(1), keyed.enqueue(2)
        failed.wait()
        last = keyed.enqueue(3)
        job.using(order_key="other").enqueue(0).wait()
        assert counts(app) == {"failed": 1, "waiting": 2, "succeeded": 1}
        assert [held.id for held in all_jobs(app, holds_key=True)] == [failed.id]
        broken.clear()
        assert action.apply(app.store, Selection(Where(app=app.name, ids=(failed.id,)))).taken == 1
        assert last.wait() is State.SUCCEEDED
    assert order == [0, *ran]
