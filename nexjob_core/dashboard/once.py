"""Lets the action of each form through once, however often the form is sent."""

from collections.abc import Callable
from contextlib import suppress

from starlette.responses import Response

from nexjob_core.admin.recording import Repeated
from nexjob_core.dashboard.request import PageRequest, Refusal
from nexjob_core.fleet.audit import RECEIPTS, TOKEN_LIFE


def once(act: Callable[[PageRequest], Response], request: PageRequest) -> Response:
    token, saw_at = request.actor.token, request.actor.saw_at
    if token is None or saw_at is None:
        raise Refusal("Nothing was done, because the form's token is missing or damaged. Reload the page.")
    if abs(request.now - saw_at) > TOKEN_LIFE:
        request.readings.notices.say("Nothing was done, because that page was over a day old.", "warn")
        return request.go_back()
    # The write of the audit record decides. Looking first spares a repeat the checks that it would now fail.
    if RECEIPTS.get(request.store, request.app, token) is None:
        with suppress(Repeated):
            return act(request)
    request.readings.notices.repeat(token)
    return request.go_back()
