"""Runs `process=True` jobs in child processes, which have their own GIL and can be killed."""

import asyncio
import inspect
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, cast

import msgspec
from msgspec import Struct

from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.jobs.bound_views import Exported
from nexjob_core.jobs.context import current_trace
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import Claim, State, Transition
from nexjob_core.support.signals import on_stop_signals
from nexjob_core.support.text import one_line
from nexjob_core.telemetry import providers, sdk
from nexjob_core.telemetry.logs import JsonFormatter, TextFormatter, log_as_json
from nexjob_core.telemetry.trace import Trace
from nexjob_core.worker.handler_checks import leave_if_forked, refuse_generator, see_through
from nexjob_core.worker.log_capture import capture_job_logs
from nexjob_core.worker.refunds import Refunds
from nexjob_core.worker.run import Run, RunEnvironment

if TYPE_CHECKING:
    from nexjob_core.telemetry.spans import Tracer


class _Task(Struct):
    outline: str
    claim: Claim
    trace: Trace | None
    """That of the attempt's span. The worker keeps the span itself, since the child may be killed."""
    bindings: list[Exported]


class _ChildSettings(Struct):
    """What a child process needs in order to set itself up as the worker's process is."""

    app: AppSettings
    reimport: Callable[[str], Declarations | None]
    log_level: int
    logs_json: bool
    exports_traces: bool


class _Noted(Struct, tag=True):
    progress: bytes


class _Ended(Struct, tag=True):
    transition: Transition
    dependency_failed: bool | None
    has_sentry: bool


class _Refused(Struct, tag=True):
    reason: str


class _IsolatedRun(Run):
    worker_span: Trace | None = None

    @property
    def trace(self) -> Trace | None:
        return self.worker_span or super().trace

    def begin_span(self, tracer: "Tracer") -> None:
        self._body = self.claim.body
        self.open_envelope()
        if trace := self.trace:
            tracer.enter(trace)

    def _onward_trace(self) -> Trace | None:
        return current_trace() or self.trace


FLUSH_SECONDS = 2.0

_encode = msgspec.msgpack.encode
_read_reply = msgspec.msgpack.Decoder(_Noted | _Ended | _Refused).decode


class Processes:
    """Each child runs one job at a time, watched by a thread of the worker, and is kept for the next."""

    def __init__(self, settings: AppSettings, declared: Declarations) -> None:
        self._settings = settings
        self._declared = declared
        self._idle: deque[_Child] = deque()

    def run(self, run: Run) -> Transition:
        if providers.tracer is not None:
            run.begin_span(providers.tracer)
        child = None
        try:
            child = self._reuse() or _Child(self._settings, self._declared)
            if transition := child.run(run):
                self._idle.append(child)
                return transition
            child.kill()
            run.saw_stop = True
            return run.outcome(None)
        except (EOFError, OSError) as error:
            cause = f"ended with status {child.kill()}" if child else f"could not start: {error}"
            return run.outcome(NexJobError(f"The job's process {cause}."))

    def close(self) -> None:
        children, deadline = list(iter(self._reuse, None)), time.monotonic() + FLUSH_SECONDS
        for child in children:
            child.dismiss()
        for child in children:
            child.kill(after=max(deadline - time.monotonic(), 0))

    def _reuse(self) -> "_Child | None":
        try:
            while not (child := self._idle.pop()).is_alive():
                child.kill()
        except IndexError:
            return None
        return child


class _Child:
    def __init__(self, app: AppSettings, declared: Declarations) -> None:
        self._declared = declared
        spawn = multiprocessing.get_context("spawn")  # a fork would copy locks that other threads hold
        self._pipe, theirs = spawn.Pipe()
        root = logging.getLogger()
        logs_json = any(isinstance(handler.formatter, JsonFormatter) for handler in root.handlers)
        settings = _ChildSettings(app, declared.reimport, root.level, logs_json, sdk.exports_traces)
        self._process = spawn.Process(target=_serve, args=[theirs, settings])
        with theirs:
            self._process.start()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def run(self, run: Run) -> Transition | None:
        """None if the run is interrupted first."""
        trace, bindings = run.span.trace if run.span else None, run.job.signature.bound_views.export()
        task = _Task(_outline(self._declared, run.claim), run.claim, trace, bindings)
        self._pipe.send_bytes(_encode(task))
        while run.stop is None:
            if self._pipe.poll(0.05):
                reply = _read_reply(self._pipe.recv_bytes())
                if isinstance(reply, _Ended):
                    run.dependency_failed = reply.dependency_failed
                    run.end_span(reply.transition)
                    if not reply.has_sentry:
                        _tell_sentry(run, reply.transition)
                    return reply.transition
                if isinstance(reply, _Refused):
                    return run.outcome(ConfigError(reply.reason))
                run.replace_notes(reply.progress)
            elif not self.is_alive() and not self._pipe.poll():
                raise EOFError  # the pipe stays open for as long as a process that the job forked is alive
        return None

    def dismiss(self) -> None:
        """Tells the child to export its spans and exit."""
        self._pipe.close()

    def kill(self, after: float = 0) -> int | None:
        """Ends its process group, and so whatever its jobs have started."""
        self._process.join(after)
        self._process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(cast(int, self._process.pid), signal.SIGKILL)
        self._process.join()
        self._pipe.close()
        return self._process.exitcode


def _tell_sentry(run: Run, transition: Transition) -> None:
    """A child has no Sentry of its own if the program sets it up in a lifespan or a `main`."""
    error = transition.report and transition.report.error
    # A job that is put off keeps its error too, but gets its attempt back.
    if providers.sentry is not None and error and transition.attempt == run.attempt:
        is_final = transition.to is State.FAILED
        providers.sentry.stored_failure(
            run.workers_context, run.job.client.app, run.claim, error, is_final=is_final
        )


def _serve(pipe: Connection, settings: _ChildSettings) -> None:
    os.setsid()
    # The worker decides what a signal means for a job, even if a service manager sends us one too.
    on_stop_signals(lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    capture_job_logs()
    with suppress(EOFError, ConnectionError):
        _run_tasks(pipe, settings)
    sdk.flush(FLUSH_SECONDS)
    _end_group()  # the worker may have died, and then nobody else will


def _run_tasks(pipe: Connection, settings: _ChildSettings) -> None:
    sending = threading.Lock()

    def send(reply: _Noted | _Ended | _Refused) -> None:
        with sending:
            pipe.send_bytes(_encode(reply))

    refunds = Refunds()
    while True:
        task = msgspec.msgpack.decode(pipe.recv_bytes(), type=_Task)
        try:
            declared = _declared_again(settings, task)
        except Exception as error:
            send(_Refused(one_line(error)))
            continue
        _set_up_telemetry(settings)
        environment = RunEnvironment(
            settings.app, declared, lambda run: send(_Noted(run.notes_to_save())), refunds=refunds
        )
        run = _IsolatedRun(task.claim, declared.jobs[task.claim.name], environment)
        run.worker_span = task.trace
        send(_Ended(Context().run(_attempt, run), run.dependency_failed, providers.sentry is not None))


def _set_up_telemetry(settings: _ChildSettings) -> None:
    """Called after the app's modules have been imported, so that their own set-up takes precedence."""
    console = logging.StreamHandler()
    console.setFormatter(TextFormatter())
    logging.basicConfig(level=settings.log_level, handlers=[console])
    if settings.logs_json:
        log_as_json()
    if settings.exports_traces:
        sdk.export_traces(settings.app.app)
    providers.look()


def _outline(declared: Declarations, claim: Claim) -> str:
    """The declarations that affect an attempt's outcome. The child must find the same as the worker has."""
    dead_letter = declared.jobs[claim.name].settings.dead_letter
    return repr((dead_letter, len(declared.middlewares), claim.queue in declared.breakers))


def _declared_again(settings: _ChildSettings, task: _Task) -> Declarations:
    declared = settings.reimport(task.claim.name)
    if declared is None or _outline(declared, task.claim) != task.outline:
        raise ConfigError(
            "With process=True, the job and its dead-letter handler, middleware and breaker must all be "
            "declared when their modules are imported."
        )
    declared.jobs[task.claim.name].signature.bound_views.adopt(task.bindings)
    return declared


def _attempt(run: Run) -> Transition:
    async def finish(begun: Awaitable[Any]) -> object:
        return await see_through(run.name, await begun)

    pid = os.getpid()
    try:
        if inspect.isawaitable(result := run.call()):
            result = asyncio.run(finish(result))
        refuse_generator(run.name, result)
        run.returned(result)
    except BaseException as error:
        leave_if_forked(pid, error)
        return run.outcome(error)
    leave_if_forked(pid, None)
    return run.outcome(None)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        _end_group()


def _end_group() -> None:
    """Ends this process and whatever its jobs have started."""
    os.killpg(0, signal.SIGKILL)
