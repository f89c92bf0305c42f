"""The jobs that a URL's fields select. The fields are named as the options of `nexjob jobs` are."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, cast

from msgspec import structs

from nexjob_core.admin.filters import Filters
from nexjob_core.admin.found import FoundJobs
from nexjob_core.admin.paging import has_few_jobs
from nexjob_core.admin.selection import Selection, by_state, is_counted
from nexjob_core.admin.tenants import parse_tenant
from nexjob_core.dashboard.request import PageRequest, checking_input, whole
from nexjob_core.errors import ConfigError
from nexjob_core.fleet.shared import BINDINGS
from nexjob_core.store import FINAL, State, Where
from nexjob_core.support.text import parse_key

MOST_COUNTED = 1000
FIELDS = (
    "id",
    "state",
    "name",
    "queue",
    "binding",
    "key",
    "tenant",
    "tag",
    "cause",
    "position",
    "follows",
    "holding",
    "since",
    "until",
)


def given(request: PageRequest) -> dict[str, list[str]]:
    return {name: request.fields[name] for name in FIELDS if name in request.fields}


def found(request: PageRequest) -> FoundJobs:
    with checking_input():
        filters = cast(Filters, {name: _value(name, texts) for name, texts in given(request).items()})
        jobs = request.operator.find(filters, str.capitalize, UTC)
    return replace(jobs, selection=_of_its_jobs(request, jobs.selection))


def fixed_period(where: Where, now: float) -> dict[str, list[str]]:
    """The URL fields that pin a selection's period to exact times. An age, such as 2h, would keep moving."""
    bounds = {"since": where.since, "until": now if where.until is None else where.until}
    return {
        name: [datetime.fromtimestamp(min(max(at, 0), now), UTC).isoformat()]
        for name, at in bounds.items()
        if at is not None
    }


def counted_by_state(
    request: PageRequest, where: Where, *, finished_only: bool = False
) -> Counter[State] | None:
    """How many would match in each state, if the store's counters can tell."""
    if not is_counted(where):
        return None
    if finished_only:
        return by_state(request.store.job_counts(where.app, FINAL, by_cause=where.cause is not None), where)
    return by_state(request.readings.by_cause() if where.cause else request.readings.job_counts(), where)


def for_tabs(request: PageRequest, selection: Selection) -> tuple[Counter[State] | None, bool]:
    """How many would match in each state, if that is quick to tell, and whether it has counted them all."""
    where = selection.where
    if is_counted(where):
        return counted_by_state(request, where), True
    if where.holds_key or not (
        has_few_jobs(where) or is_counted(structs.replace(where, since=None, until=None))
    ):
        return None, True
    if request.get("position") and where.states:  # its ids were looked for in that state alone
        return None, True
    jobs = selection.narrowed(states=None).newest(request.store, MOST_COUNTED + 1)
    return Counter(job.state for job in jobs[:MOST_COUNTED]), len(jobs) <= MOST_COUNTED


def _of_its_jobs(request: PageRequest, selection: Selection) -> Selection:
    """Bindings have no index, but their jobs' names do."""
    if (binding := selection.where.binding) is None:
        return selection
    known = {**request.readings.declared().bindings, **BINDINGS.values(request.store, request.app)}
    if binding not in known:
        return selection
    names = {job for name in (binding, *selection.former_bindings) for job in known[name].jobs}
    return selection.narrowed(names=tuple(names.intersection(selection.where.names or names)))


def _value(name: str, texts: list[str]) -> Any:
    match name:
        case "id":
            return list(map(_id, texts))
        case "state" | "name" | "queue":
            return texts
        case "follows":
            return _id(texts[0])
        case "key":
            return parse_key(texts[0])
        case "tenant":
            return parse_tenant(texts[0])
        case "holding":
            return True
    return texts[0]


def _id(text: str) -> int:
    if (id := whole(text)) is None:
        raise ConfigError(f"{text!r:.80} is not a job's id.")
    return id
