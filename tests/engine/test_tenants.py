"""Tenants' turns, throttles and breakers, on workers that the test steps."""

import asyncio
from collections import Counter
from unittest.mock import Mock

import pytest

from nexjob_core import Batch, Breaker, Retry, Throttle, current_job
from nexjob_core.admin.controls import set_paused
from nexjob_core.fleet.shared import PROCESSES, tenant_circuits
from nexjob_core.fleet.values import Process
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import NewJob
from tests.engine.stepping import ENVELOPE
from tests.support import counts


@pytest.fixture
def tenants_of(fleet):
    """Counts jobs by their tenants, once they have started."""
    seen = {}
    fleet.on_start = lambda worker, job: seen.update({job.id: job.tenant})
    return lambda ids=seen: Counter(seen[id] for id in ids)


@pytest.fixture(autouse=True)
def heartbeats(fleet):
    """Or one worker would take another's permits for those of a dead process."""
    alive = Process("host", 1, "session", 0, 1e9, None, ())
    fleet.app.store.put([PROCESSES.put("shop", f"worker-{number}", alive) for number in range(2)])


def receive(fleet, tenant, count, **options):
    return fleet.receive(*[None] * count, tenant=tenant, **options)


def stored(fleet):
    return [each.key for each in fleet.app.store.shared_values("shop/tenant-")]


@pytest.mark.every_store
def test_tenants_take_turns_however_many_jobs_one_has_in_front(fleet, tenants_of):
    fleet.declare()
    receive(fleet, "noisy", 300)
    for tenant in ("a", "b", ""):
        receive(fleet, tenant, 3)
    worker = fleet.worker(concurrency=1)
    for _ in range(12):
        worker.step()
        worker.end(*worker.running)

    assert tenants_of() == {"noisy": 3, "a": 3, "b": 3, "": 3}


def test_jobs_with_no_tenant_and_tenants_jobs_starve_neither(fleet, tenants_of):
    fleet.declare()
    receive(fleet, None, 100)
    receive(fleet, "a", 100)
    worker = fleet.worker(concurrency=1)
    for _ in range(40):
        worker.step()
        worker.end(*worker.running)

    assert min(tenants_of()[None], tenants_of()["a"]) >= 10


def test_a_tenant_whose_jobs_hang_leaves_slots_for_the_others(fleet, tenants_of):
    fleet.declare()
    receive(fleet, "hanging", 100)
    worker = fleet.worker(concurrency=20)
    fleet.work(0.5, worker)
    assert tenants_of(worker.running) == {"hanging": 18}

    receive(fleet, "new", 5)
    worker.step()
    assert tenants_of(worker.running) == {"hanging": 18, "new": 1}
    worker.end(*[id for id in worker.running if tenants_of([id])["hanging"]][:5])
    worker.step(has_news=False)
    assert tenants_of(worker.running) == {"hanging": 13, "new": 5}


def hanging_batches(fleet, size):
    calls = []

    @fleet.app.job(name="book", batch=Batch(size=size, wait=0))
    async def book(bodies: list[bytes]):
        calls.append((current_job().tenant, sum(map(len, bodies))))
        await asyncio.Future()

    return calls


@pytest.mark.one_store
def test_a_tenant_whose_batches_hang_leaves_a_slot_even_of_a_few(fleet):
    calls, worker = hanging_batches(fleet, 1), fleet.worker(concurrency=4)
    for tenant in "hanging", "new":
        receive(fleet, tenant, 10)
        fleet.work(0.5, worker)

    assert [tenant for tenant, _ in calls] == ["hanging"] * 3 + ["new"]


@pytest.mark.one_store
def test_tenants_batches_in_flight_are_bounded_in_bytes(fleet, monkeypatch):
    monkeypatch.setattr("nexjob_core.worker.batches.MOST_BYTES", 4000)
    calls = hanging_batches(fleet, 2)
    fleet.app.store.enqueue([NewJob("shop", "shop.default", "book", b"x" * 1000, ENVELOPE, tenant="a")] * 20)
    fleet.work(0.5, fleet.worker(concurrency=32))

    assert calls == [("a", 2000)] * 2


@pytest.mark.one_store
def test_a_permit_is_given_back_if_its_claim_fails(fleet, tenants_of):
    fleet.declare(throttle=Throttle("hooks", rate=1, per=3600, per_tenant=True))
    worker = fleet.worker()
    for tenant in "a", "b":
        receive(fleet, tenant, 1)
        fleet.work(0.3, ending=[worker])
        set_paused(fleet.app.store, "shop", "other", True)  # which the next claim finds out

    assert tenants_of() == {"a": 1, "b": 1}


@pytest.mark.one_store
def test_a_review_looks_for_the_canaries_of_only_a_few_idle_tenants(fleet, monkeypatch):
    fleet.app.queue("default", breaker=Breaker(per_tenant=True))
    fleet.declare()
    circuit = Circuit(Stage.OPEN, until=fleet.app.store.info().now - 10, wait=240, canaries=(10**6,))
    fleet.app.store.put([tenant_circuits("shop.default").put("shop", str(n), circuit) for n in range(500)])
    monkeypatch.setattr("nexjob_core.worker.limiters.recall_canaries", recall := Mock())
    fleet.worker().step()

    assert 0 < recall.call_count <= 50


def test_a_key_keeps_its_order_across_tenants(fleet):
    fleet.declare()
    ids = [id for tenant in (None, "a", "b", None, "a") for id in fleet.receive(7, 7, tenant=tenant)]
    fleet.work(3, ending=[fleet.worker()])

    assert list(fleet.starts) == ids


@pytest.mark.every_store
def test_each_tenant_has_the_whole_rate_across_workers_and_leaves_nothing_behind(fleet, tenants_of):
    fleet.declare(throttle=Throttle("hooks", rate=5, per=5000, per_tenant=True))
    for tenant in ("a", "b", None):
        receive(fleet, tenant, 4)
    workers = [fleet.worker(), fleet.worker()]
    for started in range(1, 5):
        fleet.work(0.3, ending=workers)
        assert tenants_of() == dict.fromkeys(("a", "b", None), started)
        fleet.pass_time(1100)

    fleet.work(0.1, ending=workers)
    assert (counts(fleet.app), stored(fleet)) == ({"succeeded": 12}, [])


@pytest.mark.mysql_too
def test_each_tenant_has_the_whole_concurrency_across_workers(fleet, tenants_of):
    fleet.declare(throttle=Throttle("hooks", concurrency=2, per_tenant=True))
    for tenant in "abc":
        receive(fleet, tenant, 6)
    workers = [fleet.worker(), fleet.worker()]
    for _ in range(3):
        fleet.work(0.3, *workers)
        assert tenants_of([id for worker in workers for id in worker.running]) == dict.fromkeys("abc", 2)
        for worker in workers:
            worker.end(*worker.running)

    fleet.work(4, *workers)
    assert (counts(fleet.app), stored(fleet)) == ({"succeeded": 18}, [])


def test_a_throttle_that_is_not_per_tenant_is_shared_fairly(fleet, tenants_of):
    fleet.declare(throttle=Throttle("hooks", rate=5, per=5000))
    for tenant in "ab":
        receive(fleet, tenant, 20)
    worker = fleet.worker()
    for _ in range(6):
        fleet.work(0.2, ending=[worker])
        fleet.pass_time(1100)

    assert tenants_of() == {"a": 3, "b": 3}


@pytest.mark.every_store
def test_a_dead_endpoint_opens_only_its_tenants_breaker_which_closes_and_goes(fleet, tenants_of):
    fleet.app.queue("default", breaker=Breaker(failures=2, open_for=600, recover_for=1, per_tenant=True))
    fleet.declare(retry=Retry(attempts=3, backoff=0.1))
    receive(fleet, "dead", 20)
    worker, other = fleet.worker(concurrency=1), fleet.worker(concurrency=1)

    def work(seconds, *workers, is_dead):
        for _ in range(round(seconds / 0.05)):
            fleet.app.store.promote("shop", 100)
            fleet.work(0.05, *workers)
            for each in workers:
                for id in list(each.running):
                    each.end(id, error=OSError() if is_dead and tenants_of([id])["dead"] else None)

    work(0.5, worker, is_dead=True)
    receive(fleet, "alive", 10)
    work(1, worker, other, is_dead=True)
    assert tenants_of() == {"dead": 2, "alive": 10}

    fleet.pass_time(600)
    work(0.5, worker, other, is_dead=True)
    assert sum(map(len, fleet.starts.values())) == 13  # one canary, in all the fleet

    fleet.pass_time(1200)
    work(4, worker, other, is_dead=False)
    assert (counts(fleet.app), stored(fleet)) == ({"succeeded": 30}, [])


def test_a_tenants_only_job_is_its_canary_again_and_again_at_no_cost(fleet):
    fleet.app.queue("default", breaker=Breaker(failures=1, open_for=1, max_open_for=1, per_tenant=True))
    fleet.declare(retry=Retry(attempts=2, backoff=0.1))
    (id,), worker = receive(fleet, "dead", 1), fleet.worker()
    for _ in range(280):
        fleet.app.store.promote("shop", 100)
        fleet.work(0.05, worker)
        worker.end(*worker.running, error=OSError())

    assert [attempt for _, attempt in fleet.starts[id]][:5] == [1, 2, 2, 2, 2]


def test_the_breaker_of_a_tenant_that_has_gone_is_forgotten(fleet):
    fleet.app.queue("default", breaker=Breaker(per_tenant=True))
    fleet.declare(retry=Retry(attempts=1))
    receive(fleet, "gone", 1)
    worker = fleet.worker()
    worker.step()
    worker.end(*worker.running, error=OSError())
    fleet.work(2, worker)
    assert len(stored(fleet)) == 1

    fleet.pass_time(86400)
    fleet.work(0.1, worker)
    assert stored(fleet) == []
