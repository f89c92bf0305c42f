"""The protocol's rules that need no database, for the stores that apply them in Python."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from nexjob_core.errors import Conflict
from nexjob_core.store.values import (
    ABSENT,
    FINAL,
    DedupeKey,
    Duplicate,
    Keep,
    NewJob,
    Purged,
    Put,
    State,
    Transition,
)

# Looking these up for each job would cost more than the rules do.
_SCHEDULED, _WAITING = State.SCHEDULED.value, State.WAITING.value
_ENQUEUED, _PROCESSING = State.ENQUEUED.value, State.PROCESSING.value

# Enqueuing


def admit(
    jobs: Sequence[NewJob], ids: Sequence[int], owners: dict[bytes, int]
) -> tuple[list[int | Duplicate], dict[int, NewJob]]:
    """What `enqueue` returns, and the jobs to store by id. They are added to `owners`, by digest."""
    results: list[int | Duplicate] = []
    fresh = {}
    for job_id, job in zip(ids, jobs, strict=True):
        if job.dedupe_key and (owner := owners.setdefault(job.dedupe_key.digest, job_id)) != job_id:
            results.append(Duplicate(owner))
        else:
            results.append(job_id)
            fresh[job_id] = job
    return results, fresh


def parkings(order_hashes: Iterable[int | None], occupied: set[int]) -> list[bool]:
    """For jobs about to be added to these keys in this order: whether each will wait behind another."""
    parked = []
    for order_hash in order_hashes:
        parked.append(order_hash in occupied)
        if order_hash is not None:
            occupied.add(order_hash)
    return parked


def unclaimed_state(waits: bool, run_at: float, now: float) -> str:
    if waits:
        return _WAITING
    return _SCHEDULED if run_at > now else _ENQUEUED


def awaited(job: NewJob, outcomes: Mapping[int, str | None]) -> list[int]:
    """The parents that a new job waits for. `outcomes` has those that are known, with None if live."""
    return sorted({id for id in job.parents if outcomes.get(id, State.SUCCEEDED) != State.SUCCEEDED})


# Dedupe keys


def lapses_at(dedupe_key: DedupeKey, outcome: State | None, now: float) -> float | None:
    """When a dedupe key expires after its job's end, or None if at once. A deleted job has no outcome."""
    if dedupe_key.policy and dedupe_key.policy.seconds > 0 and outcome in dedupe_key.policy.states:
        return now + dedupe_key.policy.seconds
    return None


def retaken(dedupe_keys: Mapping[int, DedupeKey], owners: dict[bytes, int]) -> dict[int, DedupeKey]:
    """The dedupe keys of jobs to be retried, leaving out those that another job now owns."""
    return {
        id: dedupe_key
        for id, dedupe_key in dedupe_keys.items()
        if owners.setdefault(dedupe_key.digest, id) == id
    }


# Transitions


class LiveJob(Struct, gc=False):
    """A job as it was just before its transition."""

    id: int
    claim_token: int
    app: str
    queue: str
    name: str
    state: str
    order_hash: int | None
    parked: bool
    run_at: float
    attempt: int
    worker: str | None
    started_at: float | None
    awaits: int | None
    has_dependencies: bool | None
    """Whether it may have a parent, a child, or a dedupe key with a policy."""

    @property
    def waited(self) -> float:
        if self.state != _PROCESSING or self.started_at is None:
            return 0.0
        return max(0.0, self.started_at - self.run_at)

    def state_if_due_at(self, run_at: float, now: float) -> str:
        return unclaimed_state(self.parked or self.awaits is not None, run_at, now)


Changes = list[tuple[Transition, LiveJob]]

Kind = tuple[str, str, str, State, str]
"""What is counted together: an app, a queue, a name, a state and a cause (empty for none)."""


def cause_of(transition: Transition) -> str | None:
    return transition.report.error.fingerprint if transition.report and transition.report.error else None


def holds(transition: Transition, job: LiveJob) -> bool:
    return transition.hold and transition.to == State.FAILED and job.order_hash is not None


def kept(transition: Transition, job: LiveJob) -> Keep:
    return transition.keep if transition.to in FINAL and not holds(transition, job) else Keep.ALL


def counted(applied: Changes) -> dict[Kind, tuple[int, float, float]]:
    """What the transitions add to their minute: a count, the seconds run and the seconds waited."""
    kinds: defaultdict[Kind, Changes] = defaultdict(list)
    for transition, job in applied:
        cause = cause_of(transition)
        if cause is not None or transition.to in FINAL:
            kinds[job.app, job.queue, job.name, transition.to, cause or ""].append((transition, job))
    return {
        kind: (
            len(alike),
            sum(transition.duration for transition, _ in alike),
            sum(job.waited for _, job in alike),
        )
        for kind, alike in kinds.items()
    }


def minute_of(time: float) -> float:
    return time - time % 60


# Retention


def purge_reach(limit: int) -> int:
    """How many finished jobs one call of `purge` looks at, to find `limit` that are to go."""
    return max(10 * limit, 100)


def purged(ids: Sequence[int], limit: int, last: int, stored_at: float, finished_before: float) -> Purged:
    """The result of a call that deleted `ids`, and looked as far as the job `last`, stored at that time."""
    if len(ids) == limit:
        return Purged(len(ids), max(ids, default=None))
    # Ids rise with the time of storing, so a pass ends at a job that was stored after the cutoff.
    return Purged(len(ids), last if stored_at < finished_before else None)


# Shared values


def expectations(puts: Iterable[Put]) -> dict[str, int]:
    return {put.key: put.expected for put in puts if put.expected is not None}


def check_versions(expected: Mapping[str, int], found: Mapping[str, int]) -> None:
    for key, version in expected.items():
        if found.get(key, ABSENT) != version:
            raise stale(key)


def stale(key: str) -> Conflict:
    return Conflict(f"The shared value {key!r} changed since it was read.")
