"""What a handler can do to its transaction on MySQL, and on no other database."""

import asyncio
import threading
from contextlib import suppress

import pymysql
import pytest

from nexjob_core import NexJobError, Retry, current_job
from tests.pipelines.database import Ledger
from tests.pipelines.test_sessions import run_each
from tests.servers.proxy import Proxy
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, wait_for_counts

ONCE = Retry(attempts=1)

pytestmark = pytest.mark.stores("mysql", pytest.param("mariadb", marks=pytest.mark.thorough))

EARLY = [
    "commit",
    " /* why */ ROLLBACK",
    "-- why\nbegin",
    "start transaction",
    "create table more (n int)",
    "truncate ledger",
    "lock tables ledger write",
    "/*!50000 commit */",
    "set @a = 1, @@session.autocommit /* on */ := 1",
    "set statement max_statement_time = 9 for truncate ledger",
    "execute prepared",
    "use mysql",
    "set role none",
]
HARMLESS = [
    "(select 1) union (select 2)",
    "# why\nupdate ledger set n = n",
    "savepoint mine",
    "delete from ledger",
    "rollback to savepoint mine",
    "create temporary table scratch (n int)",
    "with one as (select 1) select * from one;",
]
SESSION = """
    select @@sql_mode, @@time_zone, @@character_set_client, @@foreign_key_checks, @@sql_select_limit,
        @@innodb_lock_wait_timeout, @@wait_timeout, @tenant, is_used_lock(database()), '🙂'
"""
MESS = [
    "set sql_mode = 'ansi,no_backslash_escapes', time_zone = '+09:00', foreign_key_checks = 0",
    "set @tenant = 'acme', sql_select_limit = 0, sql_safe_updates = 1, max_join_size = 1, timestamp = 9",
    "set session transaction isolation level serializable, read only",
    "set names latin1",
    "do get_lock(database(), 0)",
]


@pytest.fixture
def app(make_app, store_url):
    """Its jobs share one connection."""
    return make_app(store_url, max_transactions=1)


def test_statements_that_would_commit_early_are_refused_and_others_run(app, ledger):
    @app.job(retry=ONCE)
    def job(n: int):
        (connection := current_job().transaction()).execute(ledger.insert, [n])
        for statement in EARLY:
            with pytest.raises(NexJobError, match="connection of your own"):
                connection.cursor().execute(args=None, query=statement)
        with pytest.raises(pymysql.ProgrammingError):
            connection.execute("select 1; commit")
        for statement in HARMLESS:
            connection.execute(statement)
        assert n

    first, second = run_each(app, job, 2)
    assert (first, second, ledger.rows()) == ("AssertionError: assert 0", None, [1])


def test_a_procedure_that_ends_the_transaction_fails_its_job(app, ledger):
    ledger.run("create procedure undo_all() rollback")

    @app.job(retry=ONCE)
    def job(n: int):
        (connection := current_job().transaction()).execute(ledger.insert, [1])
        connection.cursor().callproc("undo_all")
        connection.execute(ledger.insert, [2])

    assert ("its transaction had ended" in run_each(app, job, 1)[0], ledger.rows()) == (True, [])


def test_a_job_that_swallows_a_deadlock_runs_again_and_writes_once(make_app, store_url, ledger):
    app, both = make_app(store_url), threading.Barrier(2)
    ledger.run("create table locks (n int primary key)")
    ledger.run("insert into locks values (0), (1)")

    @app.job(retry=Retry(backoff=0))
    def job(n: int):
        (connection := current_job().transaction()).execute(ledger.insert, [n])
        connection.execute("select * from locks where n = %s for update", [n])
        if current_job().attempt == 1:
            both.wait(60)
            with suppress(pymysql.OperationalError):
                connection.execute("select * from locks where n = %s for update", [1 - n])
        connection.execute(ledger.insert, [n + 10])

    app.enqueue_many(map(job.prepare, [0, 1]))
    with app.running():
        wait_for_counts(app, succeeded=2)
    assert (ledger.rows(), sorted(job.attempt for job in all_jobs(app))) == ([0, 1, 10, 11], [1, 2])


def test_each_job_starts_with_the_session_that_a_new_connection_has(app, ledger):
    after, seen = app.job(name="after")(lambda text: seen.append(text)), []

    @app.job(retry=ONCE)
    def job(n: int):
        connection = current_job().transaction()
        assert connection.execute(SESSION).fetchall() == tuple(ledger.run(SESSION))
        connection.execute("create temporary table scratch (n int)")
        connection.execute("select count(*) from ledger")
        ledger.run(f"insert into ledger values ({n})")
        assert connection.execute("select max(n) from ledger").fetchone() == (n,)  # READ COMMITTED
        with pytest.raises(pymysql.OperationalError):
            connection.execute("set transaction isolation level serializable")
        for statement in MESS:
            connection.execute(statement)
        after.enqueue_on_success("\\' 🙂")
        assert n != 1

    assert run_each(app, job, 3) == [None, "AssertionError: assert 1 != 1", None]
    with app.running():
        wait_for_counts(app, succeeded=4, failed=1)
    assert seen == ["\\' 🙂"] * 2


@pytest.mark.filterwarnings("ignore:Previous unbuffered result")
def test_a_cursor_that_is_kept_cannot_reach_the_next_jobs_transaction(app, ledger):
    kept = []

    @app.job(retry=ONCE)
    def job(n: int):
        (connection := current_job().transaction()).execute(ledger.insert, [n])
        for cursor in kept:
            with pytest.raises(NexJobError, match="ended"), cursor:
                cursor.execute("delete from ledger")
        for kind in (pymysql.cursors.DictCursor, pymysql.cursors.SSCursor):
            kept.append(connection.cursor(kind))
            kept[-1].execute("select n from ledger")  # and its rows are left unread

    assert (run_each(app, job, 3), ledger.rows()) == ([None] * 3, [0, 1, 2])
    assert list(kept[0]) == [{"n": 0}]


def test_a_job_that_gives_up_on_a_statement_fails_and_frees_its_rows(app, store_url):
    ledger = Ledger(store_url, "n int primary key")

    @app.job(retry=ONCE)
    async def job(n: int):
        await (connection := await current_job().atransaction()).execute(ledger.insert, [1])
        if n == 0:
            sleeping = asyncio.create_task(connection.execute(ledger.sleep))
            running = "select info from information_schema.processlist where db = database()"
            await asyncio.to_thread(wait_until, lambda: (ledger.sleep,) in ledger.run(running))
            sleeping.cancel()

    first, second = run_each(app, job, 2)
    assert ("still running" in first, second, ledger.rows()) == (True, None, [1])


def test_coroutines_that_wait_for_a_row_leave_a_thread_for_the_one_that_has_it(make_app, store_url, ledger):
    app, begun = make_app(store_url, max_transactions=40), []
    ledger.run("insert into ledger values (0)")

    @app.job(retry=ONCE)
    async def job():
        begun.append(connection := await current_job().atransaction())
        await connection.execute("update ledger set n = n + 1")
        while len(begun) < 40:  # more than asyncio ever has threads
            await asyncio.sleep(0.01)
        await connection.execute("update ledger set n = n + 1")

    app.enqueue_many([job.prepare()] * 40)
    with app.running(concurrency=40):
        wait_for_counts(app, succeeded=40)
    assert ledger.rows() == [80]


def test_a_commit_whose_reply_is_lost_is_not_made_twice(make_app, store_url, ledger):
    with Proxy(store_url) as proxy:
        app, calls = make_app(proxy.url), []

        @app.job
        def job():
            current_job().transaction().execute(ledger.insert, [1])
            calls.append(proxy.drop_reply_to(b"insert into nexjob_history"))  # it is sent with the commit

        job.enqueue()
        with app.running():
            wait_until(lambda: calls and calls[0].is_set())
        assert (counts(app), len(calls), ledger.rows()) == ({"succeeded": 1}, 1, [1])


def test_a_lost_connection_costs_no_attempt_wherever_it_is_noticed(app, ledger):
    calls = []

    @app.job(retry=ONCE)
    def job(n: int):
        calls.append(n)
        (connection := current_job().transaction()).execute(ledger.insert, [n])
        if calls.count(n) == 1:
            ledger.run(f"kill {connection.execute('select connection_id()').fetchone()[0]}")
            with suppress(*[pymysql.Error] * n):
                if n < 2:
                    connection.execute("select 1")

    assert (run_each(app, job, 3), ledger.rows()) == ([None] * 3, [0, 1, 2])
    assert calls == [0, 0, 1, 1, 2, 2]
