"""The dispatcher's decisions, one step at a time."""

import pytest

from nexjob_core import Breaker, ConfigError, Retry, State, StoreUnavailable, Throttle
from nexjob_core.admin import controls
from nexjob_core.fleet.shared import BINDINGS, JOBS
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.maintenance.promote import promote
from nexjob_core.maintenance.rescue import rescue
from nexjob_core.store import Transition
from nexjob_core.worker import log_reader
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, details

with_a_log = pytest.mark.stores("sqlite", "postgres", pytest.param("mysql", marks=pytest.mark.thorough))


def rows_ever_written(fleet):
    with fleet.store._store._borrow() as connection:
        return connection.execute("select pg_relation_size('nexjob_store.live') > 0").fetchone()[0]


def writes(fleet):
    return sum(fleet.store.calls[each] for each in ("claim", "transition", "transition_and_claim", "record"))


def test_a_keys_next_job_starts_in_the_write_that_records_the_last(fleet):
    fleet.declare()
    worker, ids = fleet.worker(), fleet.receive(*[7] * 20)
    worker.step()
    before = writes(fleet)
    for id in ids[:-1]:
        assert list(worker.running) == [id]
        worker.end(id)
        worker.dispatcher.step()
        worker.run_handlers()
        assert details(fleet.app, id).job.state is State.SUCCEEDED
    assert writes(fleet) - before == 19


def test_with_no_slot_to_spare_jobs_go_by_age(fleet):
    fleet.declare()
    ids = [id for key in (1, 1, 2, 1, None, 2) for id in fleet.receive(key)]
    fleet.work(1, ending=[fleet.worker(concurrency=1)])
    assert list(fleet.starts) == ids


@pytest.mark.stores("postgres")
def test_quick_jobs_go_through_without_a_row_each(fleet):
    fleet.declare()
    worker, ids = fleet.worker(32), fleet.receive(*[number % 50 for number in range(600)])
    while len(fleet.starts) < len(ids):
        worker.end(*worker.running)
        worker.step()
    fleet.work(0.1, ending=[worker])
    assert counts(fleet.app) == {"succeeded": 600}
    assert not rows_ever_written(fleet)


@pytest.mark.every_store
@pytest.mark.parametrize(
    ("options", "is_ahead"),
    [
        ({}, True),
        ({"throttle": Throttle("roomy", rate=1_000_000)}, True),
        ({"retry": Retry(attempts=1)}, False),
        ({"throttle": Throttle("few", concurrency=50)}, False),
    ],
)
def test_quick_jobs_are_claimed_ahead_and_given_back_uncharged_if_they_turn_slow(fleet, options, is_ahead):
    fleet.declare(**options)
    worker = fleet.worker(4)
    fleet.warm_up(worker)
    fleet.receive(*[None] * 100)
    worker.step()
    assert len(worker.running) == 4
    assert (counts(fleet.app)["processing"] > 4) is is_ahead

    fleet.work(0.3, worker)
    assert counts(fleet.app) == {"succeeded": 300, "processing": 4, "enqueued": 96}
    assert {job.attempt for job in all_jobs(fleet.app, states=(State.ENQUEUED,))} == {0}


def test_the_failures_that_open_a_breaker_stop_the_jobs_that_were_claimed_ahead(fleet):
    fleet.app.queue("default", breaker=Breaker(failures=2))
    fleet.declare()
    worker = fleet.worker(2)
    fleet.warm_up(worker)
    fleet.receive(*[None] * 50)
    worker.step()
    assert counts(fleet.app)["processing"] > 10
    while worker.running:
        worker.end(*worker.running, error=ConnectionError())
    assert len(fleet.starts) == 303  # the first failure's slot went to one more


def test_a_pause_stops_a_hot_key_after_the_job_that_is_running_and_resuming_goes_on(fleet):
    fleet.declare()
    worker, ids = fleet.worker(), fleet.receive(7, 7, 7)
    worker.step()
    controls.set_paused(fleet.store, "shop", "shop.default", True)
    fleet.work(0.1, ending=[worker])
    assert counts(fleet.app) == {"succeeded": 1, "enqueued": 1, "waiting": 1}

    controls.set_paused(fleet.store, "shop", "shop.default", False)
    fleet.work(0.5, ending=[worker])
    assert list(fleet.starts) == ids


def test_long_jobs_of_one_shard_fill_every_workers_slots(fleet):
    fleet.declare()
    workers = [fleet.worker(10) for _ in range(10)]
    fleet.receive(*range(0, 3200, 32))

    def are_all_full():
        fleet.work(0.25, *workers)
        return [len(worker.running) for worker in workers] == [10] * 10

    wait_until(are_all_full)


def test_a_frozen_worker_keeps_only_the_keys_that_it_is_running(fleet):
    fleet.declare()
    frozen, other = fleet.worker(1), fleet.worker(9)
    first, _, *of_other_keys = fleet.receive(0, 0, 32, 64)
    frozen.step()
    fleet.work(1, other)
    assert (list(frozen.running), sorted(other.running)) == ([first], of_other_keys)

    fleet.work(0.5, ending=[frozen, other])
    assert counts(fleet.app) == {"succeeded": 4}
    assert {len(runs) for runs in fleet.starts.values()} == {1}


@with_a_log
def test_a_worker_that_joins_takes_half_the_shards_of_one_that_is_keeping_busy(fleet):
    fleet.declare()
    first, second = fleet.worker(64), fleet.worker(64)
    for _ in range(20):
        fleet.receive(*[*range(32)] * 5)
    first.step()
    assert len(first.running) == 32
    fleet.work(0.6, ending=[first, second])
    assert (len(first.running), len(second.running)) == (16, 16)


@pytest.mark.stores("postgres")
@pytest.mark.parametrize("has_another_key", [True, False])
def test_a_key_that_fills_the_window_gives_way_only_to_a_key_behind_it(fleet, monkeypatch, has_another_key):
    monkeypatch.setattr(log_reader, "LARGEST_WINDOW", 600)
    monkeypatch.setattr(log_reader, "AT_ONCE", 500)
    fleet.declare()
    worker = fleet.worker(64)
    *_, last = fleet.receive(*[0] * 2000, 32 * has_another_key)
    fleet.work(1, ending=[worker])
    assert (last in fleet.starts) is rows_ever_written(fleet) is has_another_key


def test_a_retry_keeps_its_place_and_holds_up_no_other_key(fleet):
    fleet.declare()
    worker = fleet.worker()
    first, second, other, others_next = fleet.receive(0, 0, 32, 32)
    worker.step()
    worker.end(first, error=ValueError())
    fleet.work(0.15, ending=[worker])
    assert list(fleet.starts) == [first, other, others_next]
    assert details(fleet.app, second).head == first

    promote(fleet.store, "shop", lambda: None)
    fleet.work(0.3, ending=[worker])
    assert [attempt for _, attempt in fleet.starts[first] + fleet.starts[second]] == [1, 2, 1]


def test_a_job_that_is_cancelled_or_deleted_while_it_waits_never_starts(fleet):
    fleet.declare()
    worker = fleet.worker()
    first, cancelled, deleted, last = fleet.receive(7, 7, 7, 7)
    worker.step()
    assert fleet.store.transition([Transition(cancelled, 0, State.CANCELLED, 0)]) == [True]
    assert fleet.store.delete("shop", [first, deleted]) == 1
    fleet.work(0.3, ending=[worker])
    assert list(fleet.starts) == [first, last]
    assert counts(fleet.app) == {"succeeded": 2, "cancelled": 1}


def test_a_key_keeps_its_order_when_its_job_moves_to_another_queue(fleet):
    fleet.declare()
    ids = fleet.receive(7, 7) + fleet.receive(7, queue="urgent") + fleet.receive(7, stream=None)
    ids += fleet.receive(7)
    worker = fleet.worker()
    for id in ids:
        fleet.work(0.1, worker)
        assert list(worker.running) == [id]
        worker.end(id)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_job_whose_start_was_not_heard_of_runs_once_and_is_not_charged(fleet, when):
    fleet.declare()
    worker, ids = fleet.worker(), fleet.receive(7, 7, 7)
    worker.step()

    def cut(write, transitions):
        fleet.store.hooks.clear()
        if when == "after":
            write()
        raise StoreUnavailable("The connection was cut.")

    fleet.store.hook_results(cut)
    fleet.work(1, ending=[worker])
    assert fleet.starts == {id: [(worker.name, 1)] for id in ids}
    assert counts(fleet.app) == {"succeeded": 3}


def test_a_higher_priority_goes_first_whether_it_is_in_a_log_or_not(fleet):
    job = fleet.declare()
    low, high = fleet.receive(None, None), fleet.receive(None, None, priority=2, binding="urgent")
    middle, lowest = job.using(priority=1).enqueue(b"").id, job.using(priority=-1).enqueue(b"").id
    fleet.work(1, ending=[fleet.worker(concurrency=1)])
    assert list(fleet.starts) == [*high, middle, *low, lowest]


@pytest.mark.every_store
def test_a_topics_history_takes_turns_with_the_direct_jobs_of_its_queue(fleet):
    fleet.declare()
    direct = fleet.declare("direct")
    fleet.app.store.put([BINDINGS.put("shop", "orders", BindingSettings("kafka", ("orders",), ("book",)))])
    fleet.receive(*range(500))
    ids = [direct.enqueue(b"").id for _ in range(3)]
    fleet.work(0.5, ending=[fleet.worker(concurrency=1)])
    assert set(ids) < fleet.starts.keys()


def test_many_throttles_cost_few_commits_a_job(fleet):
    jobs = [fleet.declare(f"job-{n}", throttle=Throttle(f"throttle-{n}", rate=1000)) for n in range(200)]
    fleet.app.enqueue_many(job.prepare(b"") for job in jobs * 2)
    worker = fleet.worker(32)
    fleet.work(1, ending=[worker])
    assert counts(fleet.app) == {"succeeded": 400}
    assert writes(fleet) + fleet.store.calls["put"] < 400 * 1.5


@pytest.mark.every_store
def test_a_job_that_kills_its_worker_fails_alone(fleet):
    job = fleet.declare(retry=Retry(attempts=3))
    culprit, *healthy = (job.enqueue(b"").id for _ in range(8))
    fleet.app.store.put(settings_of(fleet.app))
    worker = fleet.worker(8)
    for _ in range(80):
        fleet.pass_time(1)
        promote(fleet.store, "shop", lambda: None)
        worker.step()
        began = {id: getattr(future, "began", fleet.now) for id, future in worker.running.items()}
        for id, future in worker.running.items():
            future.began = began[id]
        if fleet.now - began.get(culprit, fleet.now) > 2.5:
            rescue(fleet.store, "shop")
            worker = fleet.worker(8)
        else:
            worker.end(*(id for id, at in began.items() if fleet.now - at >= 5 and id != culprit))
    assert {job.id: job.state for job in all_jobs(fleet.app)} == {culprit: "failed"} | dict.fromkeys(
        healthy, "succeeded"
    )


def settings_of(app):
    return [JOBS.put(app.name, name, job.settings) for name, job in app.jobs.items()]


def quick_key(fleet, count):
    """A worker that has claimed `count` jobs of one key together, and their ids."""
    fleet.declare(run_ahead=True)
    worker = fleet.worker(32)
    fleet.receive(None)
    worker.step()
    worker.end(*worker.running)
    worker.step()
    ids = fleet.receive(*[7] * count)
    worker.step()
    assert counts(fleet.app) == {"succeeded": 1, "processing": count}
    return worker, ids


@pytest.mark.every_store
def test_with_run_ahead_a_keys_jobs_run_one_after_another_with_no_write_between(fleet):
    worker, ids = quick_key(fleet, 20)
    before = writes(fleet)
    for id in ids:
        assert list(worker.running) == [id]
        worker.end(id)
    assert writes(fleet) == before
    worker.step()
    assert counts(fleet.app) == {"succeeded": 21}


@pytest.mark.every_store
def test_with_run_ahead_a_failure_sends_the_rest_of_its_key_back_uncharged(fleet):
    worker, ids = quick_key(fleet, 5)
    worker.end(ids[0])
    worker.end(ids[1], error=ValueError())
    worker.step()
    assert counts(fleet.app) == {"succeeded": 2, "scheduled": 1, "waiting": 3}

    fleet.pass_time(1)
    promote(fleet.store, "shop", lambda: None)
    fleet.work(0.5, ending=[worker])
    assert [[attempt for _, attempt in fleet.starts[id]] for id in ids] == [[1], [1, 2], [1], [1], [1]]


@pytest.mark.every_store
@pytest.mark.mysql_too
def test_with_run_ahead_a_crash_runs_the_unrecorded_jobs_again_in_order(fleet):
    worker, ids = quick_key(fleet, 5)
    worker.end(ids[0])
    worker.end(ids[1])
    fleet.starts.clear()
    rescue(fleet.store, "shop")
    fleet.work(0.5, ending=[fleet.worker()])
    assert list(fleet.starts) == ids


@pytest.mark.one_store
def test_run_ahead_needs_a_second_attempt(fleet):
    with pytest.raises(ConfigError, match="more than one attempt"):
        fleet.declare(run_ahead=True, retry=Retry(attempts=1))


@pytest.mark.parametrize("queue", ["default", "undeclared"])
def test_a_key_whose_jobs_have_several_names_never_waits_for_a_poll(fleet, queue):
    for name in ("book", "created", "paid"):
        fleet.declare(name)
    worker = fleet.worker()
    fleet.warm_up(worker)
    ids = [
        id for name in ["created", "paid"] * 3 for id in fleet.receive(7, name=name, queue=queue, stream=None)
    ]
    worker.step()
    for id in ids:
        assert list(worker.running) == [id]
        worker.end(id)
        worker.step(has_news=False)


@with_a_log
def test_an_entry_starts_as_soon_as_another_worker_has_finished_its_keys_row(fleet):
    fleet.declare()
    first, second = fleet.worker(), fleet.worker()
    (row,) = fleet.receive(7, stream=None)
    first.step()
    (entry,) = fleet.receive(7)
    second.step()
    first.end(row)
    fleet.store.transition([result for _, result in first.dispatcher._results.unwritten])
    fleet.pass_time(0.03)
    second.step(has_news=False)
    assert list(second.running) == [entry]


def test_a_job_that_has_one_attempt_is_claimed_only_for_a_free_slot_and_still_gets_one(fleet):
    fleet.declare()
    once = fleet.declare("once", retry=Retry(attempts=1))
    worker = fleet.worker(4)
    fleet.warm_up(worker)
    fleet.receive(*[None] * 2000)
    worker.step()
    handle = once.using(queue="other").enqueue(b"")
    while handle.id not in fleet.starts:
        assert handle.state() is State.ENQUEUED
        fleet.pass_time(0.002)
        worker.end(*worker.running)
        worker.step()
    assert len(fleet.starts) < 1500


def test_jobs_that_have_been_tried_before_are_not_left_waiting_for_a_slot(fleet):
    fleet.declare()
    worker = fleet.worker(4)
    fleet.warm_up(worker)
    ids = fleet.receive(*[None] * 100, stream=None)
    fleet.store.transition([Transition(id, 0, State.ENQUEUED, 1) for id in ids])
    fleet.work(0.05, worker)
    assert counts(fleet.app) == {"succeeded": 300, "processing": 4, "enqueued": 96}
    assert {job.attempt for job in all_jobs(fleet.app, states=(State.ENQUEUED,))} == {1}
