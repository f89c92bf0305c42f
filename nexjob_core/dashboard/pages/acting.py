"""Acting on a selection of jobs, and the question that comes first."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode, urlsplit

from starlette.responses import RedirectResponse, Response

from nexjob_core.admin import actions, effects
from nexjob_core.admin.actions import Action, Agreed
from nexjob_core.admin.found import FoundJobs
from nexjob_core.admin.selection import Selection
from nexjob_core.dashboard import filters
from nexjob_core.dashboard.request import NotFound, PageRequest, whole
from nexjob_core.store import FINAL, LIVE, State, Where

ACTIONS = {action.verb: action for action in (actions.RETRY, actions.REPLAY, actions.CANCEL, actions.DELETE)}


def confirm(request: PageRequest) -> Response:
    action, jobs = _order(request, request.get("verb"))
    if not jobs.filters:
        return _nothing_chosen(request, action)
    selection, given = jobs.selection, filters.given(request)
    with ThreadPoolExecutor() as pool:  # each may read every unfinished job
        wheres = [where for part in action.narrowed(selection) for where in part.wheres]
        counting = pool.map(lambda where: _count(request, where), wheres)
        sample = effects.sample(request.store, action, selection)
        consequences = effects.consequences(request.store, action, selection, sample)
    counts = list(counting)
    count, exact = sum(count for count, _ in counts), all(is_all for _, is_all in counts)
    # The time is fixed now, so that a job stored while the user is being asked is not taken too.
    fields = {"back": request.get("back"), "as_of": int(request.now * 1e6)}
    fields |= given | filters.fixed_period(selection.where, request.now)
    if action is actions.DELETE and selection.by_id and sample.is_all:
        # A job that is shown as failed must not be deleted once someone else has retried it.
        fields["state"] = sorted({job.state for job in sample.jobs})
    taken = count - sample.spared if sample.is_all else count
    group = (
        next((g for g in request.readings.groups() if g.cause == request.get("cause")), None)
        if "cause" in given
        else None
    )
    return request.render(
        "confirm",
        live=False,
        action=action,
        count=taken,
        exact=exact,
        sample=sample,
        consequences=consequences,
        only_frees=action is actions.CANCEL and sample.is_all and all(job.holds_key for job in sample.jobs),
        example=group and request.readings.example(group),
        url=request.action(f"jobs/{action.verb}", counted=taken if exact else None, **fields),
        url_out_of_order=request.action(
            "jobs/retry", counted=count if exact else None, out_of_order=1, **fields
        ),
        way_back=_way_back(request),
        given=given,
    )


def act(request: PageRequest) -> Response:
    action, jobs = _order(request, request.http.path_params["verb"])
    if not jobs.filters:
        return _nothing_chosen(request, action)
    as_of = whole(request.get("as_of"))
    if (
        action is actions.RETRY
        and as_of is None
        and effects.sample(request.store, action, jobs.selection).spared
    ):
        question = request.url("confirm", verb="retry", back=request.get("back"), **filters.given(request))
        return RedirectResponse(question, 303)
    at = request.actor.saw_at if as_of is None else as_of / 1e6
    agreed = None if at is None else Agreed(at, whole(request.get("counted")))
    request.readings.notices.perform(action, jobs, agreed, request.actor.token, then=request.readings.clear)
    return request.go_back()


def _order(request: PageRequest, verb: str) -> tuple[Action, FoundJobs]:
    if verb not in ACTIONS:
        raise NotFound("There is no such action.")
    is_out_of_order = verb == "retry" and request.get("out_of_order")
    return actions.RETRY_OUT_OF_ORDER if is_out_of_order else ACTIONS[verb], filters.found(request)


def _nothing_chosen(request: PageRequest, action: Action) -> Response:
    return request.say(f"Say which jobs to {action.verb}: select some, or choose a filter.", "warn")


def _way_back(request: PageRequest) -> str:
    """The page that the user came from, with the jobs that they had ticked there."""
    back = urlsplit(request.back)
    if back.path != request.url("jobs") or "id" not in request.fields:
        return request.back
    return (
        f"{request.back}{'&' if back.query else '?'}{urlencode({'ticked': request.fields['id']}, doseq=True)}"
    )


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
    count = Selection(where).count(request.store, filters.MOST_COUNTED + 1)
    return min(count, filters.MOST_COUNTED), count <= filters.MOST_COUNTED
