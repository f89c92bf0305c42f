"""Tenants' quick jobs run from PostgreSQL's log, and become rows whenever they need to take turns."""

from collections import Counter

import pytest
from msgspec.structs import replace

from nexjob_core import Batch, Breaker, Retry, StoreUnavailable, Throttle
from nexjob_core.admin.controls import set_paused
from nexjob_core.fleet.invitations import Invited
from nexjob_core.store import NewJob, Where
from tests.engine.stepping import ENVELOPE
from tests.support import counts

pytestmark = pytest.mark.stores("postgres")

MANY = [f"tenant-{number}" for number in range(200)]


@pytest.fixture
def started(fleet):
    """The tenant of each job as it starts, with the time."""
    starts = []
    # The store's clock also runs by itself, which would let a rate allow more on a slow machine.
    fleet.store.hooks["info"] = lambda info: replace(info(), now=fleet.now)
    fleet.on_start = lambda worker, job: starts.append((job.tenant, fleet.now))
    return starts


def receive(fleet, tenants, key=None, **fields):
    fields = {"binding": "orders", "stream": 1, "order_hash": key} | fields
    jobs = [NewJob("shop", "shop.default", "book", b"", ENVELOPE, tenant=each, **fields) for each in tenants]
    return fleet.store.enqueue(jobs)


def run(fleet, worker, steps, seconds=0.002):
    for _ in range(steps):
        worker.step()
        fleet.pass_time(seconds)
        worker.end(*worker.running)


def quick_worker(fleet, started, concurrency=20):
    worker = fleet.worker(concurrency)
    receive(fleet, ["first"])
    run(fleet, worker, 2)
    fleet.work(1.1, worker)
    assert counts(fleet.app) == {"succeeded": 1}
    started.clear()
    return worker


def invited(fleet):
    return Invited(fleet.store, "shop").names()


def with_rows_ready(fleet):
    return dict(fleet.store.ready_tenants("shop", "shop.default", "book", after=None, limit=999, most=9999))


def tally(started):
    return Counter(tenant for tenant, _ in started)


@pytest.mark.parametrize("throttle", [None, Throttle("hooks", rate=20, per_tenant=True)])
def test_quick_jobs_of_many_tenants_never_become_rows(fleet, started, throttle):
    fleet.app.queue("default", breaker=Breaker(per_tenant=True))
    fleet.declare(throttle=throttle)
    worker, claimed = quick_worker(fleet, started), []
    fleet.store.hooks["claim_for_tenants"] = lambda *call: claimed.append(call) or []
    receive(fleet, sorted(MANY * 2))
    run(fleet, worker, 80)

    assert (tally(started), claimed) == (dict.fromkeys(MANY, 2), [])
    assert fleet.store.count(Where(app="shop", tenant=MANY[0])) == 2
    assert counts(fleet.app) == {"succeeded": 401}


def test_a_tenant_over_its_rate_keeps_to_it_and_holds_up_no_other(fleet, started):
    fleet.declare(throttle=Throttle("hooks", rate=20, per_tenant=True))
    worker = quick_worker(fleet, started)
    receive(fleet, ["eager"] * 60 + MANY)
    run(fleet, worker, 30)
    assert tally(started).keys() == {"eager", *MANY}

    run(fleet, worker, 150, 0.01)
    times = [at for tenant, at in started if tenant == "eager"]
    assert len(times) > 21
    assert min(later - earlier for earlier, later in zip(times, times[20:], strict=False)) >= 1
    assert with_rows_ready(fleet) == {"eager": 60 - len(times)}


@pytest.mark.parametrize("key", [None, 7])
def test_a_noisy_tenants_backlog_gives_way_to_the_jobs_behind_it(fleet, started, key):
    fleet.declare()
    worker = quick_worker(fleet, started)
    receive(fleet, ["noisy"] * 6000, key)
    receive(fleet, MANY)
    run(fleet, worker, 100)

    assert tally(started).keys() == {"noisy", *MANY}
    assert tally(started)["noisy"] < 2000


def test_a_backlog_of_many_noisy_tenants_gives_way_too_and_ends_the_invitation(fleet, started):
    fleet.declare()
    worker = quick_worker(fleet, started)
    receive(fleet, MANY[:12] * 500)
    receive(fleet, ["new"])
    run(fleet, worker, 60)

    assert [tenant for tenant, _ in started].index("new") < 2000
    assert invited(fleet) == set()


def test_priority_puts_no_tenant_before_another(fleet, started):
    fleet.declare()
    worker = quick_worker(fleet, started)
    receive(fleet, MANY * 10, priority=5)
    receive(fleet, ["low"], binding="other")
    run(fleet, worker, 60)

    assert [tenant for tenant, _ in started].index("low") < 1000


def test_jobs_with_no_tenant_keep_their_own_rate_beside_a_long_log(fleet, started):
    fleet.declare(throttle=Throttle("hooks", rate=20, per_tenant=True))
    worker = quick_worker(fleet, started)
    receive(fleet, [f"tenant-{number}" for number in range(6000)])
    fleet.receive(*[None] * 4, stream=None)
    run(fleet, worker, 40, 0.007)

    assert tally(started)[None] == 4
    assert len(started) < 6000


def test_a_tenants_rows_get_a_share_beside_a_long_log(fleet, started):
    fleet.declare()
    worker = quick_worker(fleet, started)
    receive(fleet, MANY * 15)
    fleet.receive(*[None] * 10, tenant="direct", stream=None)
    run(fleet, worker, 20)

    assert tally(started)["direct"] == 10
    assert len(started) < 1000


def test_when_quick_jobs_begin_to_hang_a_slot_is_still_kept_for_a_new_tenant(fleet, started):
    fleet.declare()
    worker = quick_worker(fleet, started)
    receive(fleet, ["hanging"] * 50)
    worker.step()
    receive(fleet, ["new"])
    worker.step()
    assert tally(started) == {"hanging": 18, "new": 1}

    fleet.work(0.5, worker)
    assert (len(started), with_rows_ready(fleet)) == (19, {"hanging": 32})


def test_a_worker_with_no_free_slot_goes_on_making_rows(fleet, started):
    fleet.declare()
    worker = fleet.worker(concurrency=1)
    receive(fleet, ["noisy"] * 3000)
    receive(fleet, ["late"])
    worker.step()

    assert with_rows_ready(fleet) == {"noisy": 2999, "late": 1}


def test_the_entries_of_a_tenant_whose_breaker_is_open_become_rows_and_use_no_attempt(fleet, started):
    fleet.app.queue("default", breaker=Breaker(failures=1, open_for=600, per_tenant=True))
    fleet.declare(retry=Retry(attempts=2, backoff=600))
    worker = quick_worker(fleet, started)
    receive(fleet, ["dead"])
    worker.step()
    worker.end(*worker.running, error=OSError())
    receive(fleet, ["dead", "alive"] * 5)
    run(fleet, worker, 40, 0.01)

    assert (tally(started), with_rows_ready(fleet)) == ({"dead": 1, "alive": 5}, {"dead": 5})


def test_a_deferred_entry_whose_lease_is_revoked_runs_once(fleet, started):
    fleet.declare(throttle=Throttle("hooks", rate=20, per_tenant=True))
    worker = quick_worker(fleet, started)
    *kept, cancelled = receive(fleet, ["eager"] * 4)
    worker.step()
    assert fleet.store.delete("shop", [cancelled]) == 1
    run(fleet, worker, 60, 0.01)

    assert [fleet.starts[id] for id in [*kept, cancelled]] == [[(worker.name, 1)]] * 3 + [[]]


def test_entries_whose_start_had_no_reply_are_found_again(fleet, started):
    fleet.declare(throttle=Throttle("hooks", rate=20, per_tenant=True))
    worker = quick_worker(fleet, started)
    receive(fleet, MANY[:5])
    fleet.store.fail_once("record", StoreUnavailable("The reply was lost."), after=True)
    with pytest.raises(StoreUnavailable):
        worker.step()
    fleet.work(2, ending=[worker])

    assert tally(started) == dict.fromkeys(MANY[:5], 1)


def test_two_workers_that_book_for_one_tenant_keep_its_rate(fleet, started):
    fleet.declare(throttle=Throttle("hooks", rate=20, per_tenant=True))
    workers = [quick_worker(fleet, started), fleet.worker(20)]
    for number in range(300):
        receive(fleet, ["eager", MANY[number % 200]])
        run(fleet, workers[number // 3 % 2], 1, 0.004)
        run(fleet, workers[number // 3 % 2], 1, 0)

    times = [at for tenant, at in started if tenant == "eager"]
    assert {name for starts in fleet.starts.values() for name, _ in starts} == {"worker-0", "worker-1"}
    assert len(times) > 20
    assert min(later - earlier for earlier, later in zip(times, times[20:], strict=False)) >= 1


def test_an_invitation_lasts_while_a_worker_runs_the_job_quickly(fleet, started):
    fleet.declare()
    worker = quick_worker(fleet, started)
    fleet.work(5, worker)
    assert invited(fleet) == {"book"}

    fleet.pass_time(3)
    assert invited(fleet) == set()
    worker.step()
    assert invited(fleet) == {"book"}

    receive(fleet, MANY[:18])
    run(fleet, worker, 1, 0.1)
    fleet.work(1.1, worker)
    assert invited(fleet) == set()


def test_a_pause_ends_the_invitation(fleet, started):
    fleet.declare()
    worker = quick_worker(fleet, started)
    set_paused(fleet.store, "shop", "shop.default", True)
    receive(fleet, ["a"])
    fleet.work(1.1, worker)

    assert (invited(fleet), started, with_rows_ready(fleet)) == (set(), [], {"a": 1})


@pytest.mark.parametrize(
    "throttle", [Throttle("all", rate=1000), Throttle("each", concurrency=5, per_tenant=True)]
)
def test_tenants_that_share_or_count_permits_are_not_invited(fleet, started, throttle):
    fleet.declare(throttle=throttle)
    quick_worker(fleet, started)

    assert invited(fleet) == set()


def test_a_batch_is_not_invited_and_still_runs_what_is_in_its_log(fleet):
    sizes = []

    @fleet.app.job(name="book", batch=Batch(size=10, wait=0))
    async def book(bodies: list[bytes]):
        sizes.append(len(bodies))

    worker = fleet.worker()
    for _ in range(2):
        receive(fleet, MANY[:10])
        fleet.work(1.1, worker)

    assert (sizes, invited(fleet)) == ([10, 10], set())


def test_a_follow_up_with_a_tenant_is_a_row(fleet):
    following = fleet.declare("follow")
    fleet.declare()
    worker = fleet.worker()
    fleet.on_start = lambda worker, job: following.enqueue_on_success(b"")
    receive(fleet, ["a"])
    worker.step()
    worker.end(*worker.running)
    worker.dispatcher.stop_claiming()
    worker.step()

    assert [(each.name, each.log, each.has_tenant) for each in fleet.store.look("shop")] == [
        ("follow", None, True)
    ]
