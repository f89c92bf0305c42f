"""The list of jobs, the search box, and acting on a selection."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from msgspec import structs
from starlette.responses import RedirectResponse, Response

from nexjob_core.admin import actions
from nexjob_core.admin.actions import Action, Agreed
from nexjob_core.admin.found import FoundJobs
from nexjob_core.admin.names import UnknownName
from nexjob_core.admin.search import at_position, envelopes, position_of
from nexjob_core.admin.selection import Selection
from nexjob_core.dashboard import filters
from nexjob_core.dashboard.request import NotFound, PageRequest, Refusal, whole
from nexjob_core.fleet.shared import JOBS
from nexjob_core.store import FINAL, LIVE, JobRow, State, Where
from nexjob_core.support.text import parse_key

PAGE = 50
MOST_CHOICES = 200
MOST_COUNTED = 1000
MOST_TRIED = 100
ACTIONS = {action.verb: action for action in (actions.RETRY, actions.REPLAY, actions.CANCEL, actions.DELETE)}


def listing(request: PageRequest) -> Response:
    try:
        selection = filters.found(request).selection
    except Refusal as mistake:
        # A name is forgotten with its last job, so an action can return to such a list.
        is_empty = isinstance(mistake.__cause__, UnknownName)
        return request.render(
            "jobs",
            200 if is_empty else 400,
            mistake=str(mistake),
            is_empty=is_empty,
            live=False,
            counts=None,
            example=None,
            **_form(request),
        )
    where, below = selection.where, whole(request.get("below"))
    with ThreadPoolExecutor() as pool:  # each may read every unfinished job
        counts = pool.submit(filters.counted_by_state, request, where)
        found = replace(selection, below=below).newest(request.store, PAGE + 1)
    group = (
        next((g for g in request.readings.groups() if g.cause == where.cause), None) if where.cause else None
    )
    return request.render(
        "jobs",
        mistake=None,
        is_empty=False,
        jobs=found[:PAGE],
        more=len(found) > PAGE,
        counts=counts.result(),
        places=_places(request, found[:PAGE]) if request.get("position") else {},
        example=group and request.readings.example(group),
        verbs=[verb for verb, action in ACTIONS.items() if any(action.narrowed(selection))],
        **_form(request, found[:PAGE]),
    )


def search(request: PageRequest) -> Response:
    """One text may be an id, a key and an offset all at once."""
    store, everything, text = request.store, Where(app=request.app), request.get("find").strip()
    id = whole(text.removeprefix("#"))
    wheres = {
        "id": structs.replace(everything, ids=() if id is None else (id,)),
        "position": at_position(store, everything, text),
        "key": structs.replace(everything, key=parse_key(text)),
    }
    found = {kind: jobs for kind, where in wheres.items() if (jobs := Selection(where).newest(store, 11))}
    if len(ids := {job.id for jobs in found.values() for job in jobs}) == 1:
        return RedirectResponse(request.url(f"jobs/{ids.pop()}"))
    if len(found) == 1:
        return RedirectResponse(request.url("jobs", **dict.fromkeys(found, text)))
    return request.render(
        "search", text=text, found=found, places=_places(request, found.get("position", []))
    )


def confirm(request: PageRequest) -> Response:
    action, jobs = _order(request, request.get("verb"))
    selection, count, exact = jobs.selection, 0, True
    for where in (where for part in action.narrowed(selection) for where in part.wheres):
        more, is_all = _count(request, where)
        count, exact = count + more, exact and is_all
    spared, is_all_seen = _spared(request, action, selection)
    # The time is fixed now, so that a job stored while the user is being asked is not taken too.
    fields = {"back": request.get("back"), "as_of": int(request.now * 1e6)}
    fields |= filters.given(request) | filters.fixed_period(selection.where, request.now)
    taken = count - spared if is_all_seen else count
    return request.render(
        "confirm",
        live=False,
        action=action,
        count=taken,
        exact=exact,
        spared=spared,
        is_all_seen=is_all_seen,
        url=request.action(f"jobs/{action.verb}", counted=taken if exact else None, **fields),
        url_out_of_order=request.action(
            "jobs/retry", counted=count if exact else None, out_of_order=1, **fields
        ),
        given=filters.given(request),
    )


def act(request: PageRequest) -> Response:
    action, jobs = _order(request, request.http.path_params["verb"])
    as_of = whole(request.get("as_of"))
    if action.verb == "retry" and as_of is None and _spared(request, action, jobs.selection)[0]:
        question = request.url("confirm", verb="retry", back=request.get("back"), **filters.given(request))
        return RedirectResponse(question, 303)
    at = request.actor.saw_at if as_of is None else as_of / 1e6
    agreed = None if at is None else Agreed(at, whole(request.get("counted")))
    request.readings.notices.perform(action, jobs, agreed, request.actor.token, then=request.readings.clear)
    return request.go_back()


def _order(request: PageRequest, verb: str) -> tuple[Action, FoundJobs]:
    if verb not in ACTIONS:
        raise NotFound("There is no such action.")
    if not filters.given(request):
        raise Refusal(f"Say which jobs to {verb}: select some, or choose a filter.")
    is_out_of_order = verb == "retry" and request.get("out_of_order")
    return actions.RETRY_OUT_OF_ORDER if is_out_of_order else ACTIONS[verb], filters.found(request)


def _spared(request: PageRequest, action: Action, selection: Selection) -> tuple[int, bool]:
    """How many of the first jobs the action would leave alone, and whether those were all the jobs."""
    if action.spares is None:
        return 0, True
    spare, seen, spared = action.spares(request.store, selection), 0, 0
    for part in action.narrowed(selection):
        for page in part.pages(request.store, size=MOST_TRIED + 1):
            seen, spared = seen + len(page), spared + len(spare(page))
            if seen > MOST_TRIED:
                return spared, False
    return spared, True


def _count(request: PageRequest, where: Where) -> tuple[int, bool]:
    """The count, and whether it is exact. It reads through the history only if the user asks for that."""
    states = where.states or tuple(State)
    if (
        counts := filters.counted_by_state(request, where, finished_only=set(states) <= set(FINAL))
    ) is not None:
        return sum(counts[state] for state in states), True
    unfinished = all(state in LIVE for state in states) and where.since is None and where.until is None
    if unfinished or where.holds_key or request.get("exact"):
        return request.store.count(where), True
    count = Selection(where).count(request.store, MOST_COUNTED + 1)
    return min(count, MOST_COUNTED), count <= MOST_COUNTED


def _form(request: PageRequest, listed: Sequence[JobRow] = ()) -> dict[str, object]:
    """The filters that are set, and what can be chosen for them."""
    store, app = request.store, request.app
    ready = store.ready(app)
    job_types = {(each.queue, each.name) for each in store.job_counts(app, FINAL)}
    job_types |= {(each.queue, each.name) for each in ready}
    job_types |= {(job.queue, name) for name, job in JOBS.values(store, app).items()}
    choices = {"name": {name for _, name in job_types}, "queue": {queue for queue, _ in job_types}}
    return {
        "given": filters.given(request),
        "states": list(State),
        "has_tenants": any(job.tenant is not None for job in listed) or any(r.has_tenant for r in ready),
        "choices": {
            field: sorted({*sorted(values)[:MOST_CHOICES], *request.fields.get(field, ())})
            for field, values in choices.items()
        },
    }


def _places(request: PageRequest, jobs: Sequence[JobRow]) -> dict[int, str]:
    return {
        details.job.id: position_of(envelope)
        for details, envelope in envelopes(request.store, request.app, jobs)
    }
