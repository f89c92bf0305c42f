"""`nexjob doctor`."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import typer

from nexjob_core.admin import health
from nexjob_core.admin.health import Severity
from nexjob_core.app import App
from nexjob_core.brokers.connector import Connector
from nexjob_core.cli.alerts import MOST_OF_A_KIND, print_alerts, print_marked
from nexjob_core.cli.target import Target, load_apps
from nexjob_core.errors import ConfigError, NexJobError, OutdatedSchema, SchemaError
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import JOBS
from nexjob_core.intake.binding import Binding
from nexjob_core.store import Put, Store, open_store, sql_store
from nexjob_core.support.text import counted, did_you_mean, one_line

TRIAL_BYTES = 256 * 1024

Check = tuple[str, Callable[[], str]]


def doctor(
    target: Target = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Also read the whole of a SQL store, and check its consistency.")
    ] = False,
    setup_only: Annotated[
        bool, typer.Option("--setup-only", help="Check only the setup, and leave out the alerts.")
    ] = False,
) -> None:
    """Check the store, the brokers, the job names and whether work is flowing. It consumes nothing."""
    apps = load_apps(target, code=None, brokers=True)
    found = Counter([_show("store", *_outcome(partial(_check_store, apps)))])
    store = _ready_store(apps[0])
    checks = list(_checks(apps, store or _empty_store()))
    if verify:
        checks.insert(0, ("invariants", partial(_verify, apps[0])))
    # Together, because each broker that is down takes its whole timeout.
    with ThreadPoolExecutor(16) as pool:
        outcomes = pool.map(_outcome, [check for _, check in checks])
        found.update(_show(what, *outcome) for (what, _), outcome in zip(checks, outcomes, strict=True))
    if store is not None:
        for app in apps:
            alerts = _try_a_write(store, app) if app is apps[0] else []
            reader = health.Reader(store, app.name, app.declared, explained=MOST_OF_A_KIND)
            alerts += [] if setup_only else health.check(reader)
            print_alerts(alerts, "" if app is apps[0] else f"{app.name}: ")
            found.update(alert.severity for alert in alerts)
    print(_summary(found, "The set-up is sound." if setup_only or not store else "All is well."))
    raise typer.Exit(1 if found[Severity.CRITICAL] else 0)


def _summary(found: Counter[Severity | None], otherwise: str) -> str:
    nouns = {Severity.CRITICAL: "problem", Severity.WARNING: "warning", Severity.NOTICE: "notice"}
    counts = [counted(found[severity], noun) for severity, noun in nouns.items() if found[severity]]
    return f"Found {', '.join(counts)}." if counts else otherwise


def _try_a_write(store: Store, app: App) -> list[health.Alert]:
    """It is an enqueue, which a full Redis refuses, and too large to fit into a page that is in use."""
    key = f"{app.name}/doctor/"
    try:
        try:
            store.enqueue([], [Put(key, os.urandom(TRIAL_BYTES))])
        finally:  # a write that raised may have committed
            store.put([Put(key, None)])
    except NexJobError as error:
        return health.Onsets().date(
            [health.unwritable("The store refuses writes", one_line(error))], time.time()
        )
    return []


def _checks(apps: list[App], store: Store) -> Iterator[Check]:
    connectors: dict[str, Connector] = {name: each for app in apps for name, each in app.connectors.items()}
    for name, connector in connectors.items():
        yield f"connector {name}", connector.check
    for app in apps:
        prefix = "" if app is apps[0] else f"{app.name}'s "
        for binding in app.bindings.values():
            yield f"{prefix}binding {binding.name}", partial(_check_binding, binding, store)
        for job in dict.fromkeys(
            each.job for binding in app.bindings.values() for each in binding.targets if each.to is None
        ):
            yield f"{prefix}job {job}", partial(_check_job, app, job, store)


def _check_store(apps: list[App]) -> str:
    opener = apps[0].opener
    store = opener.unchecked()
    if not store.durable and any(app.bindings for app in apps):
        raise ConfigError("A trigger cannot use memory://. Use sqlite:///jobs.db or PostgreSQL.")
    try:
        store.migrate(apply=False)
    except OutdatedSchema:
        if not opener.migrates:
            raise
        return "it answers, and its schema will be made at the first start"
    return "it answers, and its schema is up to date"


def _verify(app: App) -> str:
    store = sql_store(app.opener.unchecked(), "--verify")
    store.migrate(apply=False)
    if problems := store.verify():
        raise SchemaError(" ".join(problems))
    return "they all hold"


def _ready_store(app: App) -> Store | None:
    """None if the store's own check has failed, or its schema is yet to be made."""
    try:
        store = app.opener.unchecked()
        store.migrate(apply=False)
    except NexJobError:
        return None
    return store


def _empty_store() -> Store:
    """It lets the brokers be checked even when the app's store is not ready."""
    store = open_store("memory://")
    store.migrate()
    return store


def _check_binding(binding: Binding, store: Store) -> str:
    return binding.trigger.check(binding.context(store))


def _check_job(app: App, name: str, store: Store) -> str:
    workers = [process.worker for process in live_processes(store, app.name).values() if process.worker]
    declared = {*app.jobs, *JOBS.read(store, app.name)}
    if name not in declared:
        hint = did_you_mean(name, declared) if declared else "Start one, or name its module in the file."
        raise ConfigError(f"No worker of {app.name} has ever declared it, so its jobs would wait. {hint}")
    return f"declared; {counted(sum(name in worker.jobs for worker in workers), 'live worker')}"


def _outcome(check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, check()
    except NexJobError as error:
        return False, one_line(error)


def _show(what: str, passed: bool, text: str) -> Severity | None:
    print_marked(severity := None if passed else Severity.CRITICAL, f"{what}: {text}")
    return severity
