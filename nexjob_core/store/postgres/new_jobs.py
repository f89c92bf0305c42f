"""Turns a batch of new jobs into a `nexjob_store.new_jobs`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import msgspec

from nexjob_core.store.hashes import key_hash
from nexjob_core.store.log_layout import Layout
from nexjob_core.store.postgres.arguments import as_json, blobs, job_type_id, literal, log_id, texts, to_json
from nexjob_core.store.values import NewJob


class NewJobs:
    """The jobs are sorted by log and shard, so that each segment gets consecutive ids."""

    def __init__(self, jobs: Sequence[NewJob], *, to_log: bool = True) -> None:
        self._given = jobs
        layout = Layout(jobs, to_log=to_log, with_tenants=True)
        self.order = layout.order
        """For each job as it is sent, its position as it was given."""
        self._names: list[dict[str, Any]] = [
            {"app": each.app, "name": each.name, "streams": each.streams}
            | (_log_of(each.jobs[0]) if each.goes_to_log else {})
            for each in layout.names
        ]
        logs = {(each["app"], each["name"]): each["log"] for each in self._names if "log" in each}
        self._segments = [(logs[job.app, job.name], shard, size) for job, shard, size, _ in layout.segments]
        self._segment_of = [number for number, each in enumerate(layout.segments, 1) for _ in each.positions]

    def columns(self, follows: Sequence[int] = ()) -> tuple[list[object], bytes]:
        """Gives the bodies too. `follows` has the id of the job that emitted each, in the order given."""
        jobs = [self._given[position] for position in self.order]
        kinds = [(job.app, job.queue, job.name) for job in jobs]
        job_types = {kind: job_type_id(*kind) for kind in set(kinds)}
        dedupe_keys = [job.dedupe_key for job in jobs]
        if not any(dedupe_keys):
            dedupe_keys = []
        # These columns say nothing that a log does not, so they are sent only if there are rows.
        rows = jobs if len(self._segment_of) < len(jobs) else []
        bodies = [job.body or b"" for job in jobs]
        edges = [(at, parent) for at, job in enumerate(rows, 1) if job.parents for parent in set(job.parents)]
        in_log: list[int | None] = [None] * len(self._segment_of)
        return [
            as_json(
                [{"job_type": id, "app": a, "queue": q, "name": n} for (a, q, n), id in job_types.items()]
            ),
            as_json(self._names) if self._names else None,
            literal([job_types[kind] for kind in kinds]) or "{}",
            literal([job.order_hash for job in jobs]),
            literal(in_log + [job.order_hash for job in rows[len(in_log) :]]),
            texts([None if job.binding is None else job.binding.encode() for job in rows]),
            literal([job.priority or None for job in rows]),
            literal([job.delay or None for job in rows]),
            literal([job.run_at for job in rows]),
            texts([to_json(job.tags) if job.tags else None for job in jobs]),
            texts([each.scope.encode() if each else None for each in dedupe_keys]),
            blobs([each.digest if each else None for each in dedupe_keys]),
            blobs([job.key for job in jobs]),
            blobs([job.envelope for job in jobs]),
            literal(list(accumulate(map(len, bodies), initial=0))[:-1]),
            literal([None if job.body is None else len(job.body) for job in jobs]),
            literal([follows[position] for position in self.order] if follows else []),
            literal([job.expires_after for job in rows]),
            texts(list(map(_dedupe_policy, rows))),
            literal([job.broker_ref for job in jobs]),
            literal([key_hash(job.key) for job in jobs]),
            texts([None if job.tenant is None else job.tenant.encode() for job in jobs]),
            literal([position for position, _ in edges]),
            literal([parent for _, parent in edges]),
            literal(self._segment_of + [None] * (len(jobs) - len(self._segment_of))),
            *(literal([segment[column] for segment in self._segments]) for column in range(3)),
        ], b"".join(bodies)


def bare_job_columns(job: NewJob) -> list[object] | None:
    """The arguments of `nexjob_store.enqueue_one`, if they are all that the job has."""
    job_type = (job.app, job.queue, job.name)
    is_bare = job == NewJob(*job_type, job.body, job.envelope, priority=job.priority)
    return [[job_type_id(*job_type), *job_type], job.priority, job.envelope, job.body] if is_bare else None


def _log_of(job: NewJob) -> dict[str, Any]:
    job_type = job_type_id(job.app, job.queue, job.name)
    log = log_id(job_type, job.priority, job.binding, job.tenant is not None)
    return {"log": log, "job_type": job_type, "priority": job.priority, "binding": job.binding}


def _dedupe_policy(job: NewJob) -> bytes | None:
    if job.dedupe_key is None or job.dedupe_key.policy is None:
        return None
    return to_json(
        {"app": job.app, "digest": job.dedupe_key.digest, **msgspec.structs.asdict(job.dedupe_key.policy)}
    )
