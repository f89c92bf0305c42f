import asyncio
import os
import threading

import pytest

from nexjob_core import ConfigError, Retry, State, current_job
from nexjob_core.admin import actions, controls
from nexjob_core.admin.selection import Selection
from nexjob_core.fleet.shared import CANCELS
from nexjob_core.store import Where
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, details, wait_for_counts


def cancel(app, handle):
    done = actions.CANCEL.apply(app.store, Selection(Where(app=app.name, ids=(handle.id,))))
    assert done.taken + done.stopping == 1


def test_a_paused_queue_starts_nothing_from_that_moment_and_others_go_on(app):
    job = app.job(name="job")(lambda: None)
    with app.running():
        job.enqueue().wait()
        controls.set_paused(app.store, app.name, "shop.default", True)
        held = job.enqueue()
        job.using(queue="other").enqueue().wait()
        assert held.state() is State.ENQUEUED
        controls.set_paused(app.store, app.name, "shop.default", False)
        assert held.wait() is State.SUCCEEDED


def test_a_job_that_misses_its_deadline_expires_even_while_paused(app):
    job = app.job(name="job")(lambda: None)
    controls.set_paused(app.store, app.name, "shop.default", True)
    late, later = job.using(deadline_after=10).enqueue(), job.using(delay=15, deadline_after=10).enqueue()
    app.store.clock.advance(11)
    with app.running():
        assert late.wait() is State.EXPIRED
    assert later.state() in (State.SCHEDULED, State.ENQUEUED)


def test_no_overdue_job_starts_however_many_there_are(app):
    ran = []
    job = app.job(name="job")(lambda: ran.append(1))
    app.enqueue_many(job.using(deadline_after=10).prepare() for _ in range(2500))
    app.store.clock.advance(11)
    with app.running():
        wait_for_counts(app, expired=2500)
    assert (ran, {job.attempt for job in all_jobs(app)}) == ([], {0})


def test_a_deadline_neither_interrupts_a_job_nor_ends_its_retries(app):
    @app.job(retry=Retry(backoff=0))
    def job():
        app.store.clock.advance(11)
        assert current_job().attempt == 2

    with app.running():
        assert job.using(deadline_after=10).enqueue().wait() is State.SUCCEEDED


def test_a_timeout_cancels_a_coroutine_and_counts_as_a_failed_attempt(app):
    @app.job(timeout=0.05, retry=Retry(attempts=2, backoff=0))
    async def job():
        await asyncio.Event().wait()

    with app.running():
        handle = job.enqueue()
        assert handle.wait() is State.FAILED
    errors = [attempt.error for attempt in details(app, handle.id).attempts]
    assert [error.type for error in errors] == ["TimeoutError"] * 2
    assert "await asyncio.Event().wait()" in errors[0].traceback


@pytest.mark.parametrize(("why", "state"), [("timeout", State.FAILED), ("cancel", State.CANCELLED)])
def test_a_thread_is_told_and_keeps_its_slot_and_key_until_it_returns(app, why, state):
    started, told, go = threading.Event(), threading.Event(), threading.Event()

    @app.job(timeout=0.05 if why == "timeout" else None, retry=Retry(attempts=1))
    def slow():
        started.set()
        wait_until(lambda: current_job().cancelled)
        told.set()
        go.wait()

    quick = app.job(name="quick")(lambda: None)
    with app.running(concurrency=2):
        try:
            first, second = (job.using(order_key="k").enqueue() for job in (slow, quick))
            assert started.wait(60)
            if why == "cancel":
                cancel(app, first)
            assert told.wait(60)
            quick.enqueue().wait()
            assert (first.state(), second.state()) == (State.PROCESSING, State.WAITING)
        finally:
            go.set()
        assert (first.wait(), second.wait()) == (state, State.SUCCEEDED)


def test_a_cancel_stops_a_coroutine_and_drops_its_follow_ups(app):
    @app.job
    async def job():
        job.enqueue_on_success()
        await asyncio.Event().wait()

    with app.running():
        handle = job.enqueue()
        wait_for_counts(app, processing=1)
        cancel(app, handle)
        wait_for_counts(app, cancelled=1)
        wait_until(lambda: not CANCELS.read(app.store, app.name))


@pytest.mark.parametrize("fate", ["cancel", "expire", "delete"])
@pytest.mark.parametrize("victim", [1, 2])
def test_a_key_goes_on_in_order_when_a_job_in_its_middle_goes(app, fate, victim):
    go, log = threading.Event(), []

    @app.job
    def job(n: int):
        log.append(n)
        go.wait()
        log.append(n)

    keyed = job.using(order_key="k")
    handles = [keyed.using(deadline_after=10 if n == victim else None).enqueue(n) for n in range(4)]
    with app.running():
        try:
            wait_until(lambda: log)
            if fate == "expire":
                app.store.clock.advance(11)
                assert handles[victim].wait() is State.EXPIRED
            else:
                action = {"cancel": actions.CANCEL, "delete": actions.DELETE}[fate]
                assert (
                    action.apply(app.store, Selection(Where(app=app.name, ids=(handles[victim].id,)))).taken
                    == 1
                )
            assert counts(app)["waiting"] == 2
        finally:
            go.set()
        assert handles[3].wait() is State.SUCCEEDED
    assert log == [n for n in range(4) if n != victim for _ in range(2)]


ISOLATED = """
app = App("shop", shutdown_timeout=0.1)

@app.job
def after(pid: int):
    note("after", pid != os.getpid())

@app.job(process=True, retry=Retry(backoff=0))
async def crunch(n: int):
    job = current_job()
    logging.warning("crunching %d from %s", n, job.checkpoint)
    job.checkpoint = job.attempt
    assert job.attempt == 2
    after.enqueue_on_success(os.getpid())

@app.job(process=True, retry=Retry(attempts=1), timeout=float(os.environ.get("TIMEOUT", 600)))
def spin():
    note(os.getpid())
    while True:
        pass

@app.job(process=True, retry=Retry(attempts=1))
def die():
    os._exit(7)

@app.job(process=True)
def idle():
    note(os.getpid())
    wait_for_file("go")
"""


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
            return stat.read().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError:
        return False


def test_a_job_in_a_child_process_has_all_that_others_have_and_its_death_is_its_own(project, store_url):
    app = project.write(ISOLATED, store_url)
    crunch, die = app.jobs["crunch"].enqueue(5), app.jobs["die"].enqueue()
    project.run("worker", "shop:app", "--drain")
    assert (counts(app), project.notes()) == ({"succeeded": 2, "failed": 1}, ["after True"])
    logs = [attempt.logs[0].rpartition(": ")[2] for attempt in details(app, crunch.id).attempts]
    assert logs == ["crunching 5 from None", "crunching 5 from 1"]
    assert details(app, die.id).attempts[0].error.message == "The job's process ended with status 7."


@pytest.mark.parametrize(
    ("why", "state"),
    [("timeout", "failed"), ("cancel", "cancelled"), ("stop", "enqueued"), ("crash", "processing")],
)
def test_a_child_process_is_killed(project, postgres_url, why, state):
    app = project.write(ISOLATED, postgres_url)
    handle = app.jobs["spin"].enqueue()
    worker = project.start("worker", "shop:app", TIMEOUT="2" if why == "timeout" else "600")
    if why != "timeout":
        project.wait_for_notes(1)
        {"cancel": lambda: cancel(app, handle), "stop": worker.stop, "crash": worker.crash}[why]()
    wait_for_counts(app, **{state: 1})
    wait_until(lambda: not any(map(is_running, project.notes())))


def test_no_more_children_than_cores_are_claimed(project, postgres_url):
    app, cores = project.write(ISOLATED, postgres_url), len(os.sched_getaffinity(0))
    app.enqueue_many(app.jobs["idle"].prepare() for _ in range(cores + 2))
    project.start("worker", "shop:app", "--concurrency", cores + 10)
    project.wait_for_notes(cores)
    assert counts(app) == {"processing": cores, "enqueued": 2}
    project.touch("go")
    wait_for_counts(app, succeeded=cores + 2)
    assert len(set(project.notes())) == cores


def test_a_function_that_a_child_could_not_import_is_refused(make_app):
    with pytest.raises(ConfigError, match="top level"):
        make_app("memory://").job(process=True)(lambda: None)


def test_a_child_process_has_what_other_modules_declare_or_else_says_so(project, postgres_url):
    app = project.write(
        ISOLATED + "fail = app.job(name='fail', process=True, retry=Retry(attempts=1))(os.getcwdb)",
        postgres_url,
    )
    declarations = """
from shop import *

def declare():
    @app.middleware
    def refuse(job):
        if job.name == "fail":
            raise KeyError("by the middleware")
        yield

fail.on_dead_letter(lambda letter: note(letter.error.message))
"""
    (project.folder / "whole.py").write_text(declarations + "declare()")
    (project.folder / "partial.py").write_text(
        declarations + "if 'worker' in __import__('sys').orig_argv: declare()"
    )
    for module in ("whole", "partial"):
        app.jobs["fail"].enqueue()
        project.run("worker", f"{module}:app", "--drain")
    assert project.notes()[0] == "'by the middleware'"
    assert "must all be declared when their modules are imported" in project.notes()[1]
