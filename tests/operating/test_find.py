"""`app.find`: choosing jobs, looking into them and acting on them from Python."""

import random
import re
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from nexjob_core import ConfigError, NexJobError, Outcome, State
from nexjob_core.admin import actions, overtaken, paging, search
from nexjob_core.store import LIVE, Keep
from nexjob_core.testing import Harness
from tests.dashboard.helpers import finish, job, record, work
from tests.support import all_jobs, counts


def ids(jobs):
    return [each.id for each in jobs]


def spy(monkeypatch, store, method):
    """Returns a list that gets the size of each of the method's results."""
    sizes, real = [], getattr(store, method)

    def noting(*args, **kwargs):
        sizes.append(len(found := real(*args, **kwargs)))
        return found

    monkeypatch.setattr(store, method, noting)
    return sizes


@pytest.mark.every_store
def test_each_filter_finds_and_counts_its_jobs(app):
    app.store.clock.advance(-7200)
    (old,) = finish(app, [job(key=b"7", tags=("eu",))])
    (late,) = app.store.enqueue([job("mail", queue="shop.default")])
    app.store.clock.advance(7200)
    work(app, [job("mail", queue="shop.default")], cause="c2")
    (holder,) = finish(app, [job(key=b"\xff", order_hash=1)], hold=True)
    (sent,) = finish(
        app, [record("orders", 2, 700, binding="in")], State.SUCCEEDED, follow_ups=(job("next"),)
    )
    (follower,) = ids(all_jobs(app, names=("next",)))
    (acme,) = app.store.enqueue([job(tenant="acme")])
    an_hour_ago = datetime.now(UTC) - timedelta(hours=1)

    for filters, expected in [
        ({}, [old, late, holder, sent, follower, acme]),
        ({"id": sent}, [sent]),
        ({"id": iter([acme, old, old, 2**62])}, [old, acme]),
        ({"state": "failed"}, [old, late, holder]),
        ({"state": [State.SUCCEEDED, "enqueued"], "name": "charge"}, [sent, acme]),
        ({"name": {"mail", "next"}}, [late, follower]),
        ({"queue": "default"}, [late]),
        ({"binding": "in"}, [sent]),
        ({"source": "orders"}, [sent]),
        ({"position": "orders:2:700"}, [sent]),
        ({"position": 700}, [sent]),
        ({"position": "orders:3:700"}, []),
        ({"key": 7}, [old]),
        ({"key": b"\xff"}, [holder]),
        ({"tenant": "acme"}, [acme]),
        ({"tag": "eu"}, [old]),
        ({"cause": "c2"}, [late]),
        ({"follows": sent}, [follower]),
        ({"holding": True}, [holder]),
        ({"holding": False, "state": "failed"}, [old, late]),
        ({"since": timedelta(hours=1), "state": "failed"}, [holder]),
        ({"until": an_hour_ago}, [old, late]),
        ({"finished_since": "1h", "state": "failed"}, [late, holder]),
        *(({name: []}, []) for name in ("id", "state", "name", "queue")),
    ]:
        found = app.find(**filters)
        assert ids(found.oldest_first()) == ids(found)[::-1] == expected, filters
        assert (found.count(), bool(found)) == (len(expected), bool(expected)), filters
        assert found.limit(2).count() == min(len(expected), 2)
        assert ids(found.limit(2)) == expected[::-1][:2]


@pytest.mark.one_store
def test_a_job_stands_for_its_name_and_its_former_names(app):
    bill = app.job(name="bill", aliases=["charge"])(lambda: None)
    old, new, _ = app.store.enqueue([job("charge"), job("bill"), job("mail")])
    assert ids(app.find(name=bill)) == [new, old]
    assert ids(app.find(name="bill")) == [new]


@pytest.mark.one_store
def test_a_bad_filter_is_refused_at_once_and_says_why(app):
    finish(app, [job(binding="orders")])
    for filters, told in [
        ({"stat": "failed"}, "no option 'stat'. Did you mean 'state'?"),
        ({"state": "faild"}, "Did you mean 'failed'?"),
        ({"name": ["charge", "chrage"]}, "no job 'chrage'. Did you mean 'charge'?"),
        ({"name": print}, "A job's name must be"),
        ({"queue": "paymnts"}, "Did you mean 'payments'?"),
        ({"queue": [None]}, "A queue's name must be"),
        ({"binding": "ordrs"}, "no binding 'ordrs'"),
        ({"state": "failed", "tenant": None}, "tenant cannot be None"),
        ({"id": "17"}, "A job's id must be a whole number"),
        ({"id": True}, "A job's id must be a whole number"),
        ({"key": ["a", "b"]}, "key takes one value"),
        ({"tag": ["eu"]}, "tag must be"),
        ({"holding": "no"}, "True or False"),
        ({"source": 1}, "source takes text"),
        ({"since": "yesterday"}, "since takes a time"),
        ({"since": 3600}, "datetime with a time zone"),
        ({"since": timedelta(hours=-1)}, "datetime with a time zone"),
        ({"until": datetime.fromisoformat("2030-01-01")}, "datetime with a time zone"),
    ]:
        with pytest.raises(ConfigError, match=re.escape(told)):
            app.find(**filters)
    with pytest.raises(ConfigError, match="limit must be a whole number"):
        app.find().limit(-1)


@pytest.mark.one_store
@pytest.mark.parametrize("verb", ["retry", "replay", "cancel", "delete"])
def test_an_action_needs_a_filter_and_an_empty_one_takes_nothing(app, verb):
    finish(app, [job()])
    app.store.enqueue([job()])
    for everything in (app.find(), app.find().limit(1)):
        with pytest.raises(ConfigError, match=f"Say which jobs to {verb}"):
            getattr(everything, verb)()
    for nothing in (app.find(id=[]), app.find(state=[]), app.find(name=[]), app.find(name="charge").limit(0)):
        assert getattr(nothing, verb)() == Outcome(0)
    assert getattr(app.find(name="charge"), verb)(dry_run=True).taken == (2 if verb == "delete" else 1)
    assert counts(app) == {"failed": 1, "enqueued": 1}


@pytest.mark.every_store
def test_the_four_actions_say_what_they_took_and_what_they_left(app):
    passed, first, second = finish(app, [job(key=b"a", order_hash=1), job(), job()])
    (done,) = finish(app, [job(key=b"a", order_hash=1)], State.SUCCEEDED)

    assert app.find(state="failed").limit(1).retry() == Outcome(taken=1, skipped=1)
    assert ids(app.find(state="failed")) == [second, passed]
    assert app.find(id=[passed, done]).retry() == Outcome(taken=0, refused=1, skipped=1)
    assert app.find(id=passed).retry(out_of_order=True) == Outcome(1)
    assert app.find(state="enqueued").cancel() == Outcome(2)
    assert app.find(key="a").replay() == Outcome(2)
    assert app.find(state=["cancelled", "failed"]).delete() == Outcome(3)
    assert counts(app) == {"succeeded": 1, "enqueued": 1, "waiting": 1}
    assert not app.find(id=first)


@pytest.mark.one_store
def test_a_limited_deletion_takes_the_jobs_that_a_loop_would_give(app):
    stored = finish(app, [job()] * 6)
    app.find(state="failed").limit(2).delete()
    app.find(state="failed").oldest_first().limit(1).delete()
    assert ids(all_jobs(app)) == stored[1:4]


@pytest.mark.one_store
def test_a_limit_counts_the_jobs_that_the_action_applies_to_in_either_order(app):
    finish(app, [job()] * 2, State.SUCCEEDED)
    waiting = app.store.enqueue([job()] * 5)
    assert app.find(name="charge").oldest_first().limit(2).cancel() == Outcome(2)
    assert app.find(name="charge").limit(2).cancel() == Outcome(2)
    assert ids(app.find(state="enqueued")) == waiting[2:3]


@pytest.mark.one_store
def test_a_job_that_fails_for_good_during_a_retry_is_not_retried_twice(app):
    finish(app, [job()], State.ENQUEUED, delay=3600)

    def fail_it(done):
        app.store.clock.advance(1)
        work(app, [job()])

    assert app.find(name="charge").perform(actions.RETRY, on_progress=fail_it) == Outcome(1)
    assert counts(app) == {"failed": 1}


@pytest.mark.one_store
def test_jobs_that_hold_no_key_can_be_cancelled_without_freeing_one(app):
    finish(app, [job(order_hash=1)], hold=True)
    app.store.enqueue([job()])
    assert app.find(holding=False).cancel() == Outcome(1)
    assert app.find(holding=True).count() == 1


@pytest.mark.every_store
def test_a_found_job_has_its_input_its_error_and_its_attempts(app):
    finish(app, [job(body=b'{"order": 17}', tags=("eu",))], State.ENQUEUED, cause="c1")
    work(app, [job()], cause="c2")
    finish(app, [record("orders", 2, 700, body=b"\x00", key=b"k")], State.ENQUEUED)
    work(app, [job()], State.SUCCEEDED)
    finish(app, [job()], State.SUCCEEDED, keep=Keep.NO_BODY)
    call, message, trimmed = app.find().oldest_first()

    assert (call.name, call.queue, call.state, call.tags) == ("charge", "payments", "failed", ("eu",))
    assert (call.arguments, call.message, call.error.type) == ({"order": 17}, None, "Errorc2")
    assert [attempt.error.type for attempt in call.attempts] == ["Errorc1", "Errorc2"]
    assert abs(datetime.now(UTC) - call.stored_at) < timedelta(hours=1)
    assert call.stored_at <= call.attempts[0].finished_at <= call.finished_at
    assert (message.body, message.message.key, message.message.offset) == (b"\x00", b"k", 700)
    assert (message.arguments, message.error, len(message.attempts)) == (None, None, 1)
    assert (trimmed.body, trimmed.arguments) == (None, None)

    (gone,) = app.find(id=call.id)
    app.find(id=call.id).delete()
    with pytest.raises(NexJobError, match="no longer stored"):
        _ = gone.body


@pytest.mark.every_store
@pytest.mark.mysql_too
def test_a_large_selection_is_read_a_little_at_a_time(app, monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 20)
    monkeypatch.setattr(search, "BYTES_AT_ONCE", 5000)
    bodies = [b"%1000d" % n for n in range(100)]
    stored = finish(app, [job(body=body) for body in bodies])
    pages, chunks = spy(monkeypatch, app.store, "find"), spy(monkeypatch, app.store, "details")

    assert next(iter(app.find(state="failed"))).id == stored[-1]
    assert (pages, chunks) == ([20], [])
    assert [each.body for each in app.find(id=stored).oldest_first()] == bodies
    assert chunks == [5] * 20
    assert app.find(state="failed").retry() == Outcome(100)
    assert max(pages) == 20


@pytest.mark.one_store
def test_a_loop_that_stores_jobs_does_not_meet_them(app, monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 2)
    app.store.enqueue([job()] * 5)
    for _ in app.find(name="charge").oldest_first():
        assert app.store.enqueue([job()])[0] <= 10
    assert counts(app) == {"enqueued": 10}


@pytest.mark.every_store
def test_a_period_is_found_without_reading_the_jobs_around_it(app, monkeypatch):
    monkeypatch.setattr(paging, "PAGE", 10)
    monkeypatch.setattr(paging, "CLOSE_ENOUGH", 2)
    app.store.clock.advance(-20.5 * 3600)
    hours = []
    for _ in range(20):
        hours.append(app.store.enqueue([job()] * 20))
        app.store.clock.advance(3600)
    read, period = spy(monkeypatch, app.store, "find"), app.find(since="11h", until="10h")

    assert ids(period.oldest_first()) == ids(period)[::-1] == hours[10]
    assert sum(read) < 120
    assert period.count() == 20


@pytest.mark.one_store
@pytest.mark.parametrize(("most_keys", "scan_cost"), [(1000, 0), (1000, 1e6), (3, 0), (3, 1e6)])
def test_the_same_jobs_are_overtaken_however_they_are_looked_for(app, monkeypatch, most_keys, scan_cost):
    monkeypatch.setattr(paging, "PAGE", 7)
    monkeypatch.setattr(overtaken, "MOST_KEYS", most_keys)
    monkeypatch.setattr(overtaken, "SCANNING_A_JOB", scan_cost)
    chance = random.Random(1)
    for _ in range(120):
        order = chance.randrange(30)
        to = chance.choice([State.FAILED, State.FAILED, State.SUCCEEDED, State.CANCELLED])
        finish(app, [job(key=b"%d" % order if order % 3 else None, order_hash=order)], to)
    stored = all_jobs(app)
    last = {each.order_hash: each.id for each in stored if each.state in (State.SUCCEEDED, *LIVE)}
    is_overtaken = {
        each.id: last.get(each.order_hash, 0) > each.id for each in stored if each.state == "failed"
    }
    tally = Counter(is_overtaken.values())

    assert min(tally[False], tally[True]) > 10
    assert app.find(state="failed").retry() == Outcome(taken=tally[False], skipped=tally[True])
    assert ids(all_jobs(app, states=(State.FAILED,))) == [id for id in is_overtaken if is_overtaken[id]]


def test_it_works_in_a_harness_whose_clock_stands_still(make_app):
    app, is_broken = make_app("memory://"), True

    @app.job(keep_result=True)
    def double(n: int) -> int:
        assert not is_broken
        return 2 * n

    with Harness(app, now=datetime(2020, 1, 1, tzinfo=UTC)) as harness:
        id = double.enqueue(4).id
        harness.drain(tolerate=AssertionError)
        assert app.find(name="double", since=timedelta(minutes=1)).retry() == Outcome(1)
        is_broken = False
        harness.drain()
        assert app.handle(id).result() == 8
        with pytest.raises(NexJobError, match="has no job 99"):
            app.handle(99)
