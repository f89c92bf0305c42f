"""The life of a process that serves: starting, waiting, and shutting down."""

import gc
import logging
import os
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from nexjob_core.app import App
from nexjob_core.app.runtime import Runtime
from nexjob_core.cli import dashboard
from nexjob_core.cli.children import Children
from nexjob_core.cli.console import Console
from nexjob_core.cli.drain import Drain
from nexjob_core.cli.health import HealthProbe
from nexjob_core.cli.logs import Format, Level, configure_logging
from nexjob_core.cli.signals import StopRequest
from nexjob_core.errors import ConfigError, StoreUnavailable
from nexjob_core.fleet.values import WorkerState
from nexjob_core.support.text import counted, did_you_mean
from nexjob_core.telemetry import sdk

log = logging.getLogger("nexjob")

FLUSH_SECONDS = 3.0


@dataclass(frozen=True)
class Workers:
    queues: list[str] | None
    concurrency: int
    processes: int


@dataclass(frozen=True)
class Serving:
    target: str | None
    triggers: bool
    workers: Workers | None
    drain: bool
    monitor: str | None
    log_level: Level
    log_format: Format
    supervised: bool
    dashboard: bool = False
    report_to: int | None = None
    """The pipe that a worker of `--processes` writes its health to."""


def serve(apps: list[App], options: Serving) -> int:
    """Returns the exit status. The first app is the target's own; its file binds for the others."""
    configure_logging(options.log_level, options.log_format)
    _check(apps, options.workers)
    with dashboard.serving(apps) if options.dashboard else nullcontext():
        status = _run(apps, options)
    for app in apps:
        app.close()
    return status


def _run(apps: list[App], options: Serving) -> int:
    app, workers = apps[0], options.workers
    own = app.running(
        triggers=options.triggers,
        workers=workers is not None and workers.processes == 1,
        queues=workers.queues if workers else None,
        concurrency=workers.concurrency if workers else 1,
    )
    runtimes = [own, *(other.running(workers=False) for other in apps[1:] if other.bindings)]
    stop = StopRequest(own.hurry)
    if options.supervised:
        stop.also_when_input_ends()
    children = _children(app, options)
    _monitor(app, runtimes, children, options)
    served = WorkerState(tuple(app.jobs), own.queues, 0).serves if workers else None
    drain = Drain(app, runtimes, served) if options.drain else None
    if drain:
        with suppress(StoreUnavailable):
            drain.note_start()
    _start(app, runtimes, children, stop)
    _announce(app, runtimes, workers)
    drained = False
    try:
        with drain or nullcontext():
            while not stop.wait(0.2 if drain else 1) and not (drained := bool(drain and drain.done())):
                if own.fatal:
                    own.hurry.set()  # no result can be written
                    break
                children.replace_dead()
    finally:
        status = 0 if _stop(runtimes, children) else 1
        sdk.flush(FLUSH_SECONDS)
    if own.fatal:
        log.error("%s", own.fatal)
        status = 1
    if drain and drained:
        if options.log_format is Format.JSON:
            log.info("%s", drain.summary())
        else:
            print(drain.summary(), file=sys.stderr)
    if own.interrupted:
        _exit_hard(status)
    return status


def _monitor(app: App, runtimes: list[Runtime], children: Children, options: Serving) -> None:
    if options.report_to is not None:
        HealthProbe(runtimes).report_to(options.report_to)
    elif options.monitor:
        from nexjob_core.cli.monitor import Monitor

        probe = HealthProbe(runtimes)
        Monitor(options.monitor, app.lazy_store, lambda: [probe.take(), *children.health()])


def _start(app: App, runtimes: list[Runtime], children: Children, stop: StopRequest) -> None:
    for runtime in runtimes:
        runtime.prepare()
    # This comes after `prepare`, so that providers set by the app's module or its lifespan take precedence.
    sdk.export_traces(app.name)
    sdk.export_metrics(app.name)
    stop.arm()
    gc.freeze()  # what has been imported stays, and each full collection would walk it all again
    gc.set_threshold(20_000)  # or it would collect several times in each claim's worth of jobs
    children.start()
    for runtime in runtimes:
        runtime.start()


def _stop(runtimes: list[Runtime], children: Children) -> bool:
    own, *others = runtimes
    children.ask_to_stop()
    for runtime in runtimes:
        runtime.hurry = own.hurry
        runtime.stop_taking()
    log.info("Stopping.")
    # The app's own runtime stops last, since it requeues the jobs whose threads run until the process ends.
    clean = [*(other.stop() for other in others), own.stop(exiting=True), children.wait(own.hurry)]
    return all(clean)


def _check(apps: list[App], workers: Workers | None) -> None:
    app = apps[0]
    if workers is None and not any(each.bindings for each in apps):
        raise ConfigError(f"{app.name} has no binding to run. Declare one with app.bind or [[bindings]].")
    if workers is not None and not app.jobs:
        raise ConfigError(f"{app.name} has no job to run. Import the modules that declare them.")
    if workers is not None and workers.processes > 1 and not app.opener.unchecked().durable:
        raise ConfigError("Processes cannot share memory://. Use sqlite:///jobs.db or PostgreSQL.")


def _children(app: App, options: Serving) -> Children:
    workers = options.workers
    if workers is None or workers.processes == 1:
        return Children(0, [])
    arguments = [f"--log-level={options.log_level}", f"--log-format={options.log_format}"]
    arguments += [f"--concurrency={workers.concurrency}", *(f"--queues={q}" for q in workers.queues or ())]
    silence = app.settings.heartbeat_timeout if options.monitor else None
    return Children(workers.processes, [*arguments, "--", str(options.target)], silence)


def _announce(app: App, runtimes: list[Runtime], workers: Workers | None) -> None:
    bindings = sum(len(runtime.intakes) for runtime in runtimes)
    parts = [counted(bindings, "binding")] if bindings else []
    if workers is not None:
        jobs = counted(sum(not job.is_built_in for job in set(app.jobs.values())), "job")
        parts.append(f"{jobs}, {workers.concurrency * workers.processes} at once")
    log.info("Running %s: %s.", app.name, "; ".join(parts))
    declared = app.declared_queues
    for queue in set(runtimes[0].queues or ()) - declared:
        log.warning("No job or binding names the queue %r. %s", queue, did_you_mean(queue, declared))


def _exit_hard(code: int) -> None:
    """Exits at once, since a handler's thread may still be running a job that has been requeued."""
    with suppress(OSError):
        for handler in logging.getLogger().handlers:
            if isinstance(handler, Console):
                handler.flush()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
