import asyncio
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import aiosqlite
import django.db.utils
import psycopg
import pymysql
import pytest
import sqlalchemy
from django.conf import settings
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from nexjob_core import ConfigError, NexJobError
from tests.pipelines.database import Ledger
from tests.support import wait_for_counts


@contextmanager
def with_the_driver(ledger):
    with closing(ledger.connect()) as connection:
        yield connection


@contextmanager
def with_sqlalchemy(ledger):
    url = ledger.url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    engine = sqlalchemy.create_engine(url)
    with Session(engine) as session:
        yield session
    engine.dispose()


@contextmanager
def with_django(ledger):
    if not settings.configured:
        settings.configure()
        django.setup()
    url = urlsplit(ledger.url)
    pymysql.install_as_MySQLdb()
    database = {"ENGINE": f"django.db.backends.{'sqlite3' if ledger.is_sqlite else url.scheme}"}
    login = {"USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port}
    databases = django.db.utils.ConnectionHandler({"default": database | login | {"NAME": url.path[1:]}})
    with closing(databases["default"]) as connection:
        connection.set_autocommit(False)
        yield connection


@pytest.fixture
def job(app):
    app.store.info()
    app.seen = []
    return app.job(name="job")(lambda text: app.seen.append(text))


@pytest.mark.mysql_too
@pytest.mark.parametrize("connect", [with_the_driver, with_sqlalchemy, with_django])
def test_calls_are_stored_in_order_if_the_callers_transaction_commits_and_not_otherwise(
    app, job, ledger, connect
):
    texts = [f"{n} %s :name '" for n in range(12)]
    with connect(ledger) as connection:
        joined = job.using(connection=connection, order_key="k")
        joined.enqueue("rolled back")
        connection.rollback()
        handles = app.enqueue_many(joined.prepare(text) for text in texts)
        connection.commit()
    with app.running():
        wait_for_counts(app, succeeded=12)
    assert app.seen == texts
    with pytest.raises(NexJobError, match="only after"):
        handles[0].wait()


@pytest.mark.stores("sqlite", "postgres")
def test_asynchronous_connections(app, job, ledger):
    async def store_through(connection, text):
        joined = job.using(connection=connection)
        with pytest.raises(ConfigError, match="aenqueue"):
            joined.enqueue("not awaited")
        await joined.aenqueue("rolled back")
        await connection.rollback()
        await joined.aenqueue(text)
        await connection.commit()
        await connection.close()

    async def main():
        driver = "+aiosqlite:" if ledger.is_sqlite else "+psycopg:"
        engine = create_async_engine(ledger.url.replace(":", driver, 1))
        await store_through(AsyncSession(engine), "sqlalchemy")
        await engine.dispose()
        if ledger.is_sqlite:
            await store_through(await aiosqlite.connect(ledger.url.removeprefix("sqlite:///")), "driver")
        else:
            await store_through(await psycopg.AsyncConnection.connect(ledger.url), "driver")

    asyncio.run(main())
    with app.running():
        wait_for_counts(app, succeeded=2)
    assert set(app.seen) == {"sqlalchemy", "driver"}


@pytest.mark.stores("postgres", "mysql", pytest.param("mariadb", marks=pytest.mark.thorough))
def test_a_transaction_that_stays_open_holds_nothing_up_and_its_call_is_not_passed_over(app, ledger):
    seen = []
    job = app.job(name="job")(lambda n: seen.append(n)).using(order_key="k")
    with app.running(), ledger.connect() as slow, ledger.connect() as quick:
        job.using(connection=slow).enqueue(4)
        for n in range(5, 25):
            job.using(connection=quick).enqueue(n)
        quick.commit()
        wait_for_counts(app, succeeded=20)
        job.enqueue(25).wait()
        app.store.migrate()
        assert app.find(state="succeeded").delete().taken == 21
        slow.commit()
        wait_for_counts(app, succeeded=1)
    assert seen == [*range(5, 26), 4]


@pytest.mark.mysql_too
@pytest.mark.parametrize("connect", [with_the_driver, with_sqlalchemy, with_django])
def test_a_connection_to_a_database_with_no_store_is_refused(make_app, tmp_path, ledger, connect):
    job = make_app(f"sqlite:///{tmp_path}/other.db").job(name="job")(lambda secret: None)
    with connect(ledger) as connection, pytest.raises(ConfigError, match="another database") as raised:
        job.using(connection=connection).enqueue("hunter2")
    assert "hunter2" not in str(raised.value)


def test_a_connection_to_another_store_is_refused(make_app, tmp_path):
    other = make_app(f"sqlite:///{tmp_path}/other.db")
    stranger = other.job(name="job")(lambda: None)
    make_app(f"sqlite:///{tmp_path}/third.db").store.info()
    third = Ledger(f"sqlite:///{tmp_path}/third.db")
    with with_the_driver(third) as connection, pytest.raises(ConfigError, match="another database"):
        stranger.using(connection=connection).enqueue()
    with pytest.raises(ConfigError, match="takes a connection of"):
        stranger.using(connection="postgresql://").enqueue()
