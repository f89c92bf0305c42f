"""Queues, bindings, throttles, workers and schedules."""

from functools import partial

from starlette.responses import Response

from nexjob_core.admin.loads import Load, totals
from nexjob_core.admin.tenants import permits_in_all, tenant_label, tenants_permits
from nexjob_core.dashboard.request import PageRequest
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.shared import (
    BREAKER_SETTINGS,
    PAUSED_SCHEDULES,
    PROCESSES,
    SCHEDULE_SETTINGS,
    THROTTLE_SETTINGS,
    WIRINGS,
)
from nexjob_core.fleet.values import Kind
from nexjob_core.policies.cron import Cron


def queues(request: PageRequest) -> Response:
    store, app, wanted = request.store, request.app, request.get("q").casefold()
    found, breakers = request.readings.overview(), BREAKER_SETTINGS.values(store, app)
    removed = {each.name for each in found.removed if each.kind is Kind.BREAKER}
    shown = request.slice([queue for queue in found.queues if wanted in queue.name.casefold()])
    is_per_tenant = any(breaker.per_tenant for breaker in breakers.values())
    tripped = request.readings.tenant_breakers(request.now) if is_per_tenant else {}
    wanted_tenant = request.get("tenant").casefold()
    return request.render(
        "queues",
        queues=shown,
        tenants=request.readings.largest_tenants(),
        held_back={queue: len(each) for queue, each in tripped.items()},
        tenant_breakers=[
            (queue.name, breaker)
            for queue in shown.rows
            for breaker in tripped.get(queue.name, ())
            if not wanted_tenant or wanted_tenant in tenant_label(breaker.tenant).casefold()
        ],
        loads=totals(request.readings.loads(request.now), "queue"),
        unserved={each.queue for each in found.unserved},
        breakers={queue: breaker for queue, breaker in breakers.items() if queue not in removed},
        removed_breakers=removed,
        circuits={queue: circuit.at(request.now) for queue, circuit in Census(store, app).circuits().items()},
    )


def bindings(request: PageRequest) -> Response:
    found = request.readings.overview(counting=False).bindings
    return request.render(
        "bindings",
        bindings=request.slice(found),
        wirings=WIRINGS.values(request.store, request.app),
        declared=request.readings.declared().bindings,
    )


def throttles(request: PageRequest) -> Response:
    by_name = totals(request.readings.loads(request.now), "name")
    rows = [
        (name, limits, sum((by_name[job] for job in limits.jobs), Load()))
        for name, limits in THROTTLE_SETTINGS.values(request.store, request.app).items()
    ]
    in_use = request.readings.overview(counting=False).throttles
    if any(limits.per_tenant for _, limits, _ in rows):
        of_tenants = request.readings.shared("permits", lambda: tenants_permits(request.store, request.app))
        in_use = permits_in_all(in_use, of_tenants)
    return request.render(
        "throttles",
        throttles=request.slice(rows),
        in_use=in_use,
        presence=partial(Census(request.store, request.app).of, Kind.THROTTLE),
        declared=request.readings.declared().throttles,
    )


def workers(request: PageRequest) -> Response:
    return request.render(
        "workers",
        processes=request.slice(list(PROCESSES.read(request.store, request.app).items())),
        removed=list(Census(request.store, request.app).removed()),
    )


def schedules(request: PageRequest) -> Response:
    store, app = request.store, request.app
    found = request.slice(list(SCHEDULE_SETTINGS.values(store, app).items()))
    return request.render(
        "schedules",
        schedules=found,
        upcoming={
            name: next(Cron(each.cron, each.zone).after(request.now), None) for name, each in found.rows
        },
        paused=PAUSED_SCHEDULES.read(store, app),
        presence=partial(Census(store, app).of, Kind.SCHEDULE),
        declared=request.readings.declared().schedules,
    )
