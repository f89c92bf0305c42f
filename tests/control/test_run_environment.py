"""Checkpoints, middleware and the lifespan."""

import asyncio
import contextvars
from contextlib import asynccontextmanager, contextmanager

import pytest

from nexjob_core import ConfigError, Retry, State, current_job
from nexjob_core.admin import actions
from nexjob_core.admin.selection import Selection
from nexjob_core.store import Where
from tests.servers.waiting import wait_until
from tests.support import details


@pytest.mark.mysql_too
def test_a_checkpoint_survives_retries_automatic_and_by_hand(app):
    seen = []

    @app.job(retry=Retry(attempts=2, backoff=0))
    async def export():
        job = current_job()
        seen.append(job.checkpoint)
        job.checkpoint = {"page": len(seen)}
        assert job.checkpoint["page"] == 3

    with app.running():
        handle = export.enqueue()
        assert handle.wait() is State.FAILED
        actions.RETRY.apply(app.store, Selection(Where(app=app.name)))
        assert handle.wait() is State.SUCCEEDED
    assert seen == [None, {"page": 1}, {"page": 2}]


def test_progress_shows_while_a_job_runs_and_its_checkpoint_survives_a_crash(project, store_url):
    app = project.write(
        """
        app = App("shop", heartbeat_interval=0.3, heartbeat_timeout=3)

        @app.job
        def export():
            job = current_job()
            note(job.checkpoint)
            for page in range(1001):
                job.checkpoint = page
                job.progress(page, 4000, "pages")
            wait_for_file("go")
        """,
        store_url,
    )
    handle = app.jobs["export"].enqueue()
    worker = project.start("worker", "shop:app")
    wait_until(lambda: b'"done":1000' in (details(app, handle.id).progress or b""))
    worker.crash()
    assert "1,000 of 4,000: pages" in project.run("jobs", "show", "shop:app", handle.id).stdout
    project.touch("go")
    project.run("worker", "shop:app", "--drain")
    assert project.notes() == ["None", "1000"]


@pytest.mark.parametrize("kind", ["plain", "coroutine", "decorated"])
def test_middleware_wraps_each_attempt_in_the_handlers_own_context(make_app, kind):
    app, log, tenant = make_app("memory://"), [], contextvars.ContextVar("tenant")

    @app.middleware
    def outer(job):
        token = tenant.set(f"tenant {job.attempt}")
        try:
            yield
        except ValueError as error:
            log.append(f"outer saw {error}")
            raise
        finally:
            tenant.reset(token)

    @app.middleware
    def inner(job):
        log.append(f"before {tenant.get()}")
        yield
        log.append("after")

    def plain():
        log.append(tenant.get())
        if current_job().attempt == 1:
            raise ValueError("it")

    async def coroutine():
        await asyncio.sleep(0)
        plain()

    handler = {"plain": plain, "coroutine": coroutine, "decorated": lambda: coroutine()}[kind]
    job = app.job(name="job", retry=Retry(backoff=0))(handler)
    with app.running():
        assert job.enqueue().wait() is State.SUCCEEDED
    assert log == ["before tenant 1", "tenant 1", "outer saw it", "before tenant 2", "tenant 2", "after"]


@pytest.mark.parametrize(("raises", "state"), [(None, State.SUCCEEDED), (KeyError, State.FAILED)])
def test_a_middleware_can_swallow_or_replace_an_error(make_app, raises, state):
    app = make_app("memory://")

    @app.middleware
    def translate(job):
        try:
            yield
        except ZeroDivisionError as error:
            if raises:
                raise raises from error

    job = app.job(name="job", retry=Retry(never_on=[KeyError]))(lambda: 1 / 0)
    with app.running():
        assert job.enqueue().wait() is state


def test_a_middleware_must_be_a_generator(make_app):
    with pytest.raises(ConfigError, match="yields once"):
        make_app("memory://").middleware(lambda job: None)


@pytest.mark.parametrize("kind", range(4))
def test_the_lifespan_opens_before_the_first_job_and_closes_after_the_last(make_app, kind):
    log = []

    def plain(app):
        log.append(f"open {app.name}")
        yield "pool"
        log.append("close")

    async def coroutine():
        log.append("open shop")
        loop = asyncio.get_running_loop()
        yield "pool"
        log.append("close" if loop is loops[0] else "on another loop")

    lifespans = [plain, contextmanager(plain), coroutine, asynccontextmanager(coroutine)]
    app, loops = make_app("memory://", lifespan=lifespans[kind]), []

    @app.job
    async def job():
        loops.append(asyncio.get_running_loop())
        await asyncio.sleep(0.1)
        log.append(current_job().resources)

    job.enqueue()
    with app.running():
        wait_until(lambda: loops)
    assert log == ["open shop", "pool", "close"]


def test_a_lifespan_that_cannot_open_stops_the_start_and_no_job_is_touched(make_app):
    async def lifespan():
        raise ConnectionError("no pool")
        yield

    app = make_app("memory://", lifespan=lifespan)
    handle = app.job(name="job")(lambda: None).enqueue()
    with pytest.raises(ConnectionError, match="no pool"), app.running():
        pass
    assert handle.state() is State.ENQUEUED


HANGING = """
def lifespan():
    note("opening")
    wait_for_file("open")
    yield
    wait_for_file("never")

app = App("shop", lifespan=lifespan, shutdown_timeout=0.1)

@app.job
def job():
    note("running")
    wait_for_file("never")
"""


def test_a_lifespan_that_hangs_holds_up_no_shutdown(project, tmp_path):
    app = project.write(HANGING, f"sqlite:///{tmp_path}/jobs.db")
    handle = app.jobs["job"].enqueue()
    for notes in (1, 3):
        worker = project.start("worker", "shop:app")
        project.wait_for_notes(notes)
        assert (worker.stop(), handle.state()) == (0, State.ENQUEUED)
        project.touch("open")
