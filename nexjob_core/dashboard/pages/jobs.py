"""The list of jobs, and the search box."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs
from starlette.responses import RedirectResponse, Response

from nexjob_core.admin.names import UnknownName
from nexjob_core.admin.search import at_position, envelopes, position_of
from nexjob_core.admin.selection import Selection
from nexjob_core.dashboard import filters
from nexjob_core.dashboard.pages.acting import ACTIONS
from nexjob_core.dashboard.request import PageRequest, Refusal, whole
from nexjob_core.fleet.shared import JOBS
from nexjob_core.store import FINAL, JobRow, State, Where
from nexjob_core.support.text import parse_key

PAGE = 50
MOST_CHOICES = 200


class Page(NamedTuple):
    jobs: list[JobRow]
    ticked: set[int]
    older: int | None
    newer: int | None
    """The ids at which the page ends, where there are more jobs that way."""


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
    where = selection.where
    with ThreadPoolExecutor() as pool:  # each may read every unfinished job
        counting = pool.submit(filters.for_tabs, request, selection)
        page = _page(request, selection)
    counts, is_all_counted = counting.result()
    group = (
        next((g for g in request.readings.groups() if g.cause == where.cause), None) if where.cause else None
    )
    return request.render(
        "jobs",
        mistake=None,
        is_empty=False,
        page=page,
        counts=counts,
        is_all_counted=is_all_counted,
        places=_places(request, page.jobs) if request.get("position") else {},
        example=group and request.readings.example(group),
        verbs=[verb for verb, action in ACTIONS.items() if any(action.narrowed(selection))],
        **_form(request, page.jobs),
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


def _page(request: PageRequest, selection: Selection) -> Page:
    store, below, above = request.store, whole(request.get("below")), whole(request.get("above"))
    oldest_first = request.get("order") == "oldest"
    if below is not None or (above is None and not oldest_first):
        found = replace(selection, below=below).newest(store, PAGE + 1)
        has_older, has_newer = len(found) > PAGE, below is not None
    else:
        found = replace(selection, above=above or 0).oldest(store, PAGE + 1)
        has_older, has_newer = above is not None, len(found) > PAGE
    jobs = {job.id: job for job in found[:PAGE]}
    older, newer = min(jobs) if jobs and has_older else None, max(jobs) if jobs and has_newer else None
    # A ticked job stays on show even if newer ones have pushed it off the page, so that none is taken unseen.
    ticked = {id for text in request.fields.get("ticked", ()) if (id := whole(text))}
    if missing := tuple(ticked.intersection(selection.where.ids or ticked).difference(jobs)):
        jobs |= {job.id: job for job in selection.narrowed(ids=missing).newest(store, len(missing))}
    return Page([jobs[id] for id in sorted(jobs, reverse=not oldest_first)], ticked, older, newer)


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
