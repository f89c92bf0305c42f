"""One job."""

from collections.abc import Iterator

from starlette.responses import Response

from nexjob_core.admin.overview import progress_text
from nexjob_core.admin.tenants import tenant_label
from nexjob_core.dashboard.bodies import body_view, suffix_of
from nexjob_core.dashboard.request import NotFound, PageRequest, whole
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import (
    BREAKER_SETTINGS,
    CIRCUITS,
    PAUSED_QUEUES,
    THROTTLE_SETTINGS,
    tenant_circuits,
)
from nexjob_core.fleet.values import Kind, PausedQueues
from nexjob_core.jobs.context import read_notes
from nexjob_core.messages.envelope import message_envelope
from nexjob_core.policies.breaker import Stage
from nexjob_core.store import LIVE, JobDetails, JobRow, State, Where
from nexjob_core.telemetry.trace import trace_of

MOST_RELATED = 20
MOST_SEARCHED = 500


def show(request: PageRequest) -> Response:
    store, app, details = request.store, request.app, _details(request)
    job, notes = details.job, read_notes(details.progress)
    envelope = message_envelope(details.envelope)
    ahead = (*([details.head] if details.head else []), *details.parents[:MOST_RELATED])
    encoding = envelope.encoding if envelope else "utf-8"
    return request.render(
        "job",
        job=job,
        details=details,
        envelope=envelope,
        message=envelope and envelope.message(None, None),
        trace=trace_of(details.envelope),
        body=body_view(details.body, encoding, request.get("view")) if details.body else None,
        notes=notes,
        progress=progress_text(notes),
        checkpoint=bytes(notes.checkpoint),
        ahead=store.find(Where(app=app, ids=ahead), limit=len(ahead)) if ahead else [],
        emitted=store.find(Where(app=app, follows=job.id), limit=MOST_RELATED + 1),
        most_related=MOST_RELATED,
        obstacles=list(_obstacles(request, job)),
        unfinished=job.state in LIVE,
        behind=_behind(request, job),
        is_stopping=bool(request.asked_to_stop([job])),
    )


def body(request: PageRequest) -> Response:
    details = _details(request)
    envelope = message_envelope(details.envelope)
    suffix = suffix_of(details.body or b"", envelope.encoding if envelope else "utf-8")
    saved_as = {"content-disposition": f'attachment; filename="job-{details.job.id}.{suffix}"'}
    return Response(details.body or b"", media_type="application/octet-stream", headers=saved_as)


def _details(request: PageRequest) -> JobDetails:
    text = request.http.path_params["id"]
    for details in request.store.details(request.app, [whole(text) or 0]):
        return details
    raise NotFound(
        f"{request.app} has no job {text:.40}. It may have been deleted, or purged after its time."
    )


def _behind(request: PageRequest, job: JobRow) -> list[JobRow]:
    """The first jobs that wait for this one, if it blocks its key."""
    if job.order_hash is None or not (job.holds_key or job.state is State.SCHEDULED):
        return []
    # The store can search by key, but not by the header or partition that a binding may order by.
    waiting = Where(app=request.app, states=(State.WAITING,), key=job.key)
    found = request.store.find(waiting, limit=MOST_SEARCHED, after=job.id if job.key is None else None)
    return [each for each in found if each.order_hash == job.order_hash][: MOST_RELATED + 1]


def _obstacles(request: PageRequest, job: JobRow) -> Iterator[tuple[str, str]]:
    """What may keep a job from starting, besides other jobs, each with the page that says more."""
    if job.state not in LIVE or job.state is State.PROCESSING:
        return
    store, app, queue = request.store, request.app, request.url("queues", q=job.queue)
    if job.queue in PAUSED_QUEUES.values(store, app).get("", PausedQueues()).queues:
        yield "Its queue is paused.", queue
    census = Census(store, app)
    if not census.is_removed(Kind.BREAKER, job.queue):
        yield from _breaker(request, job)
    if not any(
        p.worker and p.worker.serves(job.queue, job.name) for p in live_processes(store, app).values()
    ):
        yield "No live worker runs this job in this queue.", request.url("workers")
    for name, throttle in THROTTLE_SETTINGS.values(store, app).items():
        if (
            job.name in throttle.jobs
            and job.state is State.ENQUEUED
            and not census.is_removed(Kind.THROTTLE, name)
        ):
            yield f"It needs a permit from the throttle {name}.", request.url("throttles")


def _breaker(request: PageRequest, job: JobRow) -> Iterator[tuple[str, str]]:
    store, app, tenant = request.store, request.app, job.tenant
    if tenant is not None and (own := BREAKER_SETTINGS.get(store, app, job.queue)) and own.value.per_tenant:
        whose, label, circuit = (
            "tenant",
            tenant_label(tenant),
            tenant_circuits(job.queue).get(store, app, tenant),
        )
    else:
        whose, label, circuit = "queue", None, CIRCUITS.get(store, app, job.queue)
    if circuit and (stage := circuit.value.at(request.now).stage) is not Stage.CLOSED:
        yield f"Its {whose}'s breaker is {stage}.", request.url("queues", q=job.queue, tenant=label)
