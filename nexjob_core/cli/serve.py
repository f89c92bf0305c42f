"""`nexjob run`, `trigger` and `worker`."""

from collections.abc import Callable
from typing import Annotated

import typer

from nexjob_core.app import App
from nexjob_core.cli.logs import Format, Level, configure_logging
from nexjob_core.cli.reload import run_reloading
from nexjob_core.cli.serving import Serving, Workers, serve
from nexjob_core.cli.target import Target, load_apps

Queues = Annotated[
    list[str] | None, typer.Option(show_default="all", help="The queues to serve, separated by commas.")
]
Only = Annotated[list[str] | None, typer.Option(help="Run only this binding. May be repeated.")]
Concurrency = Annotated[int, typer.Option(min=1, help="How many jobs each process runs at once.")]
Processes = Annotated[int, typer.Option(min=1, help="How many worker processes to keep running.")]
DrainFlag = Annotated[bool, typer.Option("--drain", help="Show progress, and exit once caught up.")]
LogLevel = Annotated[
    Level, typer.Option(envvar="NEXJOB_LOG_LEVEL", case_sensitive=False, help="How much to log.")
]
LogFormat = Annotated[
    Format,
    typer.Option(envvar="NEXJOB_LOG_FORMAT", case_sensitive=False, help="json writes one object per line."),
]
Monitor = Annotated[
    str | None,
    typer.Option(
        envvar="NEXJOB_MONITOR", metavar="[HOST:]PORT", help="Serve /healthz, /readyz and /metrics."
    ),
]
DashboardFlag = Annotated[
    bool, typer.Option("--dashboard", help="Also serve the dashboard. See NEXJOB_DASHBOARD_*.")
]
Reload = Annotated[bool, typer.Option("--reload", help="Restart when the code changes. For development.")]
Supervised = Annotated[bool, typer.Option("--supervised", hidden=True)]


def run(
    target: Target = None,
    only: Only = None,
    queues: Queues = None,
    concurrency: Concurrency = 32,
    processes: Processes = 1,
    dashboard: DashboardFlag = False,
    drain: DrainFlag = False,
    reload: Reload = False,
    monitor: Monitor = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
    supervised: Supervised = False,
) -> None:
    """Run the triggers and the workers."""
    workers = Workers(_names(queues), concurrency, processes)
    options = Serving(target, True, workers, drain, monitor, log_level, log_format, supervised, dashboard)
    _serve(lambda: load_apps(target, code=True, brokers=True, only=only or ()), options, reload)


def trigger(
    target: Target = None,
    only: Only = None,
    drain: DrainFlag = False,
    reload: Reload = False,
    monitor: Monitor = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
    supervised: Supervised = False,
) -> None:
    """Run the triggers only. Given a bindings file, this needs none of the jobs' code."""
    options = Serving(target, True, None, drain, monitor, log_level, log_format, supervised)
    _serve(lambda: load_apps(target, brokers=True, only=only or ()), options, reload)


def worker(
    target: Target = None,
    queues: Queues = None,
    concurrency: Concurrency = 32,
    processes: Processes = 1,
    dashboard: DashboardFlag = False,
    drain: DrainFlag = False,
    reload: Reload = False,
    monitor: Monitor = None,
    log_level: LogLevel = Level.INFO,
    log_format: LogFormat = Format.TEXT,
    supervised: Supervised = False,
    report_to: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the workers only."""
    workers = Workers(_names(queues), concurrency, processes)
    options = Serving(
        target, False, workers, drain, monitor, log_level, log_format, supervised, dashboard, report_to
    )
    _serve(lambda: load_apps(target, code=True)[:1], options, reload)


def _names(options: list[str] | None) -> list[str] | None:
    return [name.strip() for option in options for name in option.split(",")] if options else None


def _serve(load: Callable[[], list[App]], options: Serving, reload: bool) -> None:
    if reload and options.target:
        configure_logging(options.log_level, options.log_format)
        raise typer.Exit(0 if run_reloading(options.target) else 1)
    raise typer.Exit(serve(load(), options))
