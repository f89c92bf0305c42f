import io
import logging
from datetime import timedelta

import pytest

from nexjob_core import ConfigError, Retry, State, current_job
from nexjob_core.admin import actions
from nexjob_core.admin.selection import Selection
from nexjob_core.policies.retry import default_backoff
from nexjob_core.store import Where
from nexjob_core.telemetry.logs import TextFormatter
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, details, wait_for_counts

log = logging.getLogger("shop")


class Declined(Exception):
    pass


def test_the_default_backoff_follows_its_formula():
    for n in (1, 2, 9):
        assert {default_backoff(n) for _ in range(2000)} == {n**4 + 15 + r * (n + 1) for r in range(30)}


def test_by_default_a_job_gets_ten_attempts_and_keeps_each_error(app):
    @app.job
    def job():
        raise ValueError(f"attempt {current_job().attempt}")

    with app.running():
        handle = job.enqueue()
        for attempt in range(1, 10):
            wait_until(lambda n=attempt: len(details(app, handle.id).attempts) == n)
            found = details(app, handle.id)
            wait = found.job.run_at - found.attempts[-1].finished_at
            assert attempt**4 + 14.9 < wait < attempt**4 + 15.1 + 29 * (attempt + 1)
            # Short of the heartbeat's timeout the clock would be right; past it, the worker looks dead.
            app.store.clock.advance(wait)
            app.store.promote(app.name, 10)
            app.store.clock.advance(-wait)
            app.store.notify(app.name)
        assert handle.wait() is State.FAILED
    attempts = sorted(details(app, handle.id).attempts, key=lambda attempt: attempt.number)
    assert [a.error.message for a in attempts] == [f"attempt {n}" for n in range(1, 11)]
    assert len({a.error.fingerprint for a in attempts}) == 1
    assert "raise ValueError" in attempts[0].error.traceback


@pytest.mark.parametrize(
    ("backoff", "least", "most"),
    [
        (100, 100, 100),
        (timedelta(minutes=2), 120, 120),
        (lambda n: n * 500, 500, 500),
        (lambda n: 1 / 0, 16, 74),
    ],
)
def test_backoff_is_a_duration_or_a_function_and_a_broken_one_loses_nothing(make_app, backoff, least, most):
    app = make_app("memory://")
    handle = app.job(name="job", retry=Retry(backoff=backoff))(lambda: 1 / 0).enqueue()
    with app.running():
        wait_for_counts(app, scheduled=1)
    found = details(app, handle.id)
    assert least <= round(found.job.run_at - found.attempts[0].finished_at) <= most


def test_an_error_in_never_on_fails_the_job_at_once(app):
    @app.job(retry=Retry(never_on=[Declined]))
    def job():
        raise Declined

    with app.running():
        assert job.enqueue().wait() is State.FAILED
    assert [job.attempt for job in all_jobs(app)] == [1]


@pytest.mark.parametrize(
    "settings", [{"attempts": 0}, {"backoff": -1}, {"backoff": "5"}, {"never_on": ValueError}]
)
def test_a_retry_that_cannot_work_is_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Retry(**settings)


def test_nul_and_lone_surrogates_in_errors_and_logs_stop_no_result(app, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(log, "propagate", False)  # pytest cannot report a lone surrogate

    handler = logging.StreamHandler(io.StringIO())
    handler.setFormatter(TextFormatter())
    monkeypatch.setattr(log, "handlers", [handler])

    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    @app.job(retry=Retry(attempts=1))
    def job(n: int):
        log.info("nul \0 and %s", "\udc80")
        if n == 1:
            raise ValueError("nul \0 and \ud800" + "x" * 10**6)
        if n == 2:
            raise Unprintable

    handles = app.enqueue_many(job.prepare(n) for n in range(30))
    with app.running():
        wait_for_counts(app, succeeded=28, failed=2)
    (attempt,) = details(app, handles[1].id).attempts
    assert attempt.error.message.startswith(r"nul \x00 and \ud800xxx")
    assert len(attempt.error.traceback) < 40_000
    assert attempt.logs[0].endswith(r"INFO shop: nul \x00 and \udc80")


@pytest.mark.parametrize("is_async", [False, True])
def test_an_attempt_keeps_its_own_last_log_lines(make_app, store_url, is_async):
    app = make_app(store_url, max_log_lines=3)

    def talk(name: str):
        for n in range(5):
            log.warning("%s %d", name, n)

    async def atalk(name: str):
        talk(name)

    job = app.job(atalk if is_async else talk)
    handles = app.enqueue_many(job.prepare(name) for name in "ab")
    with app.running():
        wait_for_counts(app, succeeded=2)
    for name, handle in zip("ab", handles, strict=True):
        (attempt,) = details(app, handle.id).attempts
        assert [line[-3:] for line in attempt.logs] == [f"{name} {n}" for n in (2, 3, 4)]


def test_kept_logs_respect_a_filter_that_redacts_or_drops(make_app):
    app, secretive = make_app("memory://"), logging.getLogger("secretive")

    def redact(record):
        record.args = ("***",)
        return "token" not in record.msg

    secretive.addFilter(redact)
    job = app.job(name="job")(lambda: [secretive.warning(f"{what} %s", "4111") for what in ("card", "token")])
    with app.running():
        (handle := job.enqueue()).wait()
    assert [line[-8:] for line in details(app, handle.id).attempts[0].logs] == ["card ***"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_dead_letter_handler_gets_the_job_its_input_and_its_error(app, is_async):
    letters = []

    @app.job(queue="payments", retry=Retry(attempts=2, backoff=0))
    def charge(order: int, cents: int):
        raise Declined(f"on attempt {current_job().attempt}")

    async def alert(letter):
        letters.append(letter)

    charge.on_dead_letter(alert if is_async else letters.append)
    with app.running(queues=["payments"]):
        handle = charge.enqueue(17, cents=1200)
        wait_for_counts(app, failed=1, succeeded=1)
    (letter,) = letters
    assert (letter.id, letter.name, letter.queue, letter.attempts) == (handle.id, "charge", "payments", 2)
    assert (letter.arguments, letter.message) == ({"order": 17, "cents": 1200}, None)
    assert (letter.error.type, letter.error.message) == (f"{__name__}.Declined", "on attempt 2")


@pytest.mark.parametrize(("options", "attempts"), [({}, 1), ({"retry": Retry(attempts=3, backoff=0)}, 3)])
def test_a_dead_letter_handlers_own_error_is_only_kept(app, options, attempts):
    job = app.job(name="job", retry=Retry(attempts=1))(lambda: 1 / 0)

    @job.on_dead_letter(**options)
    def alert(letter):
        raise ConnectionError("the pager is down")

    with app.running():
        job.enqueue()
        wait_for_counts(app, failed=2)
    (handler,) = all_jobs(app, names=("job.on_dead_letter",))
    assert [a.error.message for a in details(app, handler.id).attempts] == ["the pager is down"] * attempts


def test_a_stored_call_that_no_longer_fits_waits_for_the_deploy_to_end(make_app, store_url):
    old, new, seen = make_app(store_url), make_app(store_url), []
    old.job(name="charge", retry=Retry(backoff=30, never_on=[TypeError]))(lambda order: None)
    handle = new.job(name="charge")(lambda cents, order: seen.append((order, cents))).enqueue(5, order=17)

    with old.running():
        wait_for_counts(old, scheduled=1)
    assert "it has an argument 'cents'" in details(old, handle.id).attempts[0].error.message
    new.store.clock.advance(30)
    with new.running():
        assert handle.wait() is State.SUCCEEDED
    assert seen == [(17, 5)]


@pytest.mark.mysql_too
def test_retry_by_hand_resets_attempts_and_joins_the_keys_tail_in_order(app):
    broken, order = True, []

    @app.job(retry=Retry(backoff=3600, never_on=[Declined]))
    def job(n: int):
        if broken:
            raise Declined if n < 3 else ConnectionError
        order.append((n, current_job().attempt))

    app.enqueue_many(job.using(order_key="k").prepare(n) for n in (1, 2, 3, 4))
    job.using(delay=3600).enqueue(5)
    with app.running():
        wait_for_counts(app, failed=2, scheduled=2, waiting=1)
    broken = False
    assert actions.RETRY_OUT_OF_ORDER.apply(app.store, Selection(Where(app=app.name))) == actions.Done(3, 3)
    assert counts(app) == {"enqueued": 1, "waiting": 3, "scheduled": 1}
    with app.running():
        wait_for_counts(app, succeeded=4, scheduled=1)
    assert order == [(3, 1), (4, 1), (1, 1), (2, 1)]
