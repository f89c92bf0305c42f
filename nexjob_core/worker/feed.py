"""A worker's exchange with the store: results go in, and claims come out."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

from nexjob_core.errors import Conflict
from nexjob_core.store import Claim, Grant, Ready, SqlStore, State, Store, Transition
from nexjob_core.store.claim_order import byte_bound
from nexjob_core.store.sql_protocol import is_sql
from nexjob_core.worker.gate import Gate
from nexjob_core.worker.job_types import JobType
from nexjob_core.worker.results import Result
from nexjob_core.worker.run import Run


class Demand(NamedTuple):
    """What a worker may claim: `slots` jobs to start at once, and `limit` with those that it claims ahead."""

    worker: str = ""
    grants: Sequence[Grant] = ()
    slots: int = 0
    rows: int = 0
    """How many of them may be rows."""
    limit: int = 0
    idle_slots: int = 0
    guards: Mapping[str, int] = {}
    is_for_a_batch: bool = False
    gate_for: Callable[[JobType], Gate | None] | None = None
    """Only a claim of single jobs has this. Tenants' entries become rows if it gives them no gate."""


class Exchanged(NamedTuple):
    applied: list[bool]
    claims: list[Claim]
    is_stale: bool = False
    """Whether a guard had changed."""


class Feed:
    """For jobs that are rows, as all are in a store with no log. Only the dispatching thread calls it."""

    def __init__(self, store: Store, app: str) -> None:
        self._store = store
        self._app = app
        self._may_have_more = False
        self.is_saturated = False
        """Whether the last claim of rows filled every slot.

        Then results are cheaper to write many at a time.
        """

    def look(self) -> Iterable[Ready]:
        """The job types that have work."""
        return self._store.ready(self._app)

    def expect(self) -> None:
        """Notes that there may be new work."""

    def forget(self) -> None:
        """Drops what it knows of the store, as after an exchange whose outcome is unknown."""

    @property
    def wants_a_look(self) -> bool:
        return False

    @property
    def is_watching(self) -> bool:
        """Whether an exchange may free a job even if it has no results."""
        return False

    def work_in(self, demand: Demand) -> float:
        """After an exchange: how soon another with this demand is known to be worth making."""
        return 0 if self._may_have_more and demand.rows and demand.grants else math.inf

    def duty_in(self) -> float:
        """How soon it needs an exchange, even one with no results and no demand."""
        return math.inf

    def is_held_up_by(self, results: Iterable[Result]) -> bool:
        """Whether a job may be waiting for these results to be written."""
        return any(may_free_a_job(*result) for result in results)

    def exchange(self, results: Sequence[Result], transitions: list[Transition], demand: Demand) -> Exchanged:
        """`transitions` are those of the `results` that no job's own transaction has written."""
        return self._exchange_rows(transitions, demand, demand.rows)

    def _exchange_rows(self, transitions: list[Transition], demand: Demand, slots: int) -> Exchanged:
        store, app, worker, grants, guards = (
            self._store,
            self._app,
            demand.worker,
            demand.grants,
            demand.guards,
        )
        if slots <= 0 or not grants:
            return Exchanged(store.transition(transitions) if transitions else [], [])
        if transitions and is_sql(store):
            applied, claims = cast(SqlStore, store).transition_and_claim(
                transitions, app, worker, grants, slots, guards
            )
        else:
            applied = store.transition(transitions) if transitions else []
            try:
                claims = store.claim(app, worker, grants, slots, guards)
            except Conflict:
                claims = None
        self._may_have_more = bool(claims) and (
            len(claims or ()) >= slots or _is_cut_short(grants, claims or [])
        )
        self.is_saturated = len(claims or ()) >= slots == demand.slots and all(
            each.per_key == 1 for each in grants
        )
        return Exchanged(applied, claims or [], is_stale=claims is None)


def _is_cut_short(grants: Sequence[Grant], claims: list[Claim]) -> bool:
    most = byte_bound(grants)
    return most is not None and sum(len(claim.body or b"") for claim in claims) >= most


def may_free_a_job(run: Run, transition: Transition) -> bool:
    return (
        run.claim.order_hash is not None
        or run.job.batch is not None
        or bool(transition.follow_ups)
        or transition.to is State.ENQUEUED
    )
