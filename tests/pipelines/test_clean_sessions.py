"""What a handler does to its connection ends with its job."""

import asyncio
import threading
from contextlib import suppress

import pytest

from nexjob_core import Batch, Retry, current_job
from tests.pipelines.database import Ledger
from tests.servers.postgres import Databases
from tests.servers.waiting import wait_until
from tests.support import details, wait_for_counts

ONCE = Retry(attempts=1)
SESSION = """
    select current_setting('search_path'), current_setting('statement_timeout'), current_user,
        coalesce(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch'),
        (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid()),
        (select count(*) from pg_prepared_statements where from_sql),
        (select count(*) from pg_cursors where is_holdable),
        (select count(*) from pg_listening_channels() channel where channel = 'news')
"""
MESS = """
    set search_path to acme; set statement_timeout = '1h'; set app.tenant = 'acme';
    select pg_advisory_lock(7);
    create temp table scratch (); declare kept cursor with hold for select 1; listen news;
    set role pg_monitor
"""


@pytest.mark.parametrize("through", ["postgres_url", "pgbouncer_url"])
@pytest.mark.parametrize("fails", [False, True])
def test_the_next_job_starts_with_a_clean_session(make_app, request, through, fails):
    app, seen = make_app(request.getfixturevalue(through), max_transactions=1), []

    @app.job(retry=ONCE)
    def messy():
        connection = current_job().transaction()
        seen.append(connection.execute(SESSION).fetchone())
        connection.execute(MESS)
        if through == "postgres_url" and len(seen) == 3:
            connection.execute("prepare mine as select 1")
        assert not fails

    for _ in range(5):
        messy.using(order_key="k").enqueue()
    with app.running():
        wait_for_counts(app, **{"failed" if fails else "succeeded": 5})
    assert seen == [seen[0]] * 5


def test_a_local_role_works_with_row_level_security_and_its_deferred_triggers(make_app, postgres_url):
    app, database, role = make_app(postgres_url), Databases(postgres_url), postgres_url.rpartition("/")[2]
    database.execute(f"""
        create role {role}; create table notes (owner text, checked_by text); grant all on notes to {role};
        alter table notes enable row level security; create policy own on notes using (owner = current_user);
        create function sign() returns trigger language plpgsql
        as $$ begin update notes set checked_by = current_user; return null; end $$;
        create constraint trigger sign after insert on notes initially deferred
        for each row execute function sign()
    """)

    @app.job(retry=ONCE)
    def write():
        current_job().transaction().execute(f"set local role {role}; insert into notes values (current_user)")

    with app.running():
        assert write.enqueue().wait() == "succeeded"
    assert database.execute("select checked_by from notes") == role


def test_a_handler_that_makes_its_transaction_read_only_is_told_so(make_app, postgres_url):
    app = make_app(postgres_url)
    job = app.job(name="job", retry=ONCE)(
        lambda: current_job().transaction().execute("set transaction read only")
    )
    with app.running():
        assert (handle := job.enqueue()).wait() == "failed"
    assert "READ WRITE" in details(app, handle.id).attempts[0].error.message


@pytest.mark.one_store
def test_in_sqlite_a_pragma_or_a_temporary_table_ends_with_its_job(app):
    seen = []

    @app.job(retry=ONCE)
    def messy():
        connection = current_job().transaction()
        seen.append(connection.execute("select * from pragma_recursive_triggers").fetchall())
        connection.execute("pragma recursive_triggers = on")
        connection.execute("create temp table scratch (n)")

    for _ in range(2):
        messy.using(order_key="k").enqueue()
    with app.running():
        wait_for_counts(app, timeout=20, succeeded=2)
    assert seen == [[(0,)]] * 2


@pytest.mark.mysql_too(if_thorough=True)
def test_a_handler_that_hangs_past_its_timeout_loses_its_locks(app, store_url):
    ledger, began, may_return = (
        Ledger(store_url, "n integer primary key"),
        threading.Event(),
        threading.Event(),
    )

    @app.job(retry=ONCE, timeout=1)
    def hang():
        current_job().transaction().execute(ledger.insert, [1])
        began.set()
        may_return.wait(60)
        current_job().transaction().execute(ledger.insert, [2])

    with app.running():
        handle = hang.enqueue()
        assert began.wait(60)
        try:
            ledger.run(
                ("set lock_timeout = '30s';" if ledger.is_postgres else "") + "insert into ledger values (1)"
            )
        finally:
            may_return.set()
        assert handle.wait() == "failed"
    assert ledger.rows() == [1]
    assert details(app, handle.id).attempts[0].error.type == "TimeoutError"


def test_a_statement_that_hangs_past_the_timeout_is_ended(make_app, postgres_url):
    app = make_app(postgres_url)
    hang = app.job(name="hang", retry=ONCE, timeout=0.5)(
        lambda: current_job().transaction().execute("select pg_sleep(100)")
    )
    works = app.job(name="works")(lambda: current_job().transaction().execute("select 1"))
    with app.running():
        assert hang.enqueue().wait(30) == "failed"
        assert works.enqueue().wait() == "succeeded"


@pytest.mark.parametrize("batch", [None, Batch(size=1)])
def test_a_job_whose_transaction_was_aborted_fails_even_if_a_middleware_swallows_its_timeout(
    app, store_url, caplog, batch
):
    ledger = Ledger(store_url)

    @app.middleware
    def forgiving(job):
        with suppress(TimeoutError):
            yield

    @app.job(retry=ONCE, timeout=0.5, batch=batch)
    def hang(numbers: list[int]):
        current_job().transaction().execute(ledger.insert, [1])
        wait_until(lambda: "has not stopped" in caplog.text)
        ledger.run(("lock ledger;" if ledger.is_postgres else "") + "insert into ledger values (2)")

    with app.running():
        assert hang.enqueue([1]).wait() == "failed"
    assert ledger.rows() == [2]


def test_behind_pgbouncer_a_connection_keeps_the_name_that_the_watchdog_knows_it_by(make_app, pgbouncer_url):
    app, names = make_app(pgbouncer_url, max_transactions=1), []
    job = app.job(name="job")(
        lambda: names.append(current_job().transaction().execute("show application_name").fetchone())
    )
    for _ in range(3):
        job.using(order_key="k").enqueue()
    with app.running():
        wait_for_counts(app, succeeded=3)
    assert names == [names[0]] * 3


@pytest.mark.one_store
def test_in_sqlite_a_coroutine_starts_a_program_without_waiting_for_its_own_transaction(app, monkeypatch):
    monkeypatch.setattr("nexjob_core.store.sqlite.database.BUSY_TIMEOUT", 100)

    @app.job(retry=ONCE)
    async def convert():
        await current_job().atransaction()
        await (await asyncio.create_subprocess_exec("true")).wait()

    handle = convert.enqueue()
    with app.running():
        assert handle.wait() == "succeeded"
