"""`session()` and `asession()`. Most handlers are written once, and run as both kinds."""

import asyncio
import enum
import gc
import json
import threading
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from sqlalchemy import (
    ARRAY,
    JSON,
    DateTime,
    Integer,
    NullPool,
    Numeric,
    create_engine,
    event,
    func,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.exc import IntegrityError, PendingRollbackError
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session, sessionmaker
from sqlalchemy.orm.attributes import flag_modified

from nexjob_core import Batch, ConfigError, NexJobError, Retry, State, current_batch, current_job
from nexjob_core.store import Transition
from nexjob_core.testing import Harness
from tests.pipelines.database import Ledger
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, details, wait_for_counts

ONCE = Retry(attempts=1)

pytestmark = pytest.mark.filterwarnings("error::sqlalchemy.exc.SAWarning")
both_kinds = pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])
mainly_def = pytest.mark.parametrize(
    "is_async", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["def", "async"]
)


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "ledger"
    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


class Colour(enum.Enum):
    RED = 1


class Thing(Base):
    __tablename__ = "things"
    id: Mapped[int] = mapped_column(primary_key=True)
    token: Mapped[uuid.UUID]
    colour: Mapped[Colour]
    data = mapped_column(JSON().with_variant(JSONB(), "postgresql"))
    sizes = mapped_column(JSON().with_variant(ARRAY(Integer), "postgresql"))
    price = mapped_column(Integer().with_variant(Numeric(6, 2), "postgresql"))
    at = mapped_column(DateTime(timezone=True))


@pytest.fixture
def ledger(store_url):
    return Ledger(store_url, "n integer primary key")


def declare(app, is_async, work, factory=None, **options):
    """A job that calls `work` with its session, and its own argument."""

    def plain(n: int):
        work(current_job().session(factory), n)

    async def coroutine(n: int):
        await (await current_job().asession(factory)).run_sync(work, n)

    return app.job(**{"name": "job", "retry": ONCE, **options})(coroutine if is_async else plain)


def run_each(app, job, count):
    """The error of each job, or None. They run in turn, on the one connection."""
    handles = [job.using(order_key="one").enqueue(n) for n in range(count)]
    with app.running():
        for handle in handles:
            handle.wait()
    attempts = [details(app, handle.id).attempts for handle in handles]
    errors = [each[-1].error if each else None for each in attempts]
    return [error and f"{error.type}: {error.message}" for error in errors]


def add(session, *numbers):
    session.add_all(Entry(n=n) for n in numbers)
    session.flush()


@mainly_def
def test_pending_objects_commit_with_the_success_and_nothing_commits_before(app, ledger, is_async):
    def work(session, n):
        session.add(Entry(n=n))
        session.commit()
        session.add(Entry(n=n + 100))
        assert current_job().attempt == 2

    job = declare(app, is_async, work, retry=Retry(attempts=2, backoff=0))
    app.enqueue_many(job.prepare(n) for n in range(30))
    with app.running():
        wait_for_counts(app, succeeded=30)
    assert ledger.rows() == [*range(30), *range(100, 130)]


def rolls_back_to_the_last_commit(session):
    add(session, 1)
    session.commit()
    add(session, 2)
    session.rollback()
    session.add(Entry(n=3))


def recovers_from_a_failed_commit(session):
    add(session, 1)
    session.commit()
    session.expunge_all()
    with suppress(IntegrityError), session:
        session.add_all([Entry(n=1), Entry(n=2)])
        session.commit()
    session.add(Entry(n=3))


def closes_and_goes_on(session):
    session.add(entry := Entry(n=0))
    session.close()
    session.rollback()
    entry.n = 1
    with session:
        session.add(Entry(n=3))


def has_a_block_that_raises(session):
    session.add(Entry(n=1))
    with suppress(KeyError), session:
        add(session, 2)
        raise KeyError
    try:
        raise KeyError
    except KeyError:
        with session:
            session.add(Entry(n=3))


def begins_twice(session):
    with session.begin():
        session.add(Entry(n=1))
        session.close()
        with suppress(KeyError), session.begin():
            add(session, 2)
            raise KeyError
    session.begin()
    session.add(Entry(n=3))


def nests(session):
    session.add(Entry(n=1))
    with suppress(IntegrityError), session.begin_nested():
        add(session, 2)
        session.execute(text("insert into ledger values (1)"))
    session.begin_nested()
    session.add(Entry(n=3))


def closes_in_finally_after_only_reading(session):
    add(session, 1)
    session.commit()
    with suppress(KeyError):
        try:
            session.scalars(select(Entry)).all()
            raise KeyError
        finally:
            session.close()
    session.add(Entry(n=3))


def uses_the_bind_first(session):
    session.get_bind().execute(select(1))
    rolls_back_to_the_last_commit(session)


def has_a_block_within_one_that_raises(session):
    session.add(Entry(n=1))
    with suppress(KeyError), session:
        session.add(Entry(n=2))
        with session:
            session.get(Entry, 99)
        raise KeyError
    session.add(Entry(n=3))


def has_a_block_that_raises_within_a_begin(session):
    with session.begin():
        has_a_block_that_raises(session)


def has_blocks_that_fail_to_flush_or_roll_back(session):
    add(session, 1)
    session.expunge_all()
    with suppress(IntegrityError), session:
        session.add(Entry(n=1))
    with session:
        with suppress(IntegrityError):
            add(session, 1)
        session.rollback()
        add(session, 3)


def has_a_block_that_commits_and_then_raises(session):
    with suppress(KeyError), session:
        add(session, 1)
        session.commit()
        add(session, 2)
        raise KeyError
    session.add(Entry(n=3))


def closes_after_a_failed_flush(session):
    swallows_a_failed_flush(session)
    session.close()


def closes_in_except_after_calling_a_function(session):
    session.execute(select(func.abs(1)))
    try:
        raise KeyError
    except KeyError:
        session.close()


def ends_a_script_with_commit(session):
    session.execute(text("insert into ledger values (1); commit;"))


def swallows_a_failed_flush(session):
    add(session, 1)
    session.expunge_all()
    with suppress(IntegrityError):
        add(session, 1)


def leaves_a_duplicate_pending(session):
    session.execute(text("insert into ledger values (1)"))
    session.add(Entry(n=1))


def closes_in_finally_with_work_half_done(session):
    with suppress(KeyError):
        try:
            add(session, 1)
            raise KeyError
        finally:
            session.close()


def commits_in_sql(session):
    add(session, 1)
    session.execute(text(" COMMIT"))


def commits_the_driver(session):
    add(session, 1)
    session.connection().connection.commit()


def invalidates(session):
    add(session, 1)
    session.invalidate()


def asks_for_autocommit(session):
    session.connection(execution_options={"isolation_level": "AUTOCOMMIT"})


def connects_again(session):
    session.get_bind().engine.connect()


KEPT = [
    rolls_back_to_the_last_commit,
    recovers_from_a_failed_commit,
    closes_and_goes_on,
    has_a_block_that_raises,
    begins_twice,
    nests,
    closes_in_finally_after_only_reading,
    uses_the_bind_first,
    has_a_block_within_one_that_raises,
    has_a_block_that_raises_within_a_begin,
    has_blocks_that_fail_to_flush_or_roll_back,
    has_a_block_that_commits_and_then_raises,
]
REFUSED = {
    swallows_a_failed_flush: PendingRollbackError.__name__,
    leaves_a_duplicate_pending: "sqlalchemy.exc.IntegrityError",
    closes_in_finally_with_work_half_done: "Call commit() or rollback() first",
    commits_in_sql: "would end the job's transaction",
    ends_a_script_with_commit: "would end the job's transaction",
    closes_after_a_failed_flush: "Call rollback() first",
    closes_in_except_after_calling_a_function: "Call commit() or rollback() first",
    commits_the_driver: "commit",
    invalidates: "gave up its connection",
    asks_for_autocommit: "cannot be at AUTOCOMMIT",
    connects_again: "only the one connection",
}


@both_kinds
@pytest.mark.mysql_too
def test_code_that_manages_its_own_session_writes_what_it_means_to(app, ledger, is_async):
    job, written = declare(app, is_async, lambda session, n: KEPT[n](session)), {}
    with app.running():
        for n, case in enumerate(KEPT):
            written[case.__name__] = job.enqueue(n).wait(), ledger.rows()
            ledger.run("delete from ledger")
    assert written == dict.fromkeys(written, (State.SUCCEEDED, [1, 3]))


@both_kinds
@pytest.mark.mysql_too
def test_code_whose_writes_would_be_lost_or_commit_early_fails(make_app, store_url, ledger, is_async, caplog):
    app, cases = make_app(store_url, max_transactions=1), [*REFUSED, lambda session: add(session, 9)]
    *errors, last = run_each(app, declare(app, is_async, lambda session, n: cases[n](session)), len(cases))
    for error, told in zip(errors, REFUSED.values(), strict=True):
        assert told in error
    gc.collect()
    assert (last, ledger.rows()) == (None, [9])
    assert not [record for record in caplog.records if record.name.startswith("sqlalchemy")]


@pytest.mark.stores("postgres")
def test_handlers_with_loops_of_their_own_can_ask_for_their_first_sessions_at_once(app, ledger):
    together = threading.Barrier(3)

    async def work(n):
        together.wait()
        (await current_job().asession()).add(Entry(n=n))

    @app.job(retry=ONCE)
    def job(n: int):
        current_job().transaction()
        asyncio.run(work(n))

    app.enqueue_many(job.prepare(n) for n in range(3))
    with app.running():
        wait_for_counts(app, succeeded=3)
    assert ledger.rows() == [0, 1, 2]


@pytest.mark.mysql_too
def test_an_async_session_has_the_same_blocks_and_streams(app, ledger):
    @app.job(retry=ONCE)
    async def job(n: int):
        session, same = await asyncio.gather(current_job().asession(), current_job().asession())
        assert session is same
        session.add(Entry(n=n * 10 + 1))
        with suppress(KeyError):
            async with session:
                session.add(Entry(n=2))
                await session.flush()
                raise KeyError
        async with session, session.begin():
            session.add(Entry(n=n * 10 + 3))
        assert min([each async for each in await session.stream_scalars(select(Entry.n))]) == 1
        assert (await (await session.connection()).execute(select(func.min(Entry.n)))).scalar() == 1
        session.add(Entry(n=n * 10 + 4))
        with suppress(KeyError):
            try:
                if n:
                    raise KeyError
            finally:
                await session.close()

    first, second = run_each(app, job, 2)
    assert (first, ledger.rows()) == (None, [1, 3, 4])
    assert "Call commit() or rollback() first" in second


@pytest.mark.mysql_too
def test_it_mixes_with_transaction_and_a_rollback_never_quietly_undoes_its_statements(app, ledger):
    def work(session, n):
        connection = current_job().transaction()
        connection.execute(ledger.insert, [n * 10])
        assert session.get(Entry, n * 10)
        add(session, n * 10 + 1)
        if n:
            connection.execute(ledger.insert, [n * 10 + 2])
        session.rollback()
        add(session, n * 10 + 3)
        assert connection.execute(
            f"select count(*) from ledger where n - {n * 10} between 0 and 9"
        ).fetchone() == (2,)

    first, second = run_each(app, declare(app, False, work), 2)
    assert (first, ledger.rows()) == (None, [0, 3])
    assert "also undid statements that were run on transaction()" in second


@both_kinds
def test_middleware_sees_an_error_of_the_flush_and_loses_no_writes(app, ledger, is_async):
    seen, sessions = [], []

    @app.middleware
    def audit(job):
        try:
            yield
        except IntegrityError as error:
            seen.append(error)
            raise
        sessions[-1].add(Entry(n=5))

    def work(session, n):
        sessions.append(session)
        leaves_a_duplicate_pending(session) if n == 0 else session.add(Entry(n=2))

    first, second = run_each(app, declare(app, is_async, work), 2)
    assert (len(seen), "IntegrityError" in first) == (1, True)
    if is_async:
        assert ("cannot be written" in second, ledger.rows()) == (True, [])
    else:
        assert (second, ledger.rows()) == (None, [2, 5])


@both_kinds
@pytest.mark.parametrize("fails_item", [False, True])
def test_in_a_batch_only_the_job_whose_row_is_refused_fails(app, ledger, is_async, fails_item):
    ledger.run("insert into ledger values (5)")

    def work(session, numbers):
        for index, n in enumerate(numbers):
            session.add(Entry(n=n))
            try:
                session.flush() if fails_item else None
            except IntegrityError as error:
                return current_batch().fail(index, error)
        return None

    def plain(numbers: list[int]):
        work(current_batch().session(), numbers)

    async def coroutine(numbers: list[int]):
        await (await current_batch().asession()).run_sync(work, numbers)

    job = app.job(retry=ONCE, batch=Batch(size=8, wait=0))(coroutine if is_async else plain)
    app.enqueue_many(job.prepare([n]) for n in range(8))
    with app.running():
        wait_for_counts(app, succeeded=7, failed=1)
    assert ledger.rows() == list(range(8))


@both_kinds
@pytest.mark.mysql_too
def test_types_make_the_round_trip_with_the_json_functions_of_the_users_engine(app, ledger, is_async):
    url = ledger.url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    engine = create_engine(
        url,
        poolclass=NullPool,
        json_serializer=lambda value: json.dumps(value, default=sorted),
    )
    Thing.__table__.create(engine)
    factory = async_sessionmaker() if is_async else sessionmaker()
    factory.configure(bind=engine)
    values = {
        "token": uuid.uuid4(),
        "colour": Colour.RED,
        "sizes": [1, 2],
        "price": Decimal("1.50") if ledger.is_postgres else 3,
        "at": datetime(2030, 1, 2, tzinfo=UTC if ledger.is_postgres else None),
    }

    def work(session, n):
        if n == 0:
            return session.add_all(Thing(data={"a": {2, 1}, "b": "50%"}, **values) for _ in range(3))
        wanted = Thing.data["b"].as_string().regexp_match("^5")
        things = session.scalars(select(Thing).where(wanted).execution_options(yield_per=2)).all()
        assert [{name: getattr(thing, name) for name in values} for thing in things] == [values] * 3
        assert things[0].data == {"a": [1, 2], "b": "50%"}
        flag_modified(things[0], "price")  # an update that changes nothing must still find its row
        return None

    assert run_each(app, declare(app, is_async, work, factory), 2) == [None, None]


def test_a_users_factory_keeps_its_class_options_and_listeners(app, ledger):
    class Audited(Session):
        def record(self, n):
            self.add(Entry(n=n))

    maker = sessionmaker(class_=Audited, autoflush=False, info={"who": "shop"})
    event.listen(maker, "before_commit", lambda session: session.record(current_job().id + 1000))
    scoped = scoped_session(maker)

    def work(session, n):
        assert (session.autoflush, session.info, scoped.registry.has()) == (False, {"who": "shop"}, False)
        assert session is current_job().session() is current_job().session(scoped)
        with pytest.raises(ConfigError, match="only one"):
            current_job().session(Session)
        session.record(n)

    assert run_each(app, declare(app, False, work, scoped), 2) == [None, None]
    assert ledger.rows() == [0, 1, *sorted(job.id + 1000 for job in all_jobs(app))]


def test_a_tenants_schema_is_chosen_as_usual_and_ends_with_the_job(make_app, postgres_url):
    app, ledger = make_app(postgres_url, max_transactions=1), Ledger(postgres_url)
    ledger.run("create schema acme; create table acme.ledger (n integer)")
    translating = {"schema_translate_map": {None: "acme"}, "isolation_level": "SERIALIZABLE"}
    by_engine = sessionmaker(create_engine("postgresql+psycopg://", execution_options=translating))
    by_path = sessionmaker()
    event.listen(by_path, "after_begin", lambda _, __, it: it.execute(text("set local search_path = acme")))

    @app.job(retry=ONCE)
    def job(n: int):
        add(session := current_job().session([by_path, by_engine, None][n]), 9)
        session.rollback()
        session.add(Entry(n=n))

    assert run_each(app, job, 3) == [None] * 3
    assert (ledger.run("select n from acme.ledger order by n"), ledger.rows()) == ([(0,), (1,)], [2])


@pytest.mark.one_store
def test_what_cannot_work_is_refused_with_its_reason(app, ledger):
    elsewhere = create_engine("sqlite://")
    cases = {
        "outside the job's transaction": sessionmaker(binds={Entry: elsewhere}),
        "twophase": sessionmaker(twophase=True),
        "makes no Session": async_sessionmaker(),
        "not Engine": elsewhere,
    }

    @app.job(retry=ONCE)
    def job(n: int):
        current_job().session(list(cases.values())[n]).add(Entry(n=n))

    for error, told in zip(run_each(app, job, len(cases)), cases, strict=True):
        assert told in error

    @app.job(retry=ONCE)
    async def coroutine(n: int):
        await current_job().asession(sessionmaker()) if n else current_job().session()

    first, second = run_each(app, coroutine, 2)
    assert ("use: await current_job().asession()" in first, "makes no AsyncSession" in second) == (True, True)


@mainly_def
def test_jobs_share_compiled_statements_and_nothing_else(make_app, store_url, ledger, is_async):
    app, kept, hits = make_app(store_url, max_transactions=1), [], []
    ledger.run("insert into ledger values (100), (101), (102)")

    def work(session, n):
        assert not list(session)
        unread = session.connection().execute(select(Entry.n))
        hits.append(unread.context.cache_hit.name)
        session.add(entry := Entry(n=n))
        kept.append((session, entry, unread))

    job = declare(app, is_async, work)
    with app.running():
        for n in range(3):
            assert job.enqueue(n).wait() is State.SUCCEEDED
            ledger.run(f"insert into ledger values ({n + 10})")  # an unread result would miss this
        session, entry, _ = kept[0]
        with pytest.raises(NexJobError, match="ended with its job"):
            session.execute(text("delete from ledger"))
    assert (hits, entry.n, len(ledger.rows())) == (["CACHE_MISS", "CACHE_HIT", "CACHE_HIT"], 0, 9)


@mainly_def
@pytest.mark.stores("postgres", "mysql")
def test_a_worker_that_has_lost_its_job_commits_nothing(app, ledger, is_async):
    def work(session, n):
        add(session, (claim := current_job().claim).attempt)
        session.commit()
        if claim.attempt == 1:  # as a rescue would
            app.store.transition([Transition(claim.id, claim.claim_token, State.ENQUEUED, 1)])

    assert run_each(app, declare(app, is_async, work, retry=Retry()), 1) == [None]
    assert ledger.rows() == [2]


@both_kinds
@pytest.mark.stores("postgres", "mysql")
def test_a_connection_lost_in_a_flush_costs_no_attempt(app, ledger, is_async):
    calls = []

    def work(session, n):
        calls.append(
            pid := session.scalar(select(func.connection_id() if ledger.is_mysql else func.pg_backend_pid()))
        )
        if len(calls) < 3:
            ledger.run(f"kill {pid}" if ledger.is_mysql else f"select pg_terminate_backend({pid}, 30000)")
        session.add(Entry(n=len(calls)))
        if len(calls) == 2:
            with suppress(Exception):
                session.flush()
            session.rollback()

    assert run_each(app, declare(app, is_async, work), 1) == [None]
    assert ledger.rows() == [3]


@mainly_def
def test_a_full_sqlite_file_costs_no_attempt(make_app, tmp_path, is_async):
    url = f"sqlite:///{tmp_path}/jobs.db"
    app, ledger, calls = make_app(url), Ledger(url, "n integer primary key"), []

    def work(session, n):
        calls.append(n)
        if len(calls) == 1:
            session.execute(text("pragma max_page_count = 1"))
        session.add_all(Entry(n=n) for n in range(2000))

    assert run_each(app, declare(app, is_async, work), 1) == [None]
    assert (len(calls), len(ledger.rows())) == (2, 2000)


@pytest.mark.mysql_too
def test_a_timeout_or_a_cancel_writes_nothing_and_harms_no_later_job(make_app, store_url, ledger):
    app, started = make_app(store_url, max_transactions=1), threading.Event()
    endless = "with recursive r(n) as (select 1 union all select n from r) select count(*) from r"
    endless = text(endless if ledger.is_sqlite else ledger.sleep)

    @app.job(retry=ONCE, timeout=0.5)
    async def stuck():
        await (session := await current_job().asession()).run_sync(add, 1)
        await session.execute(endless)

    @app.job(retry=ONCE)
    async def impatient():
        await (session := await current_job().asession()).run_sync(add, 2)
        with suppress(TimeoutError):
            await asyncio.wait_for(session.execute(endless), 0.1)
        await session.rollback()

    def waits(session, n):
        add(session, 3)
        session.add(Entry(n=4))
        started.set()
        wait_until(lambda: current_job().cancelled)

    late = declare(app, False, waits, name="late", timeout=0.3)
    cancelled = declare(app, False, waits, name="cancelled")
    fine = declare(app, False, add)
    with app.running():
        for call in (stuck.enqueue, impatient.enqueue, lambda: late.enqueue(0)):
            assert call().wait() is State.FAILED
        if not ledger.is_sqlite:  # there, a cancel waits for the write lock
            started.clear()
            handle = cancelled.enqueue(0)
            wait_until(started.is_set)
            app.find(id=handle.id).cancel()
            assert handle.wait() is State.CANCELLED
        assert fine.enqueue(9).wait() is State.SUCCEEDED
    assert ledger.rows() == [9]


def test_the_timeout_covers_a_last_flush_that_waits_for_a_lock(make_app, postgres_url):
    app, ledger, jobs = make_app(postgres_url), Ledger(postgres_url), []

    def work(session, n):
        session.add(Entry(n=n))
        jobs.append(current_job())

    job = declare(app, False, work, timeout=0.3)
    with app.running(), ledger.connect() as other:
        other.execute("lock table public.ledger")
        handle = job.enqueue(1)
        wait_until(lambda: jobs[0].stop if jobs else handle.state() is State.FAILED)
        other.rollback()
        assert handle.wait() is State.FAILED
    assert (details(app, handle.id).attempts[0].error.type, ledger.rows()) == ("TimeoutError", [])


@both_kinds
def test_it_works_under_the_harness(make_app, is_async):
    app = make_app("memory://")
    job = declare(app, is_async, lambda session, n: session.add(Entry(n=n)))
    with Harness(app) as harness:
        harness.sql("create table ledger (n integer primary key)")
        for n in (1, 2, 1):
            job.enqueue(n)
        with pytest.raises(IntegrityError):
            harness.drain()
        assert harness.sql("select n from ledger") == [(1,), (2,)]


@pytest.mark.mysql_too
def test_each_job_writes_once_through_killed_workers_and_a_restart(project, store_url, request):
    server, url, jobs = None, store_url, 90
    if url.startswith("postgres"):
        url = (server := request.getfixturevalue("own_postgres")).url
    elif url.startswith("mysql"):
        url = (server := request.getfixturevalue("own_mysql")).create_database()
    ledger = Ledger(url)  # with no key, so that a second write would show
    app = project.write(
        """
        from sqlalchemy import Column, Integer
        from sqlalchemy.orm import declarative_base

        app = App("shop", heartbeat_interval=0.3, heartbeat_timeout=2)

        class Entry(declarative_base()):
            __tablename__ = "ledger"
            n = Column(Integer, primary_key=True, autoincrement=False)

        def write(session, n):
            session.add(Entry(n=n))
            session.commit()
            session.add(Entry(n=-1 - n))
            die_now_and_then(n)

        def die_now_and_then(n):
            if n % 100 == 50 and not Path(f"died-{n}").exists():
                Path(f"died-{n}").touch()
                os.kill(os.getpid(), signal.SIGKILL)

        @app.job(retry=Retry(attempts=100))
        def plain(n: int):
            write(current_job().session(), n)

        @app.job(retry=Retry(attempts=100))
        async def coroutine(n: int):
            await (await current_job().asession()).run_sync(write, n)

        @app.job(retry=Retry(attempts=100), batch=Batch(size=10))
        def many(numbers: list[int]):
            for n in numbers:
                write(current_batch().session(), n)

        @app.job(retry=Retry(attempts=100))
        def direct(n: int):
            current_job().transaction().execute(f"insert into ledger values ({n}), ({-1 - n})")
            die_now_and_then(n)
        """,
        url,
    )
    for first, name in zip(range(0, 4 * jobs, jobs), ("plain", "direct", "coroutine", "many"), strict=True):
        numbers = range(first, first + jobs)
        app.enqueue_many(app.jobs[name].prepare([n] if name == "many" else n) for n in numbers)
    workers = [project.start("worker", "shop:app", "--concurrency", 3)]

    def has_written(rows):
        if workers[-1].poll() is not None:
            workers.append(project.start("worker", "shop:app", "--concurrency", 3))
        return len(ledger.rows()) >= rows

    wait_until(lambda: has_written(2 * jobs), 120)
    if server:
        server.crash()
        server.start()
    wait_until(lambda: has_written(8 * jobs), 120)
    wait_until(lambda: counts(app) == {"succeeded": 4 * jobs})
    assert ledger.rows() == list(range(-4 * jobs, 4 * jobs))
    assert len(workers) > 1
