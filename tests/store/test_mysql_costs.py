"""The hot calls pass over no other jobs, whatever the statistics say. The server counts the rows read."""

import pytest

from nexjob_core.store import Expiry, Put, State, Where
from nexjob_core.store.log_protocol import SHARDS
from nexjob_core.store.reserve import on_reserved_connection
from nexjob_core.testing.store_contract.helpers import APP, HOUR, NAME, QUEUE, failure, job, rows, to
from nexjob_core.worker.window import Window
from tests.store.conftest import run_sql
from tests.store.costs import CALLS, fill
from tests.store.test_log import job as message
from tests.store.test_log import lease, start, succeed

CROWD = 500
TABLES = "inputs live history attempts edges dedupe_keys shared_values segments successes"


@pytest.fixture(params=["mysql", pytest.param("mariadb", marks=pytest.mark.thorough)])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=["when empty", pytest.param("when full", marks=pytest.mark.thorough)])
def analyzed(request):
    return request.param


@pytest.fixture
def store(url, connect):
    """The counts belong to a connection. Statistics are left as they are until a test asks for new ones."""
    store = connect(url)
    store.migrate()
    for table in TABLES.split():
        run_sql(url, f"alter table nexjob_{table} stats_auto_recalc = 0")
    with on_reserved_connection():
        with store.reading() as transaction:  # or the rows that an index passes over would not be counted
            transaction.command("set optimizer_switch = 'index_condition_pushdown=off'", [])
        yield store


def rows_read(store, call):
    def so_far():
        with store.reading() as transaction:
            return sum(int(n) for _, n in transaction.query("show status like 'Handler_read_%%'", [])())

    first, before = so_far(), so_far()
    call(store)
    return so_far() - before - (before - first)


def costly(store, url, calls, analyzed):
    if analyzed == "when full":
        run_sql(url, "analyze table " + ", ".join(f"nexjob_{table}" for table in TABLES.split()))
    costs = {name: rows_read(store, call) for name, call in calls.items()}
    assert min(costs.values()) > 0
    return {name: cost for name, cost in costs.items() if cost > CROWD / 2}


def test_no_call_reads_its_way_through_other_rows(store, url, analyzed):
    fill(store, CROWD)
    store.put([Put(f"other {number}", b"") for number in range(CROWD)])
    calls = CALLS | {
        "put": lambda store: store.put([Put("a", b""), Put("b", b""), Put("other 1", None, None)]),
        "shared_values": lambda store: store.shared_values("a"),
    }

    assert costly(store, url, calls, analyzed) == {}
    assert rows_read(store, lambda store: rows(store, binding="not indexed")) > CROWD


def append_segments(store, count, **fields):
    """A batch makes a segment for each shard that it has a key of."""
    for _ in range(count // SHARDS + 1):
        stored = store.enqueue([message(order_hash=key, **fields) for key in range(SHARDS)])
    return stored


def test_no_call_reads_its_way_through_a_log(store, url, analyzed):
    *_, finished = append_segments(store, CROWD)
    succeed(store, start(store, lease(store), per_key=999))
    append_segments(store, CROWD, app="other")
    append_segments(store, CROWD)
    (log,) = [supply.log for supply in store.look(APP)]
    store.enqueue([job(name="rows", order_hash=-key) for key in range(1, CROWD)])
    store.clock.advance(HOUR)
    window, claims = Window(), []

    def lease_some(store):
        window.add(store.lease(log, "ada", dict.fromkeys(range(4)), 8, take_over=False), 0)

    def fail(store):
        claim = claims.pop()
        assert store.transition([to(State.FAILED, claim, origin=claim.origin, report=failure())]) == [True]

    calls = {
        "append": lambda store: store.enqueue([message(order_hash=1), message(order_hash=2)]),
        "look": lambda store: store.look(APP),
        "lease": lease_some,
        "start": lambda store: claims.extend(start(store, window, 3)),
        "busy_workers": lambda store: store.busy_workers(APP),
        "in_flight": lambda store: store.in_flight(APP, "ada"),
        "succeed": lambda store: succeed(store, [claims.pop()]),
        "fail": fail,
        "spill": lambda store: store.record([], [], window.take(1, 1), [1], {}),
        "take over": lambda store: store.lease(log, "bob", dict.fromkeys(range(4)), 8, take_over=True),
        "details": lambda store: store.details(APP, [finished]),
        "find a page": lambda store: store.find(Where(app=APP, states=(State.SUCCEEDED,)), limit=3),
        "purge": lambda store: store.purge(APP, Expiry(QUEUE, NAME, State.SUCCEEDED, store.info().now), 3),
        "prune_expired": lambda store: store.prune_expired(APP, 0, 9),
    }

    assert costly(store, url, calls, analyzed) == {}
    assert store.verify() == []
