"""A repair breaks no order, and repeats no work unasked."""

import json

import pytest

from nexjob_core.fleet.shared import BINDINGS
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.store import Keep, State
from tests.dashboard.helpers import finish, job, work
from tests.pipelines.database import Ledger
from tests.support import all_jobs, counts

SHOP = """
app = App("shop")

@app.job(queue="payments")
def charge():
    pass

@app.job(queue="payments", retention=Retention(purge_on_success=True))
def track():
    pass
"""


@pytest.fixture
def shop(project, store_url):
    app = project.write(SHOP, store_url)
    app.store.put([BINDINGS.put("shop", "orders", BindingSettings("events", ("orders",), ("charge",)))])
    return app


def jobs(project, *arguments, status=0):
    return project.run("jobs", arguments[0], "shop:app", *arguments[1:], status=status)


def ids_in(app, state):
    return [job.id for job in all_jobs(app, states=(state,))]


@pytest.mark.every_store
def test_a_retry_leaves_the_jobs_that_their_keys_have_gone_past(project, shop):
    def fail(**fields):
        return finish(shop, [job(**fields)])[0]

    overtaken = [
        fail(key=b"a", order_hash=1),
        fail(key=b"x", order_hash=2, binding="orders"),
        fail(key=b"w", order_hash=3),
    ]
    finish(
        shop, [job(key=b"a", order_hash=1), job(key=b"y", order_hash=2, binding="orders")], State.SUCCEEDED
    )
    last = fail(key=b"a", order_hash=1)
    alone = [fail(key=b"b", order_hash=4), fail(key=b"b", order_hash=4), fail(key=b"a")]
    finish(shop, [job(key=b"b", order_hash=5)], State.SUCCEEDED)  # the same key, in another job's order
    finish(shop, [job(key=b"b", order_hash=4)], State.CANCELLED)
    shop.store.enqueue([job(key=b"w", order_hash=3, delay=3600)])

    assert "Would leave 3 overtaken jobs" in jobs(project, "retry", "--state=failed", "--dry-run").stdout
    done = jobs(project, "retry", "--state=failed", "--json", status=1)
    assert json.loads(done.stdout) == {
        "taken": 4,
        "refused": 0,
        "overtaken": 3,
        "in_back_off": 0,
        "dry_run": False,
    }
    assert "--out-of-order" in done.stderr
    assert ids_in(shop, "failed") == overtaken
    assert {last, *alone} <= {*ids_in(shop, "enqueued"), *ids_in(shop, "waiting")}

    assert "Retried 3 jobs." in jobs(project, "retry", "--state=failed", "--out-of-order").stdout


@pytest.mark.one_store
def test_a_job_counts_as_overtaken_if_the_later_ones_may_have_been_purged(project, shop):
    project.run("worker", "shop:app", "--drain")
    shop.store.clock.advance(-8 * 86400)
    old = finish(shop, [job(key=b"a", order_hash=1)])
    shop.store.clock.advance(8 * 86400)
    purging = finish(shop, [job("track", key=b"b", order_hash=2)])
    finish(shop, [job(key=b"c", order_hash=3)])

    assert "Left 2 overtaken jobs" in jobs(project, "retry", "--state=failed", status=1).stderr
    assert ids_in(shop, "failed") == old + purging


@pytest.mark.one_store
def test_a_job_that_holds_its_key_is_retried_in_its_place(project, shop):
    (holder,) = finish(shop, [job(key=b"a", order_hash=1)], hold=True)
    shop.store.enqueue([job(key=b"a", order_hash=1)])

    jobs(project, "retry", "--state=failed")
    assert ids_in(shop, "enqueued") == [holder]


def test_each_replay_makes_one_copy_of_each_original_and_says_of_which(project, shop):
    originals = finish(shop, [job(binding="orders", tags=("eu",))] * 10, State.SUCCEEDED)
    for replays in (1, 2, 3):
        assert "Replayed 10 jobs." in jobs(project, "replay", "--binding=orders", "--since=1h").stdout
        work(shop, [job()] * 10, State.SUCCEEDED)
        assert counts(shop) == {"succeeded": 10 + 10 * replays}
    assert "Would replay 10 jobs." in jobs(project, "replay", "--binding=orders", "--dry-run").stdout

    copies = all_jobs(shop)[-10:]
    assert [copy.tags for copy in copies] == [("eu", f"replay-of:{id}") for id in originals]
    assert "Replayed 1 job." in jobs(project, "replay", copies[0].id).stdout


@pytest.mark.one_store
def test_a_replay_does_not_also_repeat_what_the_replayed_job_will_emit(project, shop):
    finish(shop, [job()], State.SUCCEEDED, follow_ups=(job("receipt"),))
    work(shop, [job("receipt")], State.SUCCEEDED)

    assert "Passed over 1 job" in jobs(project, "replay", "--since=1h").stdout
    assert [job.name for job in all_jobs(shop, states=("enqueued",))] == ["charge"]
    assert "Replayed 1 job." in jobs(project, "replay", "--name=receipt").stdout


@pytest.mark.one_store
def test_a_follow_up_is_replayed_if_the_job_that_emitted_it_cannot_be(project, shop):
    finish(shop, [job()], State.SUCCEEDED, follow_ups=(job("receipt"),), keep=Keep.NO_BODY)
    work(shop, [job("receipt")], State.SUCCEEDED)

    jobs(project, "replay", "--since=1h", status=1)
    assert [job.name for job in all_jobs(shop, states=("enqueued",))] == ["receipt"]


@pytest.mark.one_store
def test_a_binding_does_not_take_in_the_jobs_of_one_that_was_split_off_it(project, shop):
    shop.store.clock.advance(-60)
    shop.store.put([BINDINGS.put("shop", "both", BindingSettings("events", ("orders", "refunds"), ()))])
    _, *newer = shop.store.enqueue([job(binding="both"), job(binding="orders"), job(binding="orders")])

    jobs(project, "delete", "--binding=both", "--yes")
    assert [job.id for job in all_jobs(shop)] == newer


def test_a_retry_tells_of_the_jobs_in_back_off_and_takes_those_that_failed_lately(project, shop):
    shop.store.clock.advance(-7200)
    long_ago, *lately = shop.store.enqueue([job()] * 4)
    work(shop, [job()])
    shop.store.clock.advance(7200)
    work(shop, [job()] * 3)
    finish(shop, [job()] * 5, State.ENQUEUED, delay=3600)

    done = jobs(project, "retry", "--state=failed", "--finished-since=1h", "--limit=2")
    assert done.stdout.splitlines() == [
        "Retried 2 jobs.",
        "Left 5 jobs in back-off, which --state scheduled takes.",
    ]
    assert ids_in(shop, "failed") == [long_ago, lately[2]]
    assert [
        it["id"] for it in json.loads(jobs(project, "list", "--finished-since=1h", "--json").stdout)
    ] == lately[2:]
    assert "Retried 5 jobs." in jobs(project, "retry", "--state=scheduled").stdout


def test_doctor_verifies_the_stores_invariants_and_names_the_job_that_breaks_one(project, shop, store_url):
    lost = shop.jobs["charge"].enqueue().id
    verify = ("doctor", "shop:app", "--verify", "--setup-only")
    assert "invariants: they all hold" in project.run(*verify).stdout

    ledger = Ledger(store_url)
    ledger.run(f"delete from {'nexjob_' if ledger.is_sqlite else 'nexjob_store.'}live")

    assert f"This fails for job {lost}." in project.run(*verify, status=1).stdout
