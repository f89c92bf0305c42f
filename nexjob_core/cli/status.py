"""`nexjob status`."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import msgspec
import typer

from nexjob_core.admin import causes, health
from nexjob_core.admin.loads import loads, totals
from nexjob_core.admin.overview import Overview, overview
from nexjob_core.admin.retried import Retried, retried
from nexjob_core.admin.tenants import (
    MOST_TENANTS,
    TenantBreaker,
    permits_in_all,
    tenant_label,
    tenants_permits,
    tripped_breakers,
)
from nexjob_core.app import App
from nexjob_core.cli.alerts import MOST_OF_A_KIND, print_alerts
from nexjob_core.cli.output import console, local_time, plain, print_json, print_table, state_text
from nexjob_core.cli.target import Json, Target, load_app
from nexjob_core.errors import StoreUnavailable
from nexjob_core.store import JobCount, State, TenantCount
from nexjob_core.support.text import one_line, storable

WATCH_INTERVAL = 2.0
MOST_CAUSES = 5
MOST_EXPLAINED = 500
"""`--json` lists every alert, and each that is explained takes a query."""


class Tenants(msgspec.Struct):
    largest: list[TenantCount]
    breakers: dict[str, list[TenantBreaker]]
    throttles: dict[str, int]


def status(
    target: Target = None,
    json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Refresh every two seconds, until Ctrl-C.")
    ] = False,
) -> None:
    """Show the queues, bindings, workers, the most common failures, and the alerts."""
    app = load_app(target)
    reader = health.Reader(
        app.lazy_store, app.name, app.declared, explained=MOST_EXPLAINED if json else MOST_OF_A_KIND
    )
    if not watch:
        _show(app, reader, json, watching=False)
        return
    with suppress(KeyboardInterrupt):
        while True:
            try:
                _show(app, reader, json, watching=True)
            except StoreUnavailable as error:
                print(f"{local_time(time.time())} {plain(one_line(error))}", file=sys.stderr)
            sys.stdout.flush()
            time.sleep(WATCH_INTERVAL)


def _show(app: App, reader: health.Reader, json: bool, *, watching: bool) -> None:
    job_counts = app.store.job_counts(app.name)
    found = overview(
        app.store, app.name, {name: each.settings for name, each in app.bindings.items()}, job_counts
    )
    tenants = Tenants(
        app.store.tenant_counts(app.name, MOST_TENANTS),
        tripped_breakers(app.store, app.name, app.store.info().now),
        tenants_permits(app.store, app.name),
    )
    alerts = health.check(reader, job_counts, found)
    retries = retried(app.store, app.name)
    if json:
        fields = msgspec.structs.asdict(found) | {"tenants": tenants, "alerts": alerts, "retried": retries}
        print(msgspec.json.encode(fields).decode()) if watching else print_json(fields)
        return
    # All is read before the screen is cleared, so that it does not flicker.
    queues, failures = _queue_rows(app, found, job_counts), _failure_rows(app)
    if watching:
        console().clear()
        console().print(f"\n{app.name} at {local_time(time.time())}\n", style="bold")
    print_table(["queue", *State, "a minute"], queues)
    if failures:
        print()
        print_table(["cause", "jobs", "failed", "retrying", "error"], failures)
    _print_retries(retries)
    _print_tenants(tenants)
    _print_the_rest(found, tenants)
    print()
    print_alerts(alerts) if alerts else print("Nothing needs attention.")


def _queue_rows(app: App, found: Overview, job_counts: list[JobCount]) -> list[list[object]]:
    by_queue = totals(loads(app.store, app.name, job_counts, app.store.info().now), "queue")
    return [
        [queue.name, *queue.jobs.values(), round(60 * by_queue[queue.name].rate)] for queue in found.queues
    ]


def _failure_rows(app: App) -> list[list[object]]:
    rows: list[list[object]] = []
    for group in causes.groups(app.store.job_counts(app.name, by_cause=True))[:MOST_CAUSES]:
        example = causes.example(app.store, app.name, group)
        error = " ".join(f"{example.title}: {example.error.message}".split()) if example else ""
        names = storable(", ".join(group.names), 60)
        rows.append([group.cause, names, group.failed, group.retrying, storable(error, 100)])
    return rows


def _print_retries(retries: list[Retried]) -> None:
    if retries:
        print()
        print_table(
            ["retried", "error", "to run", "retrying", "succeeded", "failed again", "gone"],
            ([each.cause, each.error, *each.jobs.values()] for each in retries[:MOST_CAUSES]),
        )


def _print_tenants(tenants: Tenants) -> None:
    if tenants.largest:
        print()
        print_table(["tenant", "unfinished"], ([tenant_label(t.tenant), t.count] for t in tenants.largest))
    if any(tenants.breakers.values()):
        print()
        print_table(
            ["tenant", "queue", "breaker"],
            (
                [tenant_label(breaker.tenant), queue, breaker.stage]
                for queue, breakers in tenants.breakers.items()
                for breaker in breakers[:MOST_TENANTS]
            ),
        )


def _print_the_rest(found: Overview, tenants: Tenants) -> None:
    if found.bindings:
        has_skipped = any(b.skipped for b in found.bindings)
        print()
        print_table(
            ["binding", "jobs", "state", "triggers", "lag", "a minute", *["skipped"] * has_skipped],
            (
                [b.name, ", ".join(b.jobs), state_text(b.state), b.triggers, b.lag, round(60 * b.rate)]
                + [b.skipped] * has_skipped
                for b in found.bindings
            ),
        )
    if permits := permits_in_all(found.throttles, tenants.throttles):
        print()
        print_table(
            ["throttle", "permits in use"],
            ([name + " (per tenant)" * (name in tenants.throttles), n] for name, n in permits.items()),
        )
    if found.removed:
        print()
        print_table(["removed from the code", "kind"], ([each.name, each.kind] for each in found.removed))
    if found.workers:
        print()
        print_table(
            ["worker", "queues", "running", "slots", "seen"],
            (
                [
                    worker.id,
                    ", ".join(worker.queues or ["all"]),
                    worker.running,
                    worker.concurrency,
                    state_text("silent") if worker.silent else f"{worker.seen_seconds_ago:.0f} s ago",
                ]
                for worker in found.workers
            ),
        )
