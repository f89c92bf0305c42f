"""The protocol's rules that need no database, for the stores that apply them in Python."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from nexjob_core.errors import Conflict
from nexjob_core.store.values import ABSENT, FINAL, Duplicate, Keep, Move, NewJob, Purged, Put, State, Token

# Looking these up for each job would cost more than the rules do.
_SCHEDULED, _WAITING = State.SCHEDULED.value, State.WAITING.value
_ENQUEUED, _PROCESSING = State.ENQUEUED.value, State.PROCESSING.value

# Joining


def admit(
    jobs: Sequence[NewJob], ids: Sequence[int], owners: dict[bytes, int]
) -> tuple[list[int | Duplicate], dict[int, NewJob]]:
    """What `enqueue` returns, and the jobs to store by id. They are added to `owners`, by digest."""
    results: list[int | Duplicate] = []
    fresh = {}
    for job_id, job in zip(ids, jobs, strict=True):
        if job.token and (owner := owners.setdefault(job.token.digest, job_id)) != job_id:
            results.append(Duplicate(owner))
        else:
            results.append(job_id)
            fresh[job_id] = job
    return results, fresh


def parkings(lanes: Iterable[int | None], occupied: set[int]) -> list[bool]:
    """For jobs about to join these lanes in this order, whether each will be behind another."""
    parked = []
    for lane in lanes:
        parked.append(lane in occupied)
        if lane is not None:
            occupied.add(lane)
    return parked


def chains(lanes: Sequence[int | None], ids: Sequence[int]) -> tuple[list[int | None], list[bool]]:
    """For jobs that join these lanes together: the next behind each, and whether it is another's next."""
    following: list[int | None] = [None] * len(lanes)
    linked = [False] * len(lanes)
    last: dict[int, int] = {}
    for position, lane in enumerate(lanes):
        if lane is not None:
            if lane in last:
                following[last[lane]], linked[position] = ids[position], True
            last[lane] = position
    return following, linked


def unclaimed_state(waits: bool, run_at: float, now: float) -> str:
    if waits:
        return _WAITING
    return _SCHEDULED if run_at > now else _ENQUEUED


def awaited(job: NewJob, outcomes: Mapping[int, str | None]) -> list[int]:
    """The parents that a new job waits for. `outcomes` has those that are known, with None if live."""
    return sorted({id for id in job.parents if outcomes.get(id, State.SUCCEEDED) != State.SUCCEEDED})


# Tokens


def lapses_at(token: Token, outcome: State | None, now: float) -> float | None:
    """Until when a token with a lifetime outlasts its job, if at all. A deleted job has no outcome."""
    if token.lifetime and token.lifetime.seconds > 0 and outcome in token.lifetime.states:
        return now + token.lifetime.seconds
    return None


def retaken(tokens: Mapping[int, Token], owners: dict[bytes, int]) -> dict[int, Token]:
    """Of the tokens of jobs to be revived, those that no other job holds."""
    return {id: token for id, token in tokens.items() if owners.setdefault(token.digest, id) == id}


# Moves


class LiveJob(Struct, gc=False):
    """A job as it was just before its move."""

    id: int
    fence: int
    app: str
    queue: str
    name: str
    state: str
    lane: int | None
    parked: bool
    run_at: float
    attempt: int
    worker: str | None
    started_at: float | None
    awaits: int | None
    tied: bool | None
    """Whether its leaving may concern a token, a parent or a child."""
    next: int | None = None
    """In a store that chains a lane's jobs, the one that was stored behind it."""

    @property
    def waited(self) -> float:
        if self.state != _PROCESSING or self.started_at is None:
            return 0.0
        return max(0.0, self.started_at - self.run_at)

    def state_if_due_at(self, run_at: float, now: float) -> str:
        return unclaimed_state(self.parked or self.awaits is not None, run_at, now)


Made = list[tuple[Move, LiveJob]]

Kind = tuple[str, str, str, State, str]
"""What is counted together: an app, a queue, a name, a state and a cause (empty for none)."""


def cause_of(move: Move) -> str | None:
    return move.report.error.fingerprint if move.report and move.report.error else None


def holds(move: Move, job: LiveJob) -> bool:
    return move.hold and move.to == State.FAILED and job.lane is not None


def kept(move: Move, job: LiveJob) -> Keep:
    return move.keep if move.to in FINAL and not holds(move, job) else Keep.ALL


def counted(made: Made) -> dict[Kind, tuple[int, float, float]]:
    """What the moves add to their minute: a count, the seconds run and the seconds waited."""
    kinds: defaultdict[Kind, Made] = defaultdict(list)
    for move, job in made:
        cause = cause_of(move)
        if cause is not None or move.to in FINAL:
            kinds[job.app, job.queue, job.name, move.to, cause or ""].append((move, job))
    return {
        kind: (len(alike), sum(move.duration for move, _ in alike), sum(job.waited for _, job in alike))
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


# Records


def expectations(puts: Iterable[Put]) -> dict[str, int]:
    return {put.key: put.expected for put in puts if put.expected is not None}


def check_versions(expected: Mapping[str, int], found: Mapping[str, int]) -> None:
    for key, version in expected.items():
        if found.get(key, ABSENT) != version:
            raise stale(key)


def stale(key: str) -> Conflict:
    return Conflict(f"The record {key!r} changed since it was read.")
