"""What only the SQL Server dialect does. These run on the server that NEXJOB_TEST_MSSQL names."""

import asyncio
import secrets
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pymssql
import pytest
from sqlalchemy import Unicode, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from nexjob_core import ConfigError, NexJobError, Retry, State, current_job
from nexjob_core.errors import StoreRefused, StoreUnavailable
from nexjob_core.store import Put
from nexjob_core.testing.store_contract.helpers import add, claim, ids, job, rows, to
from tests.kafka.test_processes import by_key, fill_with_java, write_shop
from tests.servers import sqlserver as server
from tests.servers.waiting import wait_until
from tests.store.conftest import run_sql
from tests.support import counts, details, wait_for_counts

FREEZES_WITH_THE_LOCK = """
import os, signal
from nexjob_core.store import open_store

store = open_store(os.environ["URL"])
store.deadline = 1
with store.writing() as transaction:
    transaction.lock()
    transaction.flush()
    print("It has the lock.", flush=True)
    signal.raise_signal(signal.SIGSTOP)
"""


class Base(DeclarativeBase):
    pass


class Line(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int] = mapped_column(unique=True)
    note: Mapped[str | None] = mapped_column(Unicode(40))


@pytest.fixture
def backend(sqlserver_backend):
    return sqlserver_backend


@pytest.fixture
def ledger(store, backend):
    """Makes the user's own table, and reads it."""
    run_sql(backend.url, "create table ledger (id int identity primary key, n int unique, note nvarchar(40))")
    return lambda: [n for (n,) in run_sql(backend.url, "select n from ledger order by n")]


@pytest.fixture
def app(store, backend, make_app):
    return make_app(backend.url)


@pytest.fixture
def own(store, ledger):
    """A job's transaction that has written a row, its connection, and a function that commits it."""
    add(store, job())
    (claimed,) = claim(store)
    transaction = store.begin()
    connection = transaction.connection(asynchronous=False)
    connection.execute("insert into ledger (n) values (%s)", [1])
    yield transaction, connection, lambda: transaction.commit([to(State.SUCCEEDED, claimed)])
    transaction.rollback()


def test_the_connection_is_encrypted_unless_the_url_says_otherwise(backend, connect):
    def is_encrypted(url):
        with connect(url).reading() as transaction:
            asked = "select encrypt_option from sys.dm_exec_connections where session_id = @@spid"
            return transaction.query(asked, [])() == [("TRUE",)]

    assert is_encrypted(backend.url)
    assert not is_encrypted(f"{backend.url}?encryption=off")


def test_a_wrong_password_and_a_missing_database_are_refused(sqlserver, connect):
    url = urlsplit(sqlserver.url)
    for wrong in (url._replace(netloc=url.netloc.replace("@", "x@")), url._replace(path="/nexjob_missing")):
        with pytest.raises(StoreRefused, match="Check the store's URL"):
            connect(wrong.geturl()).info()


@pytest.mark.parametrize(("field", "most"), [("name", 255), ("queue", 255), ("app", 140)])
def test_a_name_that_no_index_could_hold_is_refused_and_nothing_is_stored(store, field, most):
    with pytest.raises(ConfigError, match="can have 255 bytes"):
        store.enqueue([job(), job(**{field: "é" * (most // 2 + 1)})])
    assert rows(store) == []

    longest = {"app": "a" * 140, "queue": "q" * 255, "name": "n" * 255}
    stored = store.enqueue([job(**longest, tenant="🙂" * 255)])
    assert ids(rows(store, longest["app"], tenant="🙂" * 255)) == stored


def test_a_search_for_a_tag_finds_no_other(store):
    tags = [("a,", ",b"), (",",), ("x\n", 'x"'), ("x",), ("X",)]
    stored = store.enqueue([job(tags=each) for each in tags])

    assert [ids(rows(store, tag=tag)) for tag in (",", "x")] == [[stored[1]], [stored[3]]]
    assert [each.tags for each in rows(store)] == tags


def test_a_statement_that_cannot_compile_stops_the_commit_that_follows_it(store):
    def write():
        with store.writing() as transaction:
            transaction.upsert(
                "nexjob_shared_values", "name", "value, version, written_at", [("a", b"", 1, 0.0)]
            )
            transaction.command("delete from nexjob_missing", [])

    with pytest.raises((NexJobError, pymssql.Error), match="nexjob_missing"):
        write()
    assert store.shared_values("") == []


def test_workers_wait_neither_for_a_trigger_that_is_writing_nor_for_an_open_staged_call(app, store, backend):
    store.deadline = 1
    done = store.enqueue([job()] * 2)
    store.put([Put(f"shop/staged/{n}", b"") for n in (0, 9)])
    with closing(server.connect(backend.url)) as callers, app.store.writing() as triggers:
        app.job(name="job")(lambda: None).using(connection=callers).enqueue()
        triggers.lock_ids()
        triggers.insert("nexjob_inputs", "id, created_at", [(n, 0.0) for n in range(10, 6010)])
        triggers.flush()

        store.transition([to(State.SUCCEEDED, each) for each in claim(store)])
        store.put([Put(f"shop/staged/{n}", None) for n in (0, 9)])

        assert store.delete(job().app, done) == 2
        assert store.shared_values("shop/staged/") == []
        triggers.command("delete from nexjob_inputs", [])


def test_a_frozen_process_that_holds_the_lock_is_cut_off(store, backend, project):
    store.deadline = 1
    frozen = project.python(FREEZES_WITH_THE_LOCK, "frozen", URL=backend.url)
    frozen.wait_for_output("It has the lock.")

    with pytest.raises(StoreUnavailable, match="held the store's lock"):
        store.enqueue([job()])

    assert len(store.enqueue([job()])) == 1
    frozen.thaw()
    assert frozen.wait(60) == 1
    assert "SQL Server is unavailable" in frozen.output()


def test_a_login_that_cannot_cut_off_a_frozen_process_is_told_which_grants_it_needs(
    sqlserver, store, backend, connect
):
    login, password, url = (
        f"nexjob_{secrets.token_hex(6)}",
        f"Aa1-{secrets.token_hex(8)}",
        urlsplit(backend.url),
    )
    sqlserver.execute(f"create login {login} with password = '{password}'")
    run_sql(backend.url, f"create user {login} for login {login}")
    plain = connect(url._replace(netloc=f"{login}:{password}@{url.netloc.rpartition('@')[2]}").geturl())
    plain.deadline = 1
    try:
        with store.writing() as transaction:
            transaction.lock()
            transaction.flush()
            with pytest.raises(StoreUnavailable, match="VIEW SERVER STATE and ALTER ANY CONNECTION"):
                plain.put([])
        with pytest.raises(StoreRefused, match="ALTER ANY CONNECTION"):
            plain.evict(store.session)
    finally:
        sqlserver.end_sessions(backend.url)
        run_sql(backend.url, f"drop user {login}")
        sqlserver.execute(f"drop login {login}")


def test_evicting_a_process_undoes_its_jobs_transactions_and_no_others(store, peer, own, ledger):
    other = peer()
    theirs = other.begin()
    theirs.connection(asynchronous=False).execute("insert into ledger (n) values (2)")

    store.evict(other.session)

    own[1].execute("insert into ledger (n) values (2)")  # it would wait for theirs
    with pytest.raises(StoreUnavailable):
        theirs.commit([])
    assert own[2]()
    assert ledger() == [1, 2]


def test_a_handler_cannot_end_its_transaction(own, ledger):
    transaction, connection, _ = own
    for sql in ["commit", "select 1 COMMIT TRAN", "/* a */rollback", "rollback tran;", "use master"]:
        with pytest.raises(NexJobError, match="cannot run"):
            connection.execute(sql)
    connection.execute("select 'commit' as [commit], %(use)s as committed -- rollback", {"use": 1})
    connection.execute("save transaction a; insert into ledger (n) values (2); rollback transaction a")
    assert connection.execute("select n from ledger").fetchall() == [(1,)]

    transaction.rollback()
    assert ledger() == []


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_procedure_that_ends_the_transaction_commits_nothing(store, own, ledger, backend, ending):
    _, connection, commit = own
    run_sql(backend.url, f"create procedure ends as {ending} transaction")
    with suppress(pymssql.Error):
        connection.execute("exec ends")
    connection.execute("insert into ledger (n) values (2)")

    with pytest.raises(NexJobError, match="its transaction had ended"):
        commit()

    run_sql(backend.url, "drop procedure ends")
    assert (ledger(), [each.state for each in rows(store)]) == ([], [State.PROCESSING])


def test_a_handler_leaves_nothing_on_the_session(store, own, ledger):
    _, connection, commit = own
    connection.execute("create table #mine (n int); set rowcount 1; set lock_timeout 7; set nocount on")
    assert commit()

    with closing((following := store.begin()).connection(asynchronous=False).cursor()) as cursor:
        cursor.execute("select object_id('tempdb..#mine'), case @@lock_timeout when 7 then 7 end")
        assert cursor.fetchall() == [(None, None)]
    following.rollback()
    assert ledger() == [1]


def test_a_job_that_times_out_in_a_statement_is_rolled_back(backend, ledger, make_app):
    # Babelfish says goodbye in TLS to a session that is killed, which pymssql takes a minute to notice.
    app = make_app(f"{backend.url}?encryption=off")

    @app.job(timeout=10, retry=Retry(attempts=1))
    async def stuck():
        connection = await current_job().atransaction()
        await connection.execute("insert into ledger (n) values (2)")
        await connection.execute("insert into ledger (n) values (1)")

    with closing(server.connect(backend.url)) as blocker, app.running():
        blocker.cursor().execute("insert into ledger (n) values (1)")
        stuck.enqueue()
        wait_for_counts(app, failed=1)
        run_sql(backend.url, "insert into ledger (n) values (2)")
    assert ledger() == [2]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_jobs_statements_and_its_session_commit_with_its_success_alone(app, backend, ledger, is_async):
    def work(session, n):
        session.add(first := Line(n=n, note="100% 注文"))
        session.commit()
        session.add(Line(n=n + 10))
        session.flush()
        session.rollback()
        with suppress(IntegrityError), session.begin_nested():
            session.add(Line(n=n))
        first.n += 20
        assert session.scalars(select(Line.note).where(Line.id == first.id)).all() == ["100% 注文"]
        assert current_job().attempt == 2

    def plain(n: int):
        current_job().transaction().execute("insert into ledger (n) values (%s)", [n + 100])
        work(current_job().session(), n)

    async def coroutine(n: int):
        await (await current_job().atransaction()).execute("insert into ledger (n) values (%s)", [n + 100])
        await (await current_job().asession()).run_sync(work, n)

    book = app.job(name="book", retry=Retry(attempts=2, backoff=0))(coroutine if is_async else plain)
    handles = [book.enqueue(n) for n in (1, 2)]
    with app.running():
        wait_until(lambda: counts(app).keys() <= {"succeeded", "failed"}, what="the jobs to end")

    errors = [[each.error.type for each in details(app, it.id).attempts if each.error] for it in handles]
    assert (errors, ledger()) == ([["AssertionError"]] * 2, [21, 22, 101, 102])


def test_calls_are_stored_in_order_if_the_callers_transaction_commits(store, backend, make_app):
    app, seen = make_app(backend.url, name="bücher"), []
    record = app.job(name="record")(lambda text: seen.append(text))
    texts = [f"{n} \\\n it's 🙂" for n in range(12)]
    with closing(server.connect(backend.url)) as connection:
        connection.cursor().execute("set nocount on")
        record.using(connection=connection).enqueue("rolled back")
        connection.rollback()
        for text in texts[:-1]:
            record.using(connection=connection, order_key="one").enqueue(text)
        asyncio.run(record.using(connection=connection, order_key="one").aenqueue(texts[-1]))
        assert store.shared_values("bücher/staged/") == []
        connection.commit()

    with app.running():
        wait_for_counts(app, succeeded=12)
    assert seen == texts


def test_a_connection_to_another_database_is_refused(app, sqlserver_url, make_app):
    make_app(sqlserver_url).store.info()
    with (
        closing(server.connect(sqlserver_url)) as connection,
        pytest.raises(ConfigError, match="another database"),
    ):
        app.job(name="job")(lambda: None).using(connection=connection).enqueue()


def test_records_from_kafka_each_run_once_intact_and_in_key_order(sqlserver_url, project, request):
    kafka = request.getfixturevalue("kafka")  # only now, so that a skip starts no broker
    topic, bodies = fill_with_java(kafka, 6000)
    app = write_shop(project, kafka, topic, sqlserver_url, "sqlserver")

    project.run("run", "shop:app", "--drain", "--concurrency", 200, timeout=170)

    assert counts(app) == {"succeeded": len(bodies)}
    assert by_key(project.notes()) == by_key(bodies)
    assert kafka.group_lag("sqlserver", topic) == 0
    assert app.store.verify() == []
