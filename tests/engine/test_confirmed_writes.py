"""A write that was confirmed is there afterwards: across forks, deleted files and a store that is full."""

import os
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import aio_pika
import pytest

from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_core import SchemaError
from nexjob_core.store import Where
from nexjob_triggers.rabbitmq import RabbitMQTrigger
from nexjob_triggers.rabbitmq.source import RabbitMQSource
from tests.servers.postgres import Databases
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

SHOP = """
app = App("shop")

@app.job
def job(body: str):
    pass
"""

PARENT_LEAVES_FIRST = """
import os, sys, time
from shop import app, job, note, wait_for_file
job.enqueue("first")
if os.fork():
    wait_for_file("opened")
    app.close()
    open("closed", "w")
    sys.exit()
job.enqueue("second")
open("opened", "w")
wait_for_file("closed")
note(len([job.enqueue("child").id for _ in range(10)]))
os._exit(0)
"""

FORKS_DURING_WRITES = """
import os, threading
from shop import job
done, written = threading.Event(), []
def write():
    while not done.is_set():
        written.append(job.enqueue("parent"))
job.enqueue("parent")
writers = [threading.Thread(target=write, daemon=True) for _ in range(9)]
[writer.start() for writer in writers]
for _ in range(5):
    if not (child := os.fork()):
        job.enqueue("child")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
done.set()
[writer.join() for writer in writers]
print(len(written) + 6)
"""


@pytest.mark.every_store
@pytest.mark.mysql_too
def test_a_forked_child_loses_nothing_when_its_parent_closes(project, store_url):
    app = project.write(SHOP, store_url)
    assert project.python(PARENT_LEAVES_FIRST, "fork").wait(60) == 0

    assert project.wait_for_notes(1) == ["10"]
    assert counts(app) == {"enqueued": 12}


@pytest.mark.one_store
def test_a_child_that_is_forked_during_a_write_can_write(project, store_url):
    app = project.write(SHOP, store_url)
    parent = project.python(FORKS_DURING_WRITES, "fork")

    assert parent.wait(120) == 0
    assert counts(app) == {"enqueued": int(parent.output().split()[-1])}


@pytest.mark.one_store
def test_a_child_of_an_open_transaction_is_refused_and_the_transaction_commits(project, store_url):
    app = project.write(
        SHOP
        + """
@app.job
def forks():
    current_job().transaction().execute("create table made as select 1")
    if not (child := os.fork()):
        try:
            job.enqueue("child")
        except ConfigError as error:
            note(error)
        return
    note("child", os.waitpid(child, 0)[1])
""",
        store_url,
    )
    handle = app.jobs["forks"].enqueue()
    project.start("worker", "shop:app")

    assert handle.wait() == "succeeded"
    assert "forked while a transaction was open" in project.notes()[0]
    assert project.notes()[1:] == ["child 0"]
    assert counts(app) == {"succeeded": 1}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_closes_the_app_leaves_its_parents_connections_open(make_app, postgres, postgres_url):
    app = make_app(postgres_url)
    app.store.info()
    sessions = "select array_agg(pid order by pid) from pg_stat_activity where datname = %s"
    before = postgres.execute(sessions, postgres_url.rpartition("/")[2])
    if not (child := os.fork()):
        app.close()
        os._exit(0)
    os.waitpid(child, 0)
    app.store.info()

    assert set(before) <= set(postgres.execute(sessions, postgres_url.rpartition("/")[2]))


@pytest.mark.parametrize("suffixes", [["", "-wal", "-shm"], [""], ["-wal"]])
def test_no_write_to_a_deleted_file_is_confirmed(make_app, tmp_path, suffixes):
    job = make_app(f"sqlite:///{tmp_path}/jobs.db").job(name="job")(lambda: None)
    job.enqueue()
    for suffix in suffixes:
        (tmp_path / f"jobs.db{suffix}").unlink()

    for _ in range(2):
        with pytest.raises(SchemaError, match="was deleted or replaced"):
            job.enqueue()


def test_a_trigger_whose_file_is_deleted_acknowledges_nothing_and_ends(project, rabbitmq, tmp_path):
    queue = rabbitmq.create_queue("classic")
    binding = f"""
from nexjob_connectors.rabbitmq import RabbitMQ
from nexjob_triggers.rabbitmq import RabbitMQTrigger
app.bind(RabbitMQTrigger(app.connector("broker", RabbitMQ({rabbitmq.url!r})), {queue!r}), job)
"""
    project.write(SHOP + binding, f"sqlite:///{tmp_path}/jobs.db")
    trigger = project.start("trigger", "shop:app")
    trigger.wait_for_output("is receiving")
    for path in tmp_path.glob("jobs.db*"):
        path.unlink()
    rabbitmq.publish(queue, [aio_pika.Message(b"%d" % n) for n in range(100)])

    assert trigger.wait(60) == 1
    assert "jobs.db was deleted or replaced" in trigger.output()
    wait_until(lambda: rabbitmq.depth(queue) == (100, 0))


def test_the_log_is_checkpointed_only_under_the_write_lock_and_stays_small(make_app, tmp_path, monkeypatch):
    """Before SQLite 3.51.3, a commit that meets the start of a checkpoint can corrupt the file."""
    path, locked, connect = tmp_path / "jobs.db", [], sqlite3.connect

    def is_locked():
        with closing(connect(path, timeout=0, isolation_level=None)) as other:
            try:
                other.execute("begin immediate")
            except sqlite3.OperationalError:
                return True
        return False

    def traced(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda sql: "wal_checkpoint" in sql[:99] and locked.append(is_locked()))
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    job = make_app(f"sqlite:///{path}").job(name="job")(lambda body: None)
    for _ in range(25):
        job.enqueue("x" * 4_000_000)

    assert locked == [True] * len(locked) != []
    assert Path(f"{path}-wal").stat().st_size < 40_000_000


def _fill_redis(request):
    server = request.getfixturevalue("own_redis")
    return server.url, lambda full: server.ask("CONFIG", "SET", "maxmemory", int(full))


def _set_a_quota(request):
    database = Databases(url := request.getfixturevalue("postgres_url"))
    quota = "alter table nexjob_store.inputs add constraint quota check (body is null) not valid"
    return url, lambda full: database.execute(
        quota if full else "alter table nexjob_store.inputs drop constraint quota"
    )


@pytest.mark.parametrize("limit", [_fill_redis, _set_a_quota])
def test_a_store_that_takes_records_but_no_jobs_costs_one_delivery(
    make_app, rabbitmq, request, monkeypatch, limit
):
    url, set_full = limit(request)
    app, queue, ran = make_app(url), rabbitmq.create_queue(delivery_limit=2), []
    record = app.job(name="record")(lambda body: ran.append(int(body)))
    app.bind(RabbitMQTrigger(app.connector("broker", RabbitMQ(rabbitmq.url)), queue), record)
    refusals, enqueue = threading.Semaphore(0), app.store.enqueue

    def counting(*arguments):
        try:
            return enqueue(*arguments)
        except Exception:
            refusals.release()
            raise

    def give_up_at_once(source, batch, seconds):
        """As after the broker's consumer timeout, which is half an hour."""
        threading.Event().wait(0.05)
        if batch.deliveries:
            source.rewind()
        return False

    monkeypatch.setattr(app.store, "enqueue", counting)
    monkeypatch.setattr(RabbitMQSource, "keep_alive", give_up_at_once)
    with app.running() as runtime:
        wait_until(lambda: runtime.intakes[0].state.phase == "receiving")
        set_full(True)
        rabbitmq.publish(queue, [aio_pika.Message(b"%d" % n) for n in range(50)])
        assert all(refusals.acquire(timeout=60) for _ in range(6))
        set_full(False)
        wait_for_counts(app, timeout=30, succeeded=50)

    assert sorted(ran) == list(range(50))
    assert app.store.count(Where(app="shop (probe)")) == 0
