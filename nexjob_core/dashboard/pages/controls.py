"""Acting on queues, bindings and schedules."""

from collections.abc import Callable

from starlette.responses import Response

from nexjob_core.admin.names import UnknownName
from nexjob_core.admin.operator import Operator
from nexjob_core.admin.tenants import parse_tenant
from nexjob_core.dashboard.request import NotFound, PageRequest
from nexjob_core.errors import ConfigError


def steer_queue(request: PageRequest) -> Response:
    def act(operator: Operator, verb: str, name: str) -> str:
        if verb == "reset":
            tenant = parse_tenant(request.get("tenant")) if "tenant" in request.fields else None
            return operator.reset_breaker(name, tenant)
        return f"{verb.capitalize()}d {operator.set_queue_paused(name, verb == 'pause')}."

    return _steer(request, act, "pause", "resume", "reset")


def steer_binding(request: PageRequest) -> Response:
    def act(operator: Operator, verb: str, name: str) -> str:
        if verb == "forget":
            operator.forget_binding(name)
            return f"Forgot {name}. Its jobs and stored positions are kept."
        operator.set_binding_paused(name, verb == "pause")
        return f"{verb.capitalize()}d {name}. Its triggers follow within a few seconds."

    return _steer(request, act, "pause", "resume", "forget")


def steer_schedule(request: PageRequest) -> Response:
    def act(operator: Operator, verb: str, name: str) -> str:
        if verb == "run":
            id, _ = operator.run_schedule(name)
            return f"Stored job {id} for {name}."
        operator.set_schedule_paused(name, verb == "pause")
        return f"{verb.capitalize()}d {name}."

    return _steer(request, act, "pause", "resume", "run")


def _steer(request: PageRequest, act: Callable[[Operator, str, str], str], *verbs: str) -> Response:
    """`act` takes the verb and the name, and returns a sentence that says what it did."""
    if (verb := request.http.path_params["verb"]) not in verbs:
        raise NotFound("There is no such action.")
    try:
        request.readings.notices.say(act(request.operator, verb, request.get("name")))
    except UnknownName as error:
        raise NotFound(str(error)) from None
    except ConfigError as error:
        request.readings.notices.say(str(error), "warn")
    return request.go_back()
