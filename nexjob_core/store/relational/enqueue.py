"""Stores new jobs, except those whose dedupe key is taken."""

from collections.abc import Mapping, Sequence

from nexjob_core.store.hashes import key_hash
from nexjob_core.store.log_layout import Layout
from nexjob_core.store.relational import dedupe, dependencies, shared_values
from nexjob_core.store.relational.key_order import parked_on_joining, take_places
from nexjob_core.store.relational.log import appending
from nexjob_core.store.relational.transaction import Transaction, to_json
from nexjob_core.store.rules import admit, unclaimed_state
from nexjob_core.store.values import Duplicate, NewJob, Put


def enqueue(
    transaction: Transaction, jobs: Sequence[NewJob], puts: Sequence[Put] = (), follows: Sequence[int] = ()
) -> list[int | Duplicate]:
    """The caller has the lock of the ids. For follow-ups, `follows` has the job that emitted each."""
    layout = Layout(jobs, to_log=transaction.has_log)
    places = take_places(transaction, len(jobs))
    ids = [id for _, id in sorted(zip(layout.order, places, strict=True))]
    owners = dedupe.owners(transaction, [job.dedupe_key.digest for job in jobs if job.dedupe_key])
    results, fresh = admit(jobs, ids, owners)
    segment_of = {
        ids[at]: ids[segment.positions[0]] for segment in layout.segments for at in segment.positions
    }
    _insert_inputs(transaction, fresh, segment_of, dict(zip(ids, follows, strict=False)))

    transaction.lock()
    shared_values.put(transaction, puts)
    dedupe.take(transaction, [(job.dedupe_key, id, job.app) for id, job in fresh.items() if job.dedupe_key])
    appending.append(transaction, layout, ids, fresh)
    rows = {id: job for id, job in fresh.items() if id not in segment_of}
    children = {id: job for id, job in rows.items() if job.parents}
    _insert_live(transaction, rows, dependencies.await_parents(transaction, children, places.start))
    return results


def _insert_inputs(
    transaction: Transaction,
    jobs: Mapping[int, NewJob],
    segment_of: Mapping[int, int],
    follows: Mapping[int, int],
) -> None:
    now, ids = transaction.now, sorted(jobs)
    ordered = [jobs[id] for id in ids]
    columns: dict[str, Sequence[object]] = {
        "id": ids,
        "created_at": [now] * len(ids),
        "segment": list(map(segment_of.get, ids)),
        "follows": list(map(follows.get, ids)),
        "broker_ref": [job.broker_ref for job in ordered],
        "key_hash": [key_hash(job.key) for job in ordered],
        "tags": [to_json(job.tags) if job.tags else None for job in ordered],
        "dedupe_key": [job.dedupe_key and dedupe.encode(job.dedupe_key) for job in ordered],
        "message_key": [job.key for job in ordered],
        "envelope": [job.envelope for job in ordered],
        "body": [job.body for job in ordered],
    }
    transaction.insert_columns("nexjob_inputs", columns)


def _insert_live(transaction: Transaction, jobs: Mapping[int, NewJob], awaits: Mapping[int, int]) -> None:
    if not jobs:
        return
    now, ids, ordered = transaction.now, list(jobs), list(jobs.values())
    order_hashes = [job.order_hash for job in ordered]
    parked = parked_on_joining(transaction, order_hashes)
    run_at = [now + job.delay if job.run_at is None else job.run_at for job in ordered]
    columns: dict[str, Sequence[object]] = {
        "id": ids,
        "app": [job.app for job in ordered],
        "queue": [job.queue for job in ordered],
        "name": [job.name for job in ordered],
        "binding": [job.binding for job in ordered],
        "tenant": [job.tenant for job in ordered],
        "state": [
            unclaimed_state(is_parked or id in awaits, due, now)
            for id, is_parked, due in zip(ids, parked, run_at, strict=True)
        ],
        "priority": [job.priority for job in ordered],
        "place": ids,
        "order_hash": order_hashes,
        "parked": list(map(int, parked)),
        "run_at": run_at,
        "expires_at": [
            None if job.expires_after is None else due + job.expires_after
            for job, due in zip(ordered, run_at, strict=True)
        ],
        "awaits": list(map(awaits.get, ids)),
        "has_dependencies": [
            1 if id in awaits or (job.dedupe_key and job.dedupe_key.policy) else None
            for id, job in jobs.items()
        ],
    }
    transaction.insert_columns("nexjob_live", columns)
