"""The database's trouble is charged to no job, and does not outlast its cause."""

import itertools
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psycopg
import pytest

from nexjob_core import Batch, ConfigError, Retry, SchemaError, StoreUnavailable, current_job
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import PROCESSES
from nexjob_core.fleet.values import Process
from nexjob_core.jobs.outbox import staged_prefix
from nexjob_core.maintenance.rescue import rescue
from nexjob_core.maintenance.unstage import unstage
from nexjob_core.store import Grant, NewJob, Put
from tests.engine.faults import Hooked
from tests.pipelines.database import Ledger
from tests.servers.postgres import Databases, PostgresServer, Standby
from tests.servers.proxy import Proxy
from tests.servers.server import supplied
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, details, wait_for_counts

ONCE = Retry(attempts=1)
OURS = """
    select count(*) from pg_stat_activity where datname = current_database() and application_name ^@ 'nexjob'
"""


@pytest.fixture
def standby(own_postgres):
    yield from supplied(Standby(own_postgres))


@pytest.fixture
def small_postgres():
    yield from supplied(PostgresServer(max_connections=30))


def booking(app, ledger, before=lambda n: None):
    @app.job(retry=ONCE)
    def book(n: int):
        connection = current_job().transaction()
        before(n)
        connection.execute(ledger.insert, [n])

    return book


@pytest.mark.parametrize("by", ["a name", "two hosts"])
def test_every_connection_follows_a_switch_over(make_app, own_postgres, standby, by):
    ledger = Ledger(own_postgres.url)
    with Proxy(own_postgres.url) as name:
        hosts = f"{own_postgres.port},127.0.0.1:{standby.port}/"
        app = make_app(
            name.url if by == "a name" else own_postgres.url.replace(f"{own_postgres.port}/", hosts)
        )
        began, switched = threading.Event(), threading.Event()
        book = booking(app, ledger, lambda n: n == 1 and (began.set(), switched.wait(60)))
        with app.running():
            assert book.enqueue(0).wait() == "succeeded"
            book.enqueue(1)
            assert began.wait(60)
            own_postgres.refuse_writes()
            name.redirect(standby.port)
            for _ in range(3):  # meanwhile only a standby answers
                with pytest.raises(StoreUnavailable):
                    book.enqueue(-1)
            switched.set()
            standby.take_over()
            app.enqueue_many(book.prepare(n) for n in range(2, 8))
            wait_for_counts(app, succeeded=8)

    ledger.url = standby.url
    assert ledger.rows() == list(range(8))
    assert {job.attempt for job in all_jobs(make_app(standby.url))} == {1}


def test_after_a_promotion_a_silent_worker_gets_a_whole_timeout_to_report_in(make_app, own_postgres, standby):
    before = make_app(own_postgres.url)
    before.job(name="job")(lambda: None).enqueue()
    with before.running(workers=False):
        wait_until(lambda: live_processes(before.store, "shop"))
    before.store.put([PROCESSES.put("shop", "slow", Process("host", 1, "session", 0, 60, None, ()))])
    before.store.claim("shop", "slow", [Grant("shop.default", "job", 1)], 1)
    own_postgres.refuse_writes()
    standby.take_over()

    after = make_app(standby.url)
    after.store.clock.advance(3600)  # the standby has been up for long
    rescue(after.store, "shop")
    assert counts(after) == {"processing": 1}
    after.store.clock.advance(61)
    rescue(after.store, "shop")
    assert counts(after) == {"enqueued": 1}


@pytest.mark.parametrize("timeout", [None, 0.3])
def test_jobs_wait_uncharged_while_the_server_has_no_connection_to_give(
    make_app, small_postgres, caplog, timeout
):
    app, ledger = make_app(small_postgres.url), Ledger(small_postgres.url)

    @app.job(retry=ONCE, timeout=timeout)
    def book(n: int):
        current_job().transaction().execute(ledger.insert, [n])

    with app.running():
        wait_until(lambda: live_processes(app.store, "shop"))
        with small_postgres.exhausted():
            app.enqueue_many(book.prepare(n) for n in range(1 if timeout else 40))
            wait_until(lambda: ("problem with the store" if timeout else "too many clients") in caplog.text)
            book.timeout = None
        wait_for_counts(app, succeeded=1 if timeout else 40)


def test_a_rotated_password_is_waited_for_and_taken_from_its_function(make_app, postgres_url, caplog):
    database, role = Databases(postgres_url), postgres_url.rpartition("/")[2]
    database.execute(f"create role {role} login superuser password 'first'")
    password = ["first"]
    app = make_app(
        f"postgresql://{role}@{postgres_url.rpartition('@')[2]}", store_password=lambda: password[0]
    )
    book = booking(app, Ledger(postgres_url))
    with app.running():
        wait_until(lambda: live_processes(app.store, "shop"))
        database.execute(f"alter role {role} password 'second'")
        handle = book.enqueue(1)
        wait_until(lambda: "authentication failed" in caplog.text)
        password[0] = "second"
        assert handle.wait() == "succeeded"


@pytest.mark.parametrize("kind", ["redis", "mongodb"])
def test_the_other_servers_take_a_password_from_a_function_too(make_app, request, kind):
    url, secret = request.getfixturevalue(f"{kind}_url"), request.getfixturevalue(kind).password
    answers = iter(["expired"])
    app = make_app(url.replace(f":{secret}@", "@"), store_password=lambda: next(answers, secret))
    job = app.job(name="job")(lambda: None)

    with pytest.raises(ConfigError, match="refused"):
        job.enqueue()
    assert job.enqueue().state() == "enqueued"


def test_a_password_function_that_fails_is_an_outage(make_app, postgres_url):
    with pytest.raises(StoreUnavailable, match="store_password has failed: ZeroDivisionError"):
        make_app(postgres_url, store_password=lambda: 1 / 0).store.info()


@pytest.mark.every_store
@pytest.mark.parametrize("batch", [None, Batch(size=3)])
def test_a_handler_whose_own_enqueue_meets_an_outage_is_not_charged(make_app, store_url, batch):
    store = Hooked(store_url)
    app = make_app(store)
    child = app.job(name="child")(lambda: None)

    @app.job(retry=ONCE, batch=batch)
    def parent(numbers: list[int]):
        try:
            child.enqueue()
        except StoreUnavailable as error:
            raise RuntimeError("could not order") from error

    handle = parent.enqueue([1])
    store.fail_once("enqueue", StoreUnavailable("The store is down."))
    with app.running():
        wait_for_counts(app, succeeded=2)
    assert details(app, handle.id).job.attempt == 1


def test_a_handler_that_always_breaks_its_own_connection_fails_in_the_end(
    make_app, postgres_url, monkeypatch
):
    monkeypatch.setattr("nexjob_core.worker.run.MOST_REFUNDS", 2)
    app, calls = make_app(postgres_url), itertools.count(1)

    @app.job(retry=ONCE)
    def reckless():
        next(calls)
        current_job().transaction().execute("select pg_terminate_backend(pg_backend_pid())")

    with app.running():
        assert reckless.enqueue().wait() == "failed"
    assert next(calls) == 4


def test_connections_are_capped_and_idle_ones_close(make_app, postgres_url, monkeypatch):
    monkeypatch.setattr("nexjob_core.store.postgres.connections.IDLE_SECONDS", 0.1, raising=False)
    app, database = make_app(postgres_url), Databases(postgres_url)
    app.store.info()
    with psycopg.connect(postgres_url) as blocker, ThreadPoolExecutor(60) as threads:
        blocker.execute("lock nexjob_store.inputs")
        reads = [threads.submit(app.store.details, "shop", [1]) for _ in range(60)]
        wait_until(lambda: database.execute(f"{OURS} and wait_event_type = 'Lock'") >= 10)
        with app.running(workers=False):  # the heartbeat has a connection of its own
            wait_until(
                lambda: database.execute(
                    "select count(*) from nexjob_store.shared_values where key ~ 'process'"
                )
            )
            assert database.execute(OURS) <= 11
            blocker.rollback()
        assert [read.result() for read in reads] == [[]] * 60

    wait_until(lambda: database.execute(OURS) == 0)


def test_redis_connections_are_capped_too(make_app, own_redis):
    app = make_app(own_redis.url)
    app.store.info()
    own_redis.ask("CLIENT", "PAUSE", 1000, "WRITE")
    with ThreadPoolExecutor(60) as threads:
        list(threads.map(lambda n: app.store.put([Put(str(n), b"")]), range(60)))

    assert own_redis.ask("INFO", "clients")["connected_clients"] <= 12


@pytest.mark.parametrize("through", ["postgres_url", "pgbouncer_url"])
def test_silent_connections_are_given_up_and_cost_no_attempt(make_app, request, through):
    ledger = Ledger(request.getfixturevalue("postgres_url"))
    with Proxy(request.getfixturevalue(through)) as proxy:
        app, silenced = make_app(proxy.url, heartbeat_interval=0.5, heartbeat_timeout=9), []

        @app.job(retry=ONCE)
        def book(n: int):
            connection = current_job().transaction()
            connection.execute("select pg_advisory_xact_lock(1)")  # which the silent session must give up
            if n == 1 and not silenced:
                silenced.append(proxy.silence())
            connection.execute(ledger.insert, [n])

        for n in range(4):
            book.using(order_key="k").enqueue(n)
        with app.running():
            wait_until(lambda: len(ledger.rows()) == 4)
    assert ledger.rows() == [0, 1, 2, 3]


def test_a_statement_that_is_only_slow_is_left_to_finish(make_app, postgres_url):
    app, calls = make_app(postgres_url, heartbeat_interval=0.5, heartbeat_timeout=6), []
    slow = app.job(name="slow")(
        lambda: (calls.append(1), current_job().transaction().execute("select pg_sleep(3)"))
    )
    with app.running():
        assert slow.enqueue().wait() == "succeeded"
    assert calls == [1]


def test_a_slow_statement_is_left_to_finish_while_the_server_is_too_full_to_be_asked(make_app, postgres_url):
    database, role = Databases(postgres_url), postgres_url.rpartition("/")[2]
    database.execute(f"create role {role} login password 'p'; grant all on database {role} to {role}")
    url = f"postgresql://{role}:p@{postgres_url.rpartition('@')[2]}"
    app, calls = make_app(url, heartbeat_interval=0.5, heartbeat_timeout=6), []

    @app.job
    def slow():
        calls.append(connection := current_job().transaction())
        database.execute(f"alter role {role} connection limit 1")
        try:
            connection.execute("select pg_sleep(3)")
        finally:
            database.execute(f"alter role {role} connection limit -1")

    handle = slow.enqueue()
    with app.running():
        assert handle.wait() == "succeeded"
    assert len(calls) == 1


@pytest.mark.one_store
def test_a_handler_that_calls_another_apps_broken_store_fails_in_the_end(
    app, make_app, tmp_path, monkeypatch
):
    monkeypatch.setattr("nexjob_core.worker.run.MOST_REFUNDS", 2)
    bill = make_app(f"sqlite:///{tmp_path}/missing/jobs.db").job(name="bill")(lambda: None)
    order = app.job(name="order", retry=ONCE)(lambda: bill.enqueue())
    with app.running():
        assert order.enqueue().wait(20) == "failed"


def test_one_silent_redis_connection_discredits_the_idle_ones(make_app, own_redis):
    with Proxy(own_redis.url) as proxy:
        store = make_app(f"{proxy.url}?timeout=2").store
        own_redis.ask("CLIENT", "PAUSE", 300, "WRITE")
        with ThreadPoolExecutor(5) as threads:
            list(threads.map(lambda n: store.put([Put(str(n), b"")]), range(5)))
        proxy.silence()

        with pytest.raises(StoreUnavailable):
            store.shared_values("")
        assert len(store.shared_values("")) == 5


def test_a_database_whose_encoding_cannot_hold_every_text_is_refused_at_the_start(
    make_app, postgres, postgres_url
):
    name = f"{postgres_url.rpartition('/')[2]}_latin"
    postgres.execute(
        f"create database {name} encoding LATIN1 locale 'C' locale_provider libc template template0"
    )
    with pytest.raises(ConfigError, match="encoding is LATIN1"), make_app(f"{postgres_url}_latin").running():
        pass


@pytest.mark.stores("sqlite", "postgres")
def test_a_server_that_is_too_old_is_refused_at_the_start(make_app, store_url, monkeypatch):
    monkeypatch.setattr(psycopg.ConnectionInfo, "server_version", 140_012)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with (
        pytest.raises(ConfigError, match=r"PostgreSQL 15 or later|SQLite 3\.35"),
        make_app(store_url).running(),
    ):
        pass


@pytest.mark.parametrize(
    "change",
    ["drop function nexjob_store.enqueue_one", "comment on table nexjob_store.meta is 'of another release'"],
)
def test_functions_that_are_not_this_releases_are_installed_again(make_app, postgres_url, change):
    make_app(postgres_url).store.info()
    Databases(postgres_url).execute(change)

    with pytest.raises(SchemaError, match="nexjob migrate"):
        make_app(postgres_url, migrate=False).store.info()
    assert make_app(postgres_url).job(name="job")(lambda: None).enqueue().state() == "enqueued"
    make_app(postgres_url, migrate=False).store.info()


def test_a_function_that_goes_missing_is_named_with_the_cure(make_app, postgres_url):
    app = make_app(postgres_url)
    app.store.info()
    Databases(postgres_url).execute("drop function nexjob_store.enqueue_one")
    with pytest.raises(SchemaError, match=r"enqueue_one.*nexjob migrate"):
        app.job(name="job")(lambda: None).enqueue()


def test_a_staged_call_that_the_store_refuses_fails_alone(app):
    ran = []
    job = app.job(name="job")(lambda n: ran.append(n))
    calls = [job.prepare(n).job for n in range(3)]
    calls[1].priority = 2**63  # no column can hold it
    values = [*map(msgspec.msgpack.encode, calls), b"not a call"]
    app.store.put([Put(f"{staged_prefix('shop')}{n}", value) for n, value in enumerate(values)])
    job.using(delay=0.1).enqueue(3)
    with app.running():
        wait_for_counts(app, timeout=20, succeeded=3, failed=2)

    assert sorted(ran) == [0, 2, 3]
    refused, unreadable = (details(app, job.id) for job in all_jobs(app, states=("failed",)))
    assert (refused.job.name, refused.body, unreadable.body) == ("job", b'{"n":1}', b"not a call")
    assert "the store refuses it" in refused.attempts[0].error.message


def test_staged_calls_are_read_in_portions_of_bytes(app):
    call = msgspec.msgpack.encode(NewJob("shop", "q", "job", b"x" * 6_000_000))
    app.store.put([Put(f"{staged_prefix('shop')}{n}", call) for n in range(5)])

    assert [unstage(app.store, "shop") and counts(app)["enqueued"] for _ in range(3)] == [3, 5, False]


def test_a_follow_up_that_the_store_refuses_fails_its_job_and_does_not_keep_it_processing(
    make_app, own_redis
):
    own_redis.ask("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    app = make_app(own_redis.url, shutdown_timeout=0)
    child = app.job(name="child")(lambda text: None)
    parent = app.job(name="parent", retry=ONCE)(lambda: child.enqueue_on_success("x" * 2_000_000))
    batch = app.job(name="batch", retry=ONCE, batch=Batch())(lambda items: parent())
    handles = [parent.enqueue(), batch.enqueue([1]), batch.enqueue([2])]
    with app.running():
        wait_for_counts(app, timeout=20, failed=3)
    assert all("proto-max-bulk-len" in details(app, it.id).attempts[0].error.message for it in handles)
