"""Acting on queues, bindings and schedules."""

from collections.abc import Callable

from starlette.responses import Response

from nexjob_core.admin.names import UnknownName
from nexjob_core.admin.operator import Operator
from nexjob_core.admin.tenants import parse_tenant
from nexjob_core.dashboard.request import NotFound, PageRequest
from nexjob_core.errors import ConfigError
from nexjob_core.fleet.values import Kind


def steer_queue(request: PageRequest) -> Response:
    def act(operator: Operator, verb: str, name: str) -> str:
        if verb == "reset":
            tenant = parse_tenant(request.get("tenant")) if "tenant" in request.fields else None
            return operator.reset_breaker(name, tenant)
        return operator.set_queue_paused(name, verb == "pause")

    return _steer(request, act, "pause", "resume", "reset")


def steer_binding(request: PageRequest) -> Response:
    def act(operator: Operator, verb: str, name: str) -> str:
        if verb == "acknowledge":
            return operator.acknowledge_gaps(name)
        return operator.set_binding_paused(name, verb == "pause")

    return _steer(request, act, "pause", "resume", "acknowledge")


def forget(request: PageRequest) -> Response:
    return _steer(request, lambda operator, kind, name: operator.forget(Kind(kind), name), *Kind)


def steer_schedule(request: PageRequest) -> Response:
    def act(operator: Operator, verb: str, name: str) -> str:
        if verb == "run":
            id, _ = operator.run_schedule(name)
            return f"Stored job {id} for {name}."
        return operator.set_schedule_paused(name, verb == "pause")

    return _steer(request, act, "pause", "resume", "run")


def _steer(request: PageRequest, act: Callable[[Operator, str, str], str], *verbs: str) -> Response:
    """`act` takes the verb and the name, and returns a sentence that says what it did."""
    if (verb := request.http.path_params["verb"]) not in verbs:
        raise NotFound("There is no such action.")
    try:
        return request.say(act(request.operator, verb, request.get("name")))
    except UnknownName as error:
        raise NotFound(str(error)) from None
    except ConfigError as error:
        return request.say(str(error), "warn")
