"""Rescues the jobs of dead workers: those whose heartbeat has been silent for longer than its timeout."""

import logging
import random
from contextlib import suppress
from contextvars import copy_context
from itertools import compress

from nexjob_core.errors import STORE_ERRORS, Conflict, NexJobError
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.processes import job_settings, serving_since
from nexjob_core.fleet.shared import PROCESSES, Entry
from nexjob_core.fleet.values import JobSettings, Process
from nexjob_core.jobs.dead_letter import dead_letter_jobs, forwarded_letters
from nexjob_core.policies.retry import Retry
from nexjob_core.store import Error, JobRow, Keep, Report, State, Store, Transition
from nexjob_core.support.text import counted
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.counts import count_transitions
from nexjob_core.telemetry.trace import trace_of, traced

log = logging.getLogger("nexjob")

SPREAD = 1.0
"""Seconds between the retries of jobs that may be what kills their process."""
LONGEST_SPREAD = 60.0
WORKER_LOST = "worker-lost"
"""The cause of a job that has been rescued."""


def rescue(store: Store, app: str) -> None:
    # The busy workers are read first. A worker sends a heartbeat before it claims, so a new one is never
    # missed.
    busy = store.busy_workers(app)
    processes = PROCESSES.read(store, app)
    for id, beat in list(processes.items()):
        if _silent(store, app, beat):
            with suppress(Conflict):  # it has just reported in, or another process is dismissing it too
                _dismiss(store, app, id, beat)
                del processes[id]
    for worker in busy:
        if worker not in processes:
            try:
                _rescue_jobs(store, app, worker)
            except STORE_ERRORS:
                raise
            except Exception:
                log.exception("Could not requeue the jobs of the dead worker %s. Trying again soon.", worker)


def _silent(store: Store, app: str, beat: Entry[Process]) -> bool:
    if beat.age <= beat.value.timeout:
        return False
    return store.info().now - serving_since(store, app) > beat.value.timeout


def _dismiss(store: Store, app: str, id: str, beat: Entry[Process]) -> None:
    try:
        if beat.value.session != store.session:
            store.evict(beat.value.session)
    except NexJobError as error:  # its jobs that are not locked can be rescued all the same
        log.warning("The connections of the silent process %s could not be ended: %s", id, error)
    # Only its heartbeat tells since when its bindings have stopped. But no rescue may depend on noting that.
    with suppress(NexJobError, ValueError):
        Census(store, app).record(store.info().now)
    store.put([PROCESSES.put(app, id, None, expected=beat.version)])
    log.warning("The process %s has sent no heartbeat for %.0f s, and is considered dead.", id, beat.age)


def _rescue_jobs(store: Store, app: str, worker: str) -> None:
    jobs = store.in_flight(app, worker, skip_locked=True)
    if not jobs:
        return
    declared = job_settings(store, app)
    transitions = rescue_transitions(app, worker, jobs, declared)
    for job, transition in zip(jobs, transitions, strict=True):
        if transition.to is State.FAILED and (transition.follow_ups or job.binding is not None):
            for found in store.details(app, [job.id]):
                transition.follow_ups = tuple(
                    traced(letter, trace_of(found.envelope)) for letter in transition.follow_ups
                )
                keep = declared[job.name].keep if job.name in declared else Keep.ALL
                transition.follow_ups += forwarded_letters(
                    app, job, found.body, found.envelope, _lost(worker), keep
                )
    applied = store.transition(transitions)
    count_transitions(app, compress(zip(jobs, transitions, strict=True), applied))
    providers.look()
    for job, transition in compress(zip(jobs, transitions, strict=True), applied):
        # One crash may cut a thousand attempts short, so only a job that fails for good is an event.
        if providers.sentry is not None and transition.to is State.FAILED:
            providers.sentry.stored_failure(copy_context(), app, job, _lost(worker), is_final=True)
    if rescued := sum(applied):
        log.warning("Recovered %s from the dead worker %s.", counted(rescued, "job"), worker)
        store.notify(app)


def rescue_transitions(
    app: str, worker: str, jobs: list[JobRow], declared: dict[str, JobSettings]
) -> list[Transition]:
    """Requeues each job, or fails it if it has no attempts left.

    After its first crash a job is requeued at once. After a second, or before its last attempt, the jobs come
    back one by one in a random order. So a job that kills its process does not use up the attempts of those
    that were claimed with it.
    """
    report = Report(_lost(worker))
    transitions, suspects = [], []
    for job in jobs:
        settings = declared.get(job.name) or JobSettings(job.queue, job.priority, Retry().attempts)
        transition = Transition(job.id, job.claim_token, State.ENQUEUED, job.attempt, report=report)
        if job.attempt >= settings.attempts:
            transition.to, transition.follow_ups, transition.hold = (
                State.FAILED,
                dead_letter_jobs(app, job, settings),
                settings.hold,
            )
        elif job.attempt > 1 or job.attempt + 1 == settings.attempts:
            suspects.append(transition)
        transitions.append(transition)
    random.shuffle(suspects)
    for position, transition in enumerate(suspects):
        transition.delay = position * min(SPREAD, LONGEST_SPREAD / len(suspects))
    return transitions


def _lost(worker: str) -> Error:
    message = f"The worker {worker} stopped sending heartbeats while it had this job. It may have crashed."
    return Error("WorkerLost", message, "", WORKER_LOST)
