"""What follows from a failed attempt: a verdict for the breaker, a log line, and a retry or dead letters."""

import logging
from contextlib import AbstractContextManager, nullcontext, suppress

from msgspec.structs import replace

from nexjob_core.errors import BadMessage, NotSent, RetryLater, StaleCall, leaves, traceback_of
from nexjob_core.jobs.dead_letter import dead_letter_jobs, forwarded_letters
from nexjob_core.policies.breaker import Breaker
from nexjob_core.policies.retry import default_backoff
from nexjob_core.store import Error, Report, State, Transition
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.logs import job_attributes
from nexjob_core.telemetry.trace import traced
from nexjob_core.worker.error_reports import Examined, describe, examine
from nexjob_core.worker.run_context import RunContext

log = logging.getLogger("nexjob")


def counts_for_breaker(run: RunContext, breaker: Breaker | None, error: BaseException) -> bool:
    errors = [
        each for each in leaves(error) if not issubclass(type(each), BadMessage | StaleCall | RetryLater)
    ]
    if breaker is None or not errors:
        return False
    try:
        return breaker.when is None or any(map(breaker.when, errors))
    except BaseException as trouble:
        _log_broken_function(
            run, trouble, "The `when` of the breaker of %s failed, so the error counts.", run.queue
        )
        return True


def add_consequences(
    run: RunContext, transition: Transition, error: BaseException, examined: Examined, least_delay: float
) -> None:
    """Adds the error to a transition, and either the delay before the next attempt or the dead letters."""
    (cause, loggable), job, again = examined, run.job, transition.to is State.ENQUEUED
    transition.report = Report(cause, transition.report.logs if transition.report else ())
    # The message may quote a body, so it is shown as a literal: on one line, with no control codes.
    raised, facts = (
        "Job %d (%s) raised %s(%r) on attempt %d",
        (run.id, run.name, cause.type, cause.message, run.attempt),
    )
    # The sender logs an outage itself, and the error is stored only on attempts 1, 2, 4, 8 and so on.
    if type(error) is NotSent:
        transition.delay, transition.report = (
            max(_backoff(run), error.least_delay),
            transition.report if run.attempt.bit_count() == 1 else None,
        )
    elif run.canary and run.dependency_failed:
        with _sentry_event(run, error, is_final=False):
            told = f"{raised}. It was the breaker's trial job, so this does not count as an attempt."
            _log(run, logging.WARNING, loggable, told, *facts)
    elif again:
        transition.delay = max(_backoff(run), least_delay)
        with _sentry_event(run, error, is_final=False):
            _log(
                run,
                logging.WARNING,
                loggable,
                f"{raised}; it runs again in %.3g s.",
                *facts,
                transition.delay,
            )
    else:
        with _sentry_event(run, error, is_final=True):
            _log(run, logging.ERROR, loggable, f"{raised}, and has failed.", *facts)
    if not again:
        claim, app = run.claim, job.client.app
        forwarded = forwarded_letters(app, claim, claim.body, claim.envelope, cause, job.keep_on_success)
        letters = [traced(each, run.trace) for each in dead_letter_jobs(app, claim, job.settings)]
        transition.follow_ups, transition.hold = (*letters, *forwarded), job.settings.hold


def asked_wait(run: RunContext, error: BaseException) -> float | None:
    try:
        return run.job.retry.asked_wait(error)
    except BaseException as trouble:
        _log_broken_function(
            run, trouble, "The `later` function of %s failed, so the attempt counts.", run.name
        )
        return None


def put_off(run: RunContext, transition: Transition, cause: Error) -> Transition:
    """Keeps the cause, so that a job which is put off again and again shows among those being retried."""
    transition.report = Report(
        replace(cause, traceback=""), transition.report.logs if transition.report else ()
    )
    told = "Job %d (%s) runs again in %.3g s, and this does not count as an attempt: %s(%r)."
    _log(run, logging.INFO, None, told, run.id, run.name, transition.delay, cause.type, cause.message)
    return transition


def log_refund(run: RunContext, error: BaseException, delay: float) -> None:
    told = (
        "Job %d (%s) raised %s(%r) because of a problem with the store. "
        "It runs again in %.3g s, and this does not count as an attempt."
    )
    cause = describe(error)
    _log(run, logging.WARNING, None, told, run.id, run.name, cause.type, cause.message, delay)


def _sentry_event(run: RunContext, error: BaseException, *, is_final: bool) -> AbstractContextManager[None]:
    if providers.sentry is None:
        return nullcontext()
    app = run.job.client.app
    scope = run.sentry_scope or providers.sentry.scope_for(app, run.claim, run.workers_context)
    return providers.sentry.failure(scope, app, run.claim, error, is_final=is_final)


def _backoff(run: RunContext) -> float:
    try:
        return run.job.retry.wait_after(run.attempt)
    except BaseException as error:
        _log_broken_function(
            run, error, "The backoff function of %s failed, so the default one is used.", run.name
        )
        return default_backoff(run.attempt)


def _log_broken_function(run: RunContext, error: BaseException, text: str, name: str) -> None:
    """For a function that the app gave to a policy, and that has raised."""
    _log(run, logging.ERROR, examine(error).loggable, text, name)


def _log(run: RunContext, level: int, error: BaseException | None, text: str, *arguments: object) -> None:
    """Logs with the error's stack. If logging raises, the job must still end."""
    if not log.isEnabledFor(level):
        return
    stack = None if error is None else (type(error), error, traceback_of(error))
    with suppress(BaseException):
        log.log(level, text, *arguments, exc_info=stack, extra=job_attributes(run.claim, run.traceparent))
