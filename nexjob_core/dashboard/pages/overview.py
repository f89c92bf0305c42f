"""The first page."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from starlette.responses import Response

from nexjob_core.admin import health
from nexjob_core.admin.health import Alert, AlertKind
from nexjob_core.dashboard import charts
from nexjob_core.dashboard.flow import MOST_BINDINGS, Flow
from nexjob_core.dashboard.request import PageRequest
from nexjob_core.errors import NexJobError

_KINDS_ON_PAGE = {
    "workers": [
        AlertKind.NO_HEARTBEATS,
        AlertKind.PROCESS_BROKEN,
        AlertKind.PROCESS_SILENT,
        AlertKind.STORE_UNWRITABLE,
    ],
    "bindings": [AlertKind.GAP, *(kind for kind in AlertKind if kind.startswith("binding-"))],
    "queues": [
        AlertKind.BREAKER_OPEN,
        AlertKind.TENANTS_HELD,
        AlertKind.QUEUE_STALLED,
        AlertKind.QUEUE_PAUSED,
    ],
    "jobs": [AlertKind.JOBS_UNSERVED, AlertKind.DESTINATION_FAILING],
    "schedules": [AlertKind.SCHEDULE_STOPPED, AlertKind.SCHEDULE_PAUSED],
    "blocked": [AlertKind.KEYS_HELD],
    "failures": [AlertKind.JOBS_FAILED, AlertKind.JOBS_RETRYING],
}
_PAGES = {kind: page for page, kinds in _KINDS_ON_PAGE.items() for kind in kinds}


def overview(request: PageRequest) -> Response:
    window = request.get("window") if request.get("window") in charts.WINDOWS else "1h"
    width, readings = charts.WINDOWS[window], request.readings
    with ThreadPoolExecutor() as pool:  # the rest is read while the database counts the unfinished jobs
        counting = pool.submit(readings.overview)
        drawn = charts.charts(readings.minutes(width * charts.BARS), request.now, width)
        with suppress(NexJobError):  # it is met again below, and becomes an alert
            readings.health().failures()
    found = counting.result()
    alerts = health.check(readings.health(), readings.job_counts(), found)
    shown, left_out = health.foremost(alerts, health.EXPLAINED)
    return request.render(
        "overview",
        overview=found,
        alerts=[(alert, _url(request, alert)) for alert in shown],
        left_out=[(kind, count, request.url(_PAGES.get(kind, ""))) for kind, count in left_out.items()],
        streams=Flow(request, found).streams(),
        more_bindings=len(found.bindings[MOST_BINDINGS:]),
        charts=drawn,
        window=window,
        windows=charts.WINDOWS,
    )


def _url(request: PageRequest, alert: Alert) -> str | None:
    match page := _PAGES.get(alert.kind):
        case None:
            return None
        case "failures":
            return f"{request.url(page)}#cause-{alert.about['cause']}"
        case "queues":
            return request.url(page, q=alert.subject)
    return request.url(page, **alert.about)
