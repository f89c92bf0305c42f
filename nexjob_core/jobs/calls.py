"""A call of a job: its options, the call once prepared, and its handle once stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from nexjob_core.errors import ConfigError
from nexjob_core.jobs.handle import JobHandle
from nexjob_core.jobs.outbound import is_outbound
from nexjob_core.messages.encoding import key_bytes
from nexjob_core.messages.envelope import decode_envelope
from nexjob_core.policies.idempotency import Idempotency, idempotency_key_for
from nexjob_core.store import Claim, NewJob
from nexjob_core.store.hashes import order_hash_of, scope_of
from nexjob_core.store.values import LARGEST_ID
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds
from nexjob_core.support.text import tenant_text

FOLLOW_UPS = 0
"""The stream of the jobs that other jobs emit."""


class Options(TypedDict, total=False):
    """What `using` takes. None leaves an option as it was."""

    queue: str | None
    priority: int | None
    delay: Duration | None
    run_at: datetime | None
    order_key: str | bytes | int | None
    tenant: str | bytes | int | None
    tags: list[str] | tuple[str, ...] | None
    connection: Any
    deadline_after: Duration | None
    idempotency_key: str | bytes | int | None
    depends_on: "JobHandle | int | Iterable[JobHandle | int] | None"


def with_options(template: NewJob, idempotency: Idempotency, /, **options: Unpack[Options]) -> NewJob:
    validation.keywords(options, Options.__optional_keys__, "using()")
    job = replace(template)
    if (queue := options.get("queue")) is not None:
        job.queue = validation.queue_name(job.app, queue)
    if (priority := options.get("priority")) is not None:
        job.priority = validation.priority(priority)
    if (delay := options.get("delay")) is not None:
        job.delay, job.run_at = seconds(delay, "delay"), None
    if (run_at := options.get("run_at")) is not None:
        if delay is not None:
            raise ConfigError("Give delay or run_at, not both.")
        job.run_at = _timestamp(run_at)
    if (key := options.get("order_key")) is not None:
        job.key = key_bytes(key)
        job.order_hash = order_hash_of(scope_of(job.app), job.key)
    if (tenant := options.get("tenant")) is not None:
        job.tenant = tenant_text(key_bytes(tenant))
    if (tags := options.get("tags")) is not None:
        job.tags = tuple(
            validation.label(tag, "A tag") for tag in ([tags] if isinstance(tags, str) else tags)
        )
    if (deadline := options.get("deadline_after")) is not None:
        job.expires_after = seconds(deadline, "deadline_after")
    if (key := options.get("idempotency_key")) is not None:
        job.dedupe_key = idempotency_key_for(job.app, job.first_name, key_bytes(key), idempotency.policy)
    if (parents := options.get("depends_on")) is not None:
        job.parents = tuple(
            dict.fromkeys(map(_parent_id, parents if isinstance(parents, Iterable) else [parents]))
        )
    return job


def _parent_id(parent: "JobHandle | int") -> int:
    return (
        parent.id
        if isinstance(parent, JobHandle)
        else validation.whole(parent, "An id in depends_on", 1, LARGEST_ID)
    )


def _timestamp(moment: datetime) -> float:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigError(f"run_at must be a datetime with a time zone, not {moment!r}.")
    return moment.timestamp()


@dataclass(frozen=True, slots=True)
class Call:
    """A job with its arguments, checked and ready to store. `Job.prepare` makes one."""

    job: NewJob
    connection: Any = None

    def for_tenant(self, tenant: str | None) -> NewJob:
        """A published message takes no tenant, since it is sent in batches that are shared by all."""
        job = self.job
        return (
            job
            if tenant is None or job.tenant is not None or is_outbound(job)
            else replace(job, tenant=tenant)
        )

    def following(self, parent: Claim) -> NewJob:
        """The call as a follow-up of `parent`. It takes the parent's order key and tenant, if it has none."""
        job = self.for_tenant(parent.tenant)
        stream = FOLLOW_UPS if job.tenant is None else None  # tenants take turns only as rows
        if job.order_hash is not None:
            # A published message is ordered among its connector's alone. Any job may have the key of a call.
            return replace(job, stream=stream) if is_outbound(job) else job
        # Even an unordered parent passes on its key, so that deleting by key finds the follow-up.
        if parent.order_hash is None:
            return replace(job, key=job.key if parent.key is None else parent.key, stream=stream)
        # It gets an order hash of its own. With its parent's, it would wait behind that key's whole backlog.
        address = [] if job.envelope is None else [decode_envelope(job.envelope).to or ""]
        order_hash = order_hash_of(
            scope_of(job.app, job.first_name, *address), str(parent.order_hash).encode()
        )
        return replace(job, order_hash=order_hash, key=parent.key, stream=stream)
