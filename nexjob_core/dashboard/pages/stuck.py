"""The pages that say what is stuck: failures, retried groups and blocked keys."""

from collections import defaultdict

from starlette.responses import Response

from nexjob_core.admin.retried import LABELS, Retried, retried, retried_jobs
from nexjob_core.dashboard import charts
from nexjob_core.dashboard.request import NotFound, PageRequest, whole
from nexjob_core.store import State, Where

MOST_BLOCKED = 100
MOST_RETRIES = 10
JOBS_A_PAGE = 50


def failures(request: PageRequest) -> Response:
    groups = request.slice(request.readings.groups(), 20)
    by_cause = defaultdict(list)
    for minute in request.readings.minutes(charts.BARS):
        by_cause[minute.fingerprint].append(minute)
    rows = [
        (each, request.readings.example(each), charts.sparkline(by_cause[each.cause], request.now))
        for each in groups.rows
    ]
    retries = _retries(request)[:MOST_RETRIES]
    return request.render("failures", groups=groups, rows=rows, retries=retries, labels=LABELS)


def retried_group(request: PageRequest) -> Response:
    id = request.http.path_params["id"]
    retry = next((each for each in _retries(request) if each.id == id), None)
    if retry is None:
        raise NotFound("That retry is no longer followed. Its jobs are among the others, under Jobs.")
    wanted = next((fate for fate in LABELS if fate == request.get("fate")), None)
    start = whole(request.get("part")) or 0, whole(request.get("job")) or 0
    jobs, after = retried_jobs(request.store, request.app, id, wanted, start, JOBS_A_PAGE)
    return request.render("retried", retry=retry, wanted=wanted, jobs=jobs, next=after, labels=LABELS)


def _retries(request: PageRequest) -> list[Retried]:
    return request.readings.shared("retried", lambda: retried(request.store, request.app))


def blocked(request: PageRequest) -> Response:
    store, app = request.store, request.app
    order_hashes = request.readings.shared("blocked", lambda: store.blocked(app, MOST_BLOCKED))
    heads = store.find(
        Where(app=app, ids=tuple(order_hash.head for order_hash in order_hashes)), limit=MOST_BLOCKED
    )
    by_id = {job.id: job for job in heads}
    rows = [
        (by_id[order_hash.head], order_hash.behind) for order_hash in order_hashes if order_hash.head in by_id
    ]
    held = request.readings.overview(counting=False).held_keys
    if len(rows) < MOST_BLOCKED and held > sum(job.holds_key for job, _ in rows):
        # A held key blocks the next job that comes, so it is listed even while none waits.
        holders = store.find(Where(app=app, states=(State.FAILED,), holds_key=True), limit=MOST_BLOCKED)
        rows = [*rows, *((job, 0) for job in holders if job.id not in by_id)][:MOST_BLOCKED]
    return request.render("blocked", rows=rows, most=MOST_BLOCKED, held=held)
