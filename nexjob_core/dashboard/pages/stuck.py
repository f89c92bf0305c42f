"""The pages that say what is stuck: failures and blocked keys."""

from collections import defaultdict

from starlette.responses import Response

from nexjob_core.dashboard import charts
from nexjob_core.dashboard.request import PageRequest
from nexjob_core.store import Where

MOST_BLOCKED = 100


def failures(request: PageRequest) -> Response:
    groups = request.slice(request.readings.groups(), 20)
    by_cause = defaultdict(list)
    for minute in request.readings.minutes(charts.BARS):
        by_cause[minute.fingerprint].append(minute)
    rows = [
        (each, request.readings.example(each), charts.sparkline(by_cause[each.cause], request.now))
        for each in groups.rows
    ]
    return request.render("failures", groups=groups, rows=rows)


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
    return request.render("blocked", rows=rows, most=MOST_BLOCKED, held=held)
