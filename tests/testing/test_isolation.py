"""A test touches nothing but what it made, and leaves nothing behind."""

import socket
import threading

import psycopg
import pymysql
import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core import ConfigError, NexJobError, current_job
from nexjob_core.testing import Harness
from nexjob_core.testing.stand_in import StandIn
from nexjob_triggers.kafka import KafkaTrigger
from tests.servers.mysql import Databases, connect
from tests.servers.ports import LOOPBACK
from tests.servers.waiting import wait_until
from tests.support import counts


def ping():
    pass


def test_the_store_in_the_environment_is_never_opened(app, tmp_path, monkeypatch):
    monkeypatch.setenv("NEXJOB_STORE", f"sqlite:///{tmp_path}/own.db")
    job, harness = app.job(ping), Harness(app)
    with harness:
        job.enqueue()
        harness.drain()
    with pytest.raises(NexJobError, match="not open"):
        harness.jobs()
    assert not list(tmp_path.iterdir())


def test_an_open_store_and_the_broker_are_left_alone_and_all_is_put_back(make_app, tmp_path):
    with socket.create_server((LOOPBACK, 0)) as broker:
        app = make_app(f"sqlite:///{tmp_path}/own.db")
        events = app.connector("events", Kafka(f"{LOOPBACK}:{broker.getsockname()[1]}"))
        job = app.job(ping)
        app.bind(KafkaTrigger(events, "in"), events.topic("out"))
        job.enqueue()
        things = (app, app.opener, events, *app.jobs.values())
        before, threads = [dict(vars(thing)) for thing in things], set(threading.enumerate())

        with Harness(app, "sqlite://") as harness, app.running():
            job.enqueue()
            harness.send("in", "hello")
            app.close()
            harness.drain()
            assert [(each.name, each.state) for each in harness.jobs()] == [("ping", "succeeded")]
            assert [message.text for message in harness.published()] == ["hello"]

        assert [vars(thing) for thing in things] == before
        assert counts(app) == {"enqueued": 1}
        wait_until(lambda: set(threading.enumerate()) <= threads, what="the threads to end")
        broker.setblocking(False)
        with pytest.raises(BlockingIOError):
            broker.accept()


def test_each_test_has_a_database_of_its_own_even_if_given_the_apps(make_app, postgres, postgres_url):
    app, other = make_app(postgres_url), make_app(postgres_url)
    job, name = app.job(ping), postgres_url.rpartition("/")[2]
    job.enqueue()
    app.close()
    with psycopg.connect(postgres_url) as connection:
        connection.execute("create table public.ledger as select 1 as id")

    with (
        Harness(app, f"{postgres_url}?dbname={name}", template=name) as one,
        Harness(other, postgres_url) as two,
    ):
        assert one.jobs() == []
        assert one.sql("delete from ledger where id = %s returning id", [1]) == [(1,)]
        with psycopg.connect(one.url) as connection:
            job.using(connection=connection).enqueue()
        one.drain()
        assert ([each.state for each in one.jobs()], two.jobs()) == (["succeeded"], [])
        assert two.sql("select to_regclass('ledger')") == [(None,)]

    assert counts(app) == {"enqueued": 1}
    with psycopg.connect(postgres_url) as connection:
        assert connection.execute("select id from ledger").fetchall() == [(1,)]
    for url in (one.url, two.url):
        with pytest.raises(psycopg.OperationalError, match="does not exist"):
            psycopg.connect(url)
    with pytest.raises(ConfigError, match='"missing" does not exist'):
        Harness(app, postgres.url, template="missing").__enter__()


def test_on_mysql_a_test_has_a_copy_of_the_templates_tables_and_a_still_clock(make_app, mysql, mysql_url):
    app, name = make_app(mysql_url), mysql_url.rpartition("/")[2]
    job = app.job(name="job")(lambda: current_job().transaction().execute("insert into notes values (1)"))
    job.enqueue()
    app.close()
    for statement in (
        "create table `odd``name` (id int primary key, twice int as (2 * id))",
        "create table child (id int, foreign key (id) references `odd``name` (id))",
        "insert into `odd``name` (id) values (4)",
    ):
        Databases(mysql_url).execute(statement)

    with Harness(app, mysql.url, template=name) as harness:
        assert harness.jobs() == []
        harness.sql("create table notes (n int)")
        with pytest.raises(pymysql.IntegrityError):
            harness.sql("insert into child values (%s)", [5])
        left_open = connect(harness.url)
        job.using(connection=left_open, delay=3600).enqueue()
        left_open.commit()
        left_open.query("insert into child values (4)")
        harness.drain(over=3599)
        assert harness.sql("select n from notes") == []
        harness.drain(over=1)
        assert harness.sql("select n, twice from notes, `odd``name`") == [(1, 8)]

    assert counts(app) == {"enqueued": 1}
    with pytest.raises(pymysql.OperationalError, match="Unknown database"):
        connect(harness.url)
    with pytest.raises(ConfigError, match="'missing' does not exist"):
        Harness(app, mysql.url, template="missing").__enter__()


def test_a_file_that_may_be_in_use_is_refused(app, tmp_path):
    with pytest.raises(ConfigError, match="sqlite:// for a temporary file"):
        Harness(app, f"sqlite:///{tmp_path}/own.db").__enter__()
    assert not isinstance(app.opener, StandIn)
