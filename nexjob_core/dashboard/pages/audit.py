"""The audit trail."""

import re
from datetime import UTC
from itertools import islice

from starlette.responses import Response

from nexjob_core.admin.search import moment
from nexjob_core.dashboard.request import PageRequest, Refusal, checking_input
from nexjob_core.fleet.audit import records

PAGE = 50
MOST_REMEMBERED = 20


def trail(request: PageRequest) -> Response:
    start, typed = request.get("start"), request.get("until").strip()
    if not re.fullmatch(r"[0-9a-f]{0,64}", start):
        raise Refusal(f"{start!r:.80} is not the id of a record.")
    with checking_input():
        until = moment(typed, "Until", request.now, UTC) if typed else None
    found = list(
        islice(records(request.store, request.app, size=PAGE + 1, start=start, until=until), PAGE + 1)
    )
    # The trail can be read in only one direction, so the URL remembers where the newer pages began.
    newer = request.fields.get("newer", [])[-MOST_REMEMBERED:]
    older = found[PAGE].id if len(found) > PAGE else None
    return request.render("audit", records=found[:PAGE], older=older, newer=newer)
