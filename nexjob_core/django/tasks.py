"""A back end for Django's Tasks API.

A task in an installed app's `tasks` or `jobs` module is a job of its own name. A worker cannot know of any
other before it is called, so those share one job, which imports each by its path.
"""

import inspect
import secrets
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, cast

import msgspec
from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import connections
from django.utils import timezone
from django.utils.module_loading import autodiscover_modules
from msgspec.structs import replace

from nexjob_core.django.client import DjangoClient
from nexjob_core.django.config import project_app
from nexjob_core.django.task_results import TaskCall, as_json, call_in, stored_result, task_error, update
from nexjob_core.django.tasks_api import BaseTaskBackend, api, base, exceptions, signals
from nexjob_core.errors import ConfigError
from nexjob_core.jobs.context import current_job
from nexjob_core.jobs.django_commits import in_transaction, release_held_calls
from nexjob_core.jobs.job import Job
from nexjob_core.jobs.outbox import staged_prefix
from nexjob_core.maintenance.unstage import unstage
from nexjob_core.policies.retention import Retention
from nexjob_core.policies.retry import Retry
from nexjob_core.store import NewJob, Where, sql_store
from nexjob_core.store.sql_protocol import is_sql
from nexjob_core.support import validation
from nexjob_core.worker.error_reports import describe
from nexjob_core.worker.run import Run

_OPTIONS = frozenset({"retry", "timeout", "throttle", "retention"})
_DEFAULTS = {
    # Django does not ask that a task be safe to repeat.
    "retry": Retry(attempts=1),
    "retention": Retention(purge_on_success=False, trim_payload_on_success=False),
}
_WORKER = socket.gethostname()
_jobs: dict[tuple[str, str | None], Job[[TaskCall], Any]] = {}
"""By the back end's alias and the task's path, which is None for the shared job."""


class NexJobBackend(BaseTaskBackend):
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        if (job := _jobs.get((self.alias, task.module_path)) or _jobs.get((self.alias, None))) is None:
            raise ConfigError(
                f"TASKS[{self.alias!r}] was not set up when Django started. Add nexjob_core.django to "
                "INSTALLED_APPS, and name NexJobBackend in TASKS in your settings file."
            )
        run_at = task.run_after
        if run_at is not None and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at, timezone.get_default_timezone())
        call = TaskCall(
            secrets.token_hex(16),
            task.module_path,
            as_json(args),
            as_json(kwargs),
            self.alias,
            task.queue_name,
            int(task.priority),
            time.time(),
            run_at and run_at.timestamp(),
        )
        job.using(queue=call.queue_name, priority=call.priority, run_at=run_at, tags=[call.id]).enqueue(call)
        for connection in _client().open_connections():
            if connection.in_atomic_block:
                connection.on_commit(_Uncommitted(call))
        result = call.result(task)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        id = str(result_id)
        if id.isascii() and id.isalnum() and len(id) <= 64:
            release_held_calls()
            # A call moves from the outbox to the jobs at any moment, so those are read before and after.
            if result := _stored(id) or _uncommitted(id) or _staged(id) or _stored(id):
                return result
        raise exceptions.TaskResultDoesNotExist(result_id)


def declare_tasks() -> None:
    autodiscover_modules("tasks")
    modules = (f"{config.name}.{name}" for config in apps.get_app_configs() for name in ("jobs", "tasks"))
    members = (each for name in modules if name in sys.modules for each in vars(sys.modules[name]).values())
    found = {each.module_path: each for each in members if issubclass(type(each), base.Task)}
    for backend in api.task_backends.all():
        if isinstance(backend, NexJobBackend):
            validation.keywords(backend.options, _OPTIONS, f"TASKS[{backend.alias!r}]['OPTIONS']")
            _declare(backend, None, _run)
            for path, task in found.items():
                if task.backend == backend.alias:
                    _declare(backend, path, _arun if inspect.iscoroutinefunction(task.func) else _run)


def _declare(backend: NexJobBackend, path: str | None, handler: Callable[[TaskCall], Any]) -> None:
    name, options = path or f"django.tasks.{backend.alias}", _DEFAULTS | backend.options
    _jobs[backend.alias, path] = project_app().job(name=name, keep_result=True, **options)(handler)


def _run(call: TaskCall) -> Any:
    result, args = _begin(call)
    try:
        value = as_json(result.task.call(*args, **result.kwargs))
    except BaseException as error:
        _fail(result, error)
        raise
    return _succeed(result, value)


async def _arun(call: TaskCall) -> Any:
    """Signals are sent from a thread, since their receivers may use the ORM."""
    result, args = await sync_to_async(_begin)(call)
    try:
        value = as_json(await result.task.acall(*args, **result.kwargs))
    except Exception as error:
        await sync_to_async(_fail)(result, error)
        raise
    return await sync_to_async(_succeed)(result, value)


def _begin(call: TaskCall) -> tuple[Any, list[Any]]:
    """The running task's result, and its positional arguments."""
    run = cast(Run, current_job())
    run.notes = replace(run.notes, starts=max(run.notes.starts + 1, run.attempt))
    now, workers = timezone.now(), [_WORKER] * run.notes.starts
    result = call.result(
        status=api.TaskResultStatus.RUNNING, started_at=now, last_attempted_at=now, worker_ids=workers
    )
    _send(signals.task_started, result)
    context = [api.TaskContext(task_result=result)] if result.task.takes_context else []
    return result, [*context, *result.args]


def _succeed(result: Any, value: Any) -> Any:
    update(result, status=api.TaskResultStatus.SUCCESSFUL, finished_at=timezone.now(), _return_value=value)
    _send(signals.task_finished, result)
    return value


def _fail(result: Any, error: BaseException) -> None:
    """A task that is to run again has not finished."""
    run = cast(Run, current_job())
    if run.job.retry.asked_wait(error) is None and not Retry.allows(run.job.retry, run.attempt, error):
        errors = [task_error(describe(error))]
        update(result, status=api.TaskResultStatus.FAILED, finished_at=timezone.now(), errors=errors)
        _send(signals.task_finished, result)


def _send(signal: Any, result: Any) -> None:
    """A receiver's error is logged, and does not change how the task ends."""
    signal.send_robust(type(result.task.get_backend()), task_result=result)


class _Uncommitted:
    """As an `on_commit` callback, it is there for just as long as its call is in an open transaction."""

    def __init__(self, call: TaskCall) -> None:
        self.call = call

    def __call__(self) -> None:
        pass


def _client() -> DjangoClient:
    return cast(DjangoClient, project_app().client)


def _stored(id: str) -> Any:
    app = project_app()
    jobs = app.store.find(Where(app=app.name, tag=id), limit=1, newest_first=True)  # a replay has the tag too
    for details in app.store.details(app.name, [job.id for job in jobs]) if jobs else ():
        if (call := call_in(details.body)) and call.id == id:
            return stored_result(call, details)
    return None


def _uncommitted(id: str) -> Any:
    for connection in _client().open_connections():
        for _, callback, _ in connection.run_on_commit:
            if isinstance(callback, _Uncommitted) and callback.call.id == id:
                return callback.call.result()
    return None


def _staged(id: str) -> Any:
    """Emptying the outbox saves searching it each time, while no worker is running."""
    app, connection = project_app(), connections[_client().alias]
    if not is_sql(app.store):
        return None
    if connection.vendor != "sqlite" or not in_transaction(connection):  # which has the only write lock
        while unstage(app.store, app.name):
            pass
        return None
    for staged in sql_store(app.store, "").staged(staged_prefix(app.name), 2**31, sys.maxsize):
        if id.encode() in staged.value:
            call = call_in(msgspec.msgpack.decode(staged.value, type=NewJob).body)
            if call and call.id == id:
                return call.result()
    return None
