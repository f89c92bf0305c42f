"""The first page."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from starlette.responses import Response

from nexjob_core.admin.causes import Group
from nexjob_core.admin.overview import Overview, QueueOverview
from nexjob_core.admin.tenants import MOST_TENANTS, tenant_label
from nexjob_core.dashboard import charts
from nexjob_core.dashboard.flow import MOST_BINDINGS, Flow
from nexjob_core.dashboard.formats import shown
from nexjob_core.dashboard.request import PageRequest
from nexjob_core.policies.breaker import Stage
from nexjob_core.store import LIVE
from nexjob_core.support.text import counted

MOST_ALERTS = 6
TOP_GROUPS = 3


class Alert(NamedTuple):
    tone: str
    title: str
    detail: str
    url: str


def overview(request: PageRequest) -> Response:
    window = request.get("window") if request.get("window") in charts.WINDOWS else "1h"
    width = charts.WINDOWS[window]
    with ThreadPoolExecutor() as pool:  # the rest is read while the database counts the unfinished jobs
        counting = pool.submit(request.readings.overview)
        drawn = charts.charts(request.readings.minutes(width * charts.BARS), request.now, width)
        groups = request.readings.groups()
        failing = [_failure(request, group) for group in groups[:TOP_GROUPS]]
    found = counting.result()
    troubles = list(_troubles(request, found))
    alerts = [*troubles[:MOST_ALERTS], *failing]
    return request.render(
        "overview",
        overview=found,
        alerts=sorted(alerts, key=lambda alert: alert.tone != "bad"),
        more_troubles=len(troubles[MOST_ALERTS:]),
        more_groups=len(groups[TOP_GROUPS:]),
        streams=Flow(request, found).streams(),
        more_bindings=len(found.bindings[MOST_BINDINGS:]),
        charts=drawn,
        window=window,
        windows=charts.WINDOWS,
    )


def _failure(request: PageRequest, group: Group) -> Alert:
    counts = [f"{n:,} {state}" for state, n in (("failed", group.failed), ("retrying", group.retrying)) if n]
    names = [name for name, _ in group.names.most_common()]
    where = names[0] if len(names) == 1 else f"{names[0]} and {counted(len(names) - 1, 'other')}"
    example = request.readings.example(group)
    return Alert(
        "bad" if group.failed else "warn",
        f"{', '.join(counts)} in {where}",
        shown(f"{example.error.type}: {example.error.message}") if example else "",
        f"{request.url('failures')}#cause-{group.cause}",
    )


def _waiting(queue: QueueOverview) -> str:
    return counted(sum(queue.jobs[state] for state in LIVE), "unfinished job")


def _troubles(request: PageRequest, found: Overview) -> Iterator[Alert]:
    """The gravest first."""
    bindings = request.url("bindings")
    for binding in found.bindings:
        if binding.state == "failing":
            yield Alert("bad", f"The binding {binding.name} is failing", shown(binding.reason), bindings)
    of_tenants = request.readings.tenant_breakers(request.now)
    for queue in found.queues:
        if queue.breaker not in (None, Stage.CLOSED):
            tone = "warn" if queue.breaker is Stage.RECOVERING else "bad"
            yield Alert(
                tone,
                f"The breaker of {queue.name} is {queue.breaker}",
                "Only for jobs with no tenant" if queue.name in of_tenants else _waiting(queue),
                request.url("queues", q=queue.name),
            )
    if silent := sum(worker.silent for worker in found.workers):
        yield Alert("bad", f"{counted(silent, 'worker')} fell silent", "", request.url("workers"))
    if found.held_keys:
        yield Alert("warn", f"Failed jobs hold {counted(found.held_keys, 'key')}", "", request.url("blocked"))
    for name, breakers in of_tenants.items():
        if breakers:
            title = f"The breaker of {name} holds back {counted(len(breakers), 'tenant')}"
            tenants = ", ".join(tenant_label(each.tenant) for each in breakers[:MOST_TENANTS])
            yield Alert("warn", title, shown(tenants), request.url("queues", q=name))
    for queue in found.queues:
        if queue.paused:
            yield Alert(
                "warn",
                f"The queue {queue.name} is paused",
                _waiting(queue),
                request.url("queues", q=queue.name),
            )
    for binding in found.bindings:
        if binding.state in ("paused", "stopped"):
            reason = shown(binding.reason or "No live process runs its trigger.")
            yield Alert("warn", f"The binding {binding.name} is {binding.state}", reason, bindings)
    for job_type in sorted(found.unserved, key=lambda job_type: -job_type.count):
        detail, url = (
            f"{counted(job_type.count, 'job')} in {job_type.queue}",
            request.url("jobs", name=job_type.name, queue=job_type.queue),
        )
        yield Alert("warn", f"No live worker runs {job_type.name}", detail, url)
