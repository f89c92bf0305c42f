"""Whatever a handler does, its job reaches a true state, and the worker goes on."""

import asyncio
import functools
import gc
import logging
import os
import signal
import threading
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core import BadArguments, Batch, Retry, current_job
from nexjob_core.testing import Harness
from nexjob_triggers.kafka import KafkaTrigger
from tests.servers.waiting import wait_until
from tests.support import all_jobs, details, wait_for_counts
from tests.telemetry.listening import Prober

pytestmark = pytest.mark.one_store

ONCE = Retry(attempts=1)


@dataclass
class Order:
    id: int


class Session:
    pass


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def awaiting_nothing(function):
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return functools.wraps(function)(wrapper)


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize("decorate", [passing_on, awaiting_nothing])
@pytest.mark.parametrize("function", [generator, async_generator])
def test_a_generator_behind_a_decorator_fails_at_once(app, decorate, function):
    handle = app.job(decorate(function)).enqueue()
    with app.running():
        assert handle.wait() == "failed"
    assert "returned a generator" in details(app, handle.id).attempts[0].error.message


def decorated_handlers(seen):
    """Each with a way to call it that works here and now."""

    def wrapped(function, wrapper):
        return functools.wraps(function)(wrapper)

    def steps(order: Order):
        seen.append(order)
        yield

    def first(session: Session, order: Order):
        seen.append(order)

    def unannotated(session, order: Order):
        seen.append(order)

    def last(order: Order, session: Session):
        seen.append(order)

    def optional(order: Order, session=None):
        seen.append(order)

    session = Session()
    return {
        "runs the generator": wrapped(steps, lambda *a, **k: list(steps(*a, **k))),
        "supplies the first": wrapped(first, lambda *a, **k: first(session, *a, **k)),
        "supplies one with no type": wrapped(unannotated, lambda *a, **k: unannotated(session, *a, **k)),
        "supplies by name": wrapped(last, lambda *a, **k: last(*a, session=session, **k)),
        "supplies an optional one": wrapped(optional, lambda *a, **k: optional(*a, session=session, **k)),
        "spells its own out": wrapped(first, lambda order: first(session, order)),
        "reads a keyword": wrapped(optional, lambda *a, **k: optional(k["order"])),
    }


@pytest.mark.parametrize("decorator", decorated_handlers([]))
def test_a_decorated_handler_that_works_when_called_works_in_a_worker(make_app, decorator):
    app, seen = make_app("memory://"), []
    job = app.job(name="job")(decorated_handlers(seen)[decorator])
    by_position = decorator != "reads a keyword"
    if by_position:
        app.bind(KafkaTrigger(app.connector("events", Kafka("localhost:9092")), "orders"), job)
    job(order=Order(0))
    with Harness(app) as harness:
        job.enqueue(order=Order(1))
        if by_position:
            job.enqueue(Order(2))
            harness.send("orders", {"id": 3})
        with pytest.raises(BadArguments, match="order"):
            job.enqueue()
        harness.drain()

    assert seen == [Order(n) for n in range(4 if by_position else 2)]


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(") ")[2][0] != "Z"


@pytest.mark.parametrize("process", [False, True])
def test_a_handler_may_fork(project, store_url, process):
    source = f"""
        import multiprocessing, sys
        app = App("shop")

        @app.job(process={process})
        def pool():
            with multiprocessing.get_context("fork").Pool(2) as workers:
                workers.apply_async(time.sleep, [600])
                note(*workers.map(abs, [-1, -2]))

        @app.job(process={process})
        def bare():
            if not (child := os.fork()):
                sys.exit(3)
            note(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    app = project.write(source, store_url)
    for name in ("pool", "bare"):
        app.jobs[name].using(order_key="k").enqueue()
    project.start("worker", "shop:app")

    wait_for_counts(app, succeeded=2)
    assert project.notes() == ["1 2", "3"]


@pytest.mark.parametrize("ending", ["timeout", "worker killed", "child dies"])
def test_what_a_child_process_has_started_ends_with_it(project, store_url, ending):
    source = """
        app = App("shop")

        @app.job(process=True, retry=Retry(1))
        def start(dies: bool):
            if not (child := os.fork()):
                time.sleep(100)
                os._exit(0)
            note(child)
            dies and os._exit(9)
            # On a busy machine one thread may exit the process before another has ended its group.
            os.killpg = lambda *args, kill=os.killpg: (time.sleep(0.2), kill(*args))

        @app.job(process=True, retry=Retry(1), timeout=0.5)
        def hang():
            time.sleep(100)
    """
    app = project.write(source, store_url)
    handle = app.jobs["start"].enqueue(ending == "child dies")
    worker = project.start("worker", "shop:app")
    started = int(project.wait_for_notes(1)[0])
    try:
        assert handle.wait(30) == ("failed" if ending == "child dies" else "succeeded")
        if ending == "timeout":
            assert app.jobs["hang"].enqueue().wait() == "failed"
        elif ending == "worker killed":
            worker.crash()
        wait_until(lambda: not is_alive(started), 30)
    finally:
        if is_alive(started):
            os.kill(started, signal.SIGKILL)


@pytest.mark.parametrize("batch", [None, "Batch(size=1)"])
def test_a_thread_that_hangs_past_its_timeout_is_logged_charged_and_unhealthy(project, store_url, batch):
    source = f"""
        app = App("shop", shutdown_timeout=0)

        @app.job(timeout=0.2, retry=Retry(1), batch={batch})
        def hang(items: list[int]):
            time.sleep(600)
    """
    app, prober = project.write(source, store_url), Prober()
    first = app.jobs["hang"].enqueue([1])
    worker = project.start("worker", "shop:app", "--concurrency=2", "--monitor", prober.port)
    worker.wait_for_output(f"Job {first.id} (hang) is past its timeout of 0.2 s", 20)
    worker.wait_for_output("time.sleep(600)")
    assert prober.get("/healthz").status_code == 200
    app.jobs["hang"].enqueue([2])
    prober.wait_for("/healthz", 503, "Every slot")

    assert worker.stop() == 0
    assert [details(app, job.id).attempts[0].error.type for job in all_jobs(app)] == ["TimeoutError"] * 2
    wait_for_counts(app, failed=2)


@pytest.mark.parametrize(("hanging", "most_calls"), [(range(100), 10), ([37], 15)])
def test_a_batch_that_hangs_pays_its_timeout_only_a_few_times(app, hanging, most_calls):
    calls = []

    @app.job(batch=Batch(size=100), timeout=0.2, retry=Retry(2, backoff=3600))
    async def index(numbers: list[int]):
        calls.append(numbers)
        if set(numbers) & set(hanging):
            await asyncio.sleep(600)

    app.enqueue_many(index.prepare([n]) for n in range(100))
    with app.running():
        wanted = {"scheduled": len(hanging), "succeeded": 100 - len(hanging)}
        wait_for_counts(app, **{state: count for state, count in wanted.items() if count})
    assert len(calls) <= most_calls
    assert {job.attempt for job in all_jobs(app)} == {1}


@pytest.mark.parametrize("batch", [None, Batch(size=1)])
@pytest.mark.parametrize("raises", [False, True])
def test_a_handlers_locals_are_freed_as_it_ends_with_no_help_from_the_collector(
    app, monkeypatch, batch, raises
):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])  # pytest's would keep the records
    app.middleware(lambda job: (yield))
    alive = weakref.WeakSet()

    @app.job(retry=ONCE, batch=batch)
    def job(items: list[int]):
        alive.add(large := Session())
        try:
            raise ValueError(id(large))
        except ValueError:
            logging.getLogger("shop").exception("It did not work.")
            if raises:
                raise

    app.enqueue_many(job.prepare([n]) for n in range(10))
    gc.disable()
    try:
        with app.running():
            wait_for_counts(app, **{"failed" if raises else "succeeded": 10})
            wait_until(lambda: not alive, 10)
    finally:
        gc.enable()


def test_a_failures_record_has_its_stack_and_its_facts(app, caplog):
    handle = app.job(name="job", retry=Retry(2, backoff=0))(lambda: {}["price"]).enqueue()
    with app.running():
        handle.wait()

    records = [record for record in caplog.records if record.name == "nexjob" and "raised" in record.msg]
    assert [(record.levelname, record.exc_info[0]) for record in records] == [
        ("WARNING", KeyError),
        ("ERROR", KeyError),
    ]
    assert records[1].args[:3] == (handle.id, "job", "KeyError")


@pytest.mark.parametrize("deed", ["stop the loop", "cancel every task"])
def test_a_coroutine_cannot_take_the_event_loop_from_the_others(make_app, store_url, deed):
    app, done = make_app(store_url, heartbeat_interval=0.2, shutdown_timeout=0), threading.Event()

    @app.job(retry=Retry(2, backoff=0))
    async def job():
        if not done.is_set():
            done.set()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            asyncio.get_running_loop().stop() if deed == "stop the loop" else [t.cancel() for t in others]
        await asyncio.sleep(0.01)
        assert current_job().name == "job"

    app.enqueue_many(job.prepare() for _ in range(5))
    with app.running():
        wait_for_counts(app, timeout=20, succeeded=5)


def test_a_decorator_may_rename_the_message_or_supply_an_argument_ahead_of_optional_ones(make_app):
    app, seen = make_app("memory://"), []

    def book(order: Order, session=None):
        seen.append(order)

    def label(session: Session, order: int, note: str = ""):
        seen.append((order, note))

    renamed = app.job(functools.wraps(book)(lambda message: book(message, Session())))
    supplied = app.job(functools.wraps(label)(lambda *a, **k: label(Session(), *a, **k)))
    app.bind(KafkaTrigger(app.connector("events", Kafka("localhost:9092")), "orders"), renamed)
    with Harness(app) as harness:
        harness.send("orders", {"id": 1})
        harness.drain()
        supplied.enqueue(5, "fragile")
        harness.drain()

    assert seen == [Order(1), (5, "fragile")]
