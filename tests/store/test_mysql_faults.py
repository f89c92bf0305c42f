"""Processes that freeze, connections that go silent, and a server that stops."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nexjob_core.errors import StoreUnavailable
from nexjob_core.store import Put, State
from nexjob_core.testing.store_contract.helpers import APP, add, claim, job, rows, to
from tests.servers.proxy import Proxy
from tests.servers.waiting import wait_until
from tests.store.conftest import run_sql
from tests.support import all_jobs, wait_for_counts

MIB = 2**20


@pytest.fixture(params=["mysql", pytest.param("mariadb", marks=pytest.mark.thorough)])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def url(server):
    with server.emptied_database() as url:
        yield url


@pytest.fixture
def store(url, connect):
    """It waits for a lock for longer than a hasty store may hold one."""
    store = connect(url)
    store.migrate()
    return store


@pytest.fixture
def hasty(connect):
    """Opens a store with the shortest timeouts."""

    def open_hasty(url):
        store = connect(url)
        store.deadline = 1
        return store

    return open_hasty


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


def while_idle(transaction):
    pass


def while_sending(transaction):
    """A packet's header promises more than follows."""
    transaction._send.__self__.connection.driver._sock.sendall(b"\xff\xff\x0f\x00\x03select ")


def while_receiving(transaction):
    """More than the sockets can hold."""
    large = b" union all ".join([b"select repeat('x', %d)" % (8 * MIB)] * 8)
    transaction._send.__self__.connection.driver._execute_command(3, large)


@pytest.mark.parametrize(
    ("lock", "stand_still"),
    [("lock_ids", while_idle), ("lock", while_sending), ("lock", while_receiving)],
)
def test_the_server_cuts_off_whoever_stands_still_with_a_lock(store, url, hasty, lock, stand_still):
    with pytest.raises(StoreUnavailable), hasty(url).writing() as transaction:  # noqa: PT012
        getattr(transaction, lock)()
        transaction.upsert("nexjob_wakeups", "app", "times", [("frozen", 1)])
        transaction.flush()
        stand_still(transaction)
        add(store, job())

    assert len(rows(store)) == 1
    assert run_sql(url, "select app from {}wakeups") == []


@pytest.mark.thorough
def test_a_migration_that_stands_still_is_cut_off_too(url, hasty, connect):
    frozen, has_lock, thaw = hasty(url), threading.Event(), threading.Event()

    class Freezing(list):
        def __iter__(self):
            has_lock.set()
            thaw.wait()
            return super().__iter__()

    frozen.migrations = Freezing(frozen.migrations)
    with ThreadPoolExecutor() as threads:
        migrating = threads.submit(frozen.upgrade)
        try:
            assert has_lock.wait(60)
            connect(url).migrate()
        finally:
            thaw.set()
        assert isinstance(migrating.exception(), StoreUnavailable)


FREEZING = """
app = App("shop", heartbeat_interval=0.3, heartbeat_timeout=6)

@app.job(name="pay", retry=Retry(backoff=0))
def pay():
    current_job().transaction().execute("update account set paid = paid + 1")
    note(os.getpid())
    if os.environ.get("FREEZE") == "in its own transaction":
        signal.raise_signal(signal.SIGSTOP)
    elif "FREEZE" in os.environ:
        with app.store.writing() as transaction:
            transaction.lock_ids()
            transaction.lock()
            transaction.flush()
            signal.raise_signal(signal.SIGSTOP)

@app.job(name="stand_by", queue="long")
def stand_by():
    note("standing by")
    wait_for_file("done")
"""


@pytest.mark.parametrize(
    "where", ["with both locks", pytest.param("in its own transaction", marks=pytest.mark.thorough)]
)
def test_only_the_frozen_worker_is_taken_for_dead_and_its_job_pays_once(url, project, where):
    run_sql(url, "create table account (id int primary key, paid int) select 1 as id, 0 as paid")
    app = project.write(FREEZING, url)
    add(app.opener.ready(), job(name="stand_by", queue="long"))
    bystander = project.start("worker", "shop:app", "--queues", "long")
    project.wait_for_notes(1)
    add(app.store, job(name="pay", queue="shop.default"))
    frozen = project.start("worker", "shop:app", "--queues", "default", FREEZE=where)
    project.wait_for_notes(2)
    successor = project.start("worker", "shop:app", "--queues", "default")

    wait_for_counts(app, succeeded=1, processing=1)
    frozen.send_signal(signal.SIGCONT)
    frozen.wait_for_output("It starts afresh")
    project.touch("done")
    wait_for_counts(app, succeeded=2)

    assert run_sql(url, "select paid from account") == [(1,)]
    assert {each.name: each.attempt for each in all_jobs(app)} == {"stand_by": 1, "pay": 2}
    assert "starts afresh" not in bystander.output() + successor.output()


def test_evict_ends_the_jobs_transactions_of_that_store_and_of_no_other(store, url, connect):
    run_sql(url, "create table ledger (id int primary key)")
    store.enqueue([job()] * 3)
    frozen, claims = connect(url), claim(store)
    transactions = [frozen.begin(), frozen.begin(), store.begin()]
    for number, transaction in enumerate(transactions):
        transaction.connection(asynchronous=False).execute("insert into ledger values (%s)", [number])

    store.evict(frozen.session)

    run_sql(url, "insert into ledger values (0), (1)")  # which would wait for their locks
    for transaction, claimed in zip(transactions[:2], claims, strict=False):
        with pytest.raises(StoreUnavailable):
            transaction.commit([to(State.SUCCEEDED, claimed)])
    assert transactions[2].commit([to(State.SUCCEEDED, claims[2])])
    assert len(rows(store, states=(State.SUCCEEDED,))) == 1


def test_a_search_on_a_silent_connection_is_made_again_on_a_new_one(store, proxy, hasty):
    add(store, job())
    (cut_off := hasty(proxy.url)).info()
    proxy.silence()

    assert len(cut_off.job_counts(APP)) == 1


def test_a_jobs_slow_statement_goes_on_and_its_silent_session_is_ended(store, url, proxy, hasty):
    run_sql(url, "create table ledger (id int primary key)")
    transaction = hasty(proxy.url).begin()
    lent = transaction.connection(asynchronous=False)
    lent.execute(b"insert into ledger select sleep(2.2) where length(_binary'\xff\x93')")  # not all is text
    proxy.silence()

    with pytest.raises(Exception, match="Lost connection") as caught:
        lent.execute("select 1")

    assert transaction.is_outage(caught.value)
    transaction.rollback()
    run_sql(url, "insert into ledger values (0)")  # which would wait for its lock


@pytest.mark.thorough
def test_a_call_fails_when_the_whole_server_is_silent(store, proxy, hasty):
    (cut_off := hasty(proxy.url)).info()
    proxy.hold()
    with pytest.raises(StoreUnavailable):
        rows(cut_off)
    proxy.restore()
    assert rows(cut_off) == []


def test_a_write_whose_reply_is_lost_is_not_made_again(store, proxy, connect):
    (unlucky := connect(proxy.url)).info()
    proxy.drop_reply_to(b"commit and no chain")

    with pytest.raises(StoreUnavailable):
        add(unlucky, job())

    wait_until(lambda: rows(store))
    assert add(unlucky, job()) == [2]


@pytest.mark.thorough  # the chaos campaign crashes one in every run
@pytest.mark.parametrize("end", ["crash", "stop"])
def test_what_was_stored_outlasts_the_server_and_the_store_connects_again(own_mysql, connect, end):
    (store := connect(own_mysql.create_database())).migrate()
    store.enqueue([job(b"kept")], [Put("position", b"1")])
    (idle := connect(store._url)).info()
    before, listener = store.info(), store.listen(APP)

    getattr(own_mysql, end)()
    for call in (store.info, lambda: add(store, job()), lambda: listener.wait(0), store.begin):
        with pytest.raises(StoreUnavailable):
            call()
    own_mysql.start()

    assert add(idle, job(b"next")) == [2]
    assert [each.body for each in claim(store)] == [b"kept", b"next"]
    assert [each.value for each in store.shared_values("")] == [b"1"]
    assert store.info().up_since > before.up_since
    store.notify(APP)
    assert listener.wait(60)
