import asyncio
import os
import time

import psycopg
import pytest

from nexjob_core import NexJobError, Retry, State, current_job
from nexjob_core.store import Transition
from tests.pipelines.database import Ledger
from tests.servers.proxy import Proxy
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, details, wait_for_counts

ONCE = Retry(attempts=1)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.mysql_too
def test_a_handlers_work_commits_with_its_success_and_its_follow_ups_or_not_at_all(app, ledger, is_async):
    after = app.job(name="after")(lambda: None)

    def plain(n: int):
        with current_job().transaction() as connection:
            connection.execute(ledger.insert, [n])
        after.enqueue_on_success()
        assert current_job().attempt == 2

    async def coroutine(n: int):
        await (await current_job().atransaction()).execute(ledger.insert, [n])
        await asyncio.sleep(0)
        after.enqueue_on_success()
        assert current_job().attempt == 2

    job = app.job(retry=Retry(backoff=0))(coroutine if is_async else plain)
    app.enqueue_many(job.using(order_key=n % 40).prepare(n) for n in range(100))
    with app.running():
        wait_for_counts(app, succeeded=200)
    assert ledger.rows() == list(range(100))


@pytest.mark.mysql_too
def test_a_worker_that_has_lost_its_job_commits_nothing(app, ledger):
    @app.job
    def job():
        claim = current_job().claim
        if claim.attempt == 1:  # as a rescue would
            app.store.transition([Transition(claim.id, claim.claim_token, State.ENQUEUED, 1)])
        current_job().transaction().execute(ledger.insert, [claim.attempt])

    with app.running():
        job.enqueue().wait()
    assert ledger.rows() == [2]


@pytest.mark.mysql_too
def test_a_handler_cannot_commit_early_or_write_after_its_end(app, ledger):
    kept = []

    @app.job(retry=ONCE)
    def job():
        kept.append(current_job().transaction())
        kept[0].execute(ledger.insert, [1])
        kept[0].commit()

    with app.running():
        assert job.enqueue().wait() is State.FAILED
        with pytest.raises(NexJobError, match="ended"):
            kept[0].execute(ledger.insert, [2])
    assert ledger.rows() == []


@pytest.mark.stores("postgres", "mysql")
def test_a_timeout_in_mid_statement_rolls_back(make_app, store_url):
    app, ledger = make_app(store_url, max_transactions=1), Ledger(store_url, "n integer primary key")

    @app.job(retry=ONCE, timeout=0.5)
    async def stuck():
        connection = await current_job().atransaction()
        await connection.execute(ledger.insert, [1])
        await connection.execute(ledger.sleep)

    fine = app.job(name="fine")(lambda: current_job().transaction().execute(ledger.insert, [1]))
    with app.running():
        app.enqueue_many(stuck.prepare() for _ in range(3))
        wait_for_counts(app, failed=3)
        assert fine.enqueue().wait(30) is State.SUCCEEDED  # so their row is neither there nor locked
    assert ledger.rows() == [1]


def test_on_sqlite_neither_a_timeout_in_mid_statement_nor_a_script_commits_anything(make_app, tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    app, ledger = make_app(url), Ledger(url)

    @app.job(retry=ONCE, timeout=0.2)
    async def slow():
        rows = (time.sleep(0.01) or [n] for n in range(100))
        await (await current_job().atransaction()).executemany(ledger.insert, rows)

    @app.job(retry=ONCE)
    def script():
        current_job().transaction().cursor().executescript("insert into ledger values (1)")

    with app.running():
        assert [job.enqueue().wait() for job in (slow, script)] == [State.FAILED] * 2
    assert ledger.rows() == []


@pytest.mark.parametrize(
    ("statement", "told"),
    [
        ("insert into public.ledger values (1), (1)", "duplicate key"),
        ("select 1 / 0", "its transaction had failed"),
        ("set transaction isolation level serializable", "READ COMMITTED"),
    ],
)
def test_a_transaction_that_cannot_commit_fails_its_job(make_app, postgres_url, statement, told):
    app, ledger = (
        make_app(postgres_url),
        Ledger(postgres_url, "n integer unique deferrable initially deferred"),
    )

    @app.job(retry=ONCE)
    def job():
        try:
            current_job().transaction().execute(statement)
        except Exception:
            return

    with app.running():
        assert (handle := job.enqueue()).wait() is State.FAILED
    assert (told in details(app, handle.id).attempts[0].error.message, ledger.rows()) == (True, [])


def test_a_commit_whose_reply_is_lost_is_not_made_twice(make_app, postgres_url):
    with Proxy(postgres_url) as proxy:
        app, ledger = make_app(proxy.url), Ledger(postgres_url)
        job = app.job(name="job")(lambda: current_job().transaction().execute(ledger.insert, [1]))
        job.enqueue()
        dropped = proxy.drop_reply_with(b"COMMIT")
        with app.running():
            wait_until(dropped.is_set)
        assert (counts(app), ledger.rows()) == ({"succeeded": 1}, [1])


@pytest.mark.timeout(500)
def test_records_become_one_row_each_while_workers_are_killed(project, postgres_url, kafka):
    records = int(os.environ.get("NEXJOB_TEST_RECORDS", 5000))
    topic, ledger = kafka.create_topic(partitions=4), Ledger(postgres_url)
    kafka.produce_with_java(topic, ((f"key-{n % 1000}", str(n)) for n in range(records)))
    app = project.write(
        f"""
        from nexjob_connectors.kafka import Kafka
        from nexjob_triggers.kafka import KafkaTrigger

        app = App("shop", heartbeat_interval=0.5, heartbeat_timeout=5)

        @app.job(retry=Retry(attempts=100))
        def one(body: str):
            current_job().transaction().execute({ledger.insert!r}, [int(body)])

        @app.job(retry=Retry(attempts=100), batch=Batch(size=50))
        async def many(bodies: list[str]):
            connection = await current_batch().atransaction()
            await connection.execute("insert into public.ledger select -1 - unnest(%s::int[])", [bodies])

        app.bind(KafkaTrigger(app.connector("events", Kafka({kafka.servers!r})), {topic!r}), [one, many])
        """,
        postgres_url,
    )
    project.start("trigger", "shop:app")
    workers = [project.start("worker", "shop:app") for _ in range(2)]
    for kill, progress in enumerate(range(records // 5, records * 2, records // 3)):
        wait_until(lambda n=progress: counts(app).get("succeeded", 0) >= n, 200, interval=0.2)
        workers[kill % 2].crash()
        workers[kill % 2] = project.start("worker", "shop:app")
    wait_for_counts(app, 200, succeeded=records * 2)
    assert ledger.rows() == list(range(-records, records))
    assert any(job.attempt > 1 for job in all_jobs(app, names=("one",)))


def test_a_handler_that_deallocates_all_statements_harms_no_job(make_app, postgres_url):
    app = make_app(postgres_url)

    @app.job(retry=ONCE)
    def reset():
        current_job().transaction().execute("deallocate all")

    app.enqueue_many([reset.using(order_key="one").prepare()] * 3)
    with app.running():
        wait_for_counts(app, succeeded=3)


def test_a_commit_that_waits_holds_up_no_other_job(make_app, postgres_url):
    app = make_app(postgres_url)

    @app.job
    def save():
        current_job().transaction().execute("insert into seats values (1)")

    @app.job
    def other(): ...

    with psycopg.connect(postgres_url) as rival, app.running():
        rival.execute("create table seats (id int unique deferrable initially deferred)")
        rival.commit()
        rival.execute("insert into seats values (1)")
        saving = save.enqueue()
        try:
            wait_until(lambda: rival.execute("select from pg_locks where not granted").rowcount)
            assert other.enqueue().wait(8) == "succeeded"
        finally:
            rival.rollback()
        assert saving.wait(30) == "succeeded"
