"""While a worker has slots to spare, the write that ends a key's job also claims that key's next."""

import threading
from collections.abc import Callable

from nexjob_core.heartbeat import Heartbeat
from nexjob_core.store import Claim, Heir, Move, State, Store
from nexjob_core.worker.control import Control
from nexjob_core.worker.finisher import Result
from nexjob_core.worker.lines import Line
from nexjob_core.worker.run import Run

LINGER = 0.02


class Relay:
    """It halves the commits between two jobs of a key. With a slot to spare, no other job is passed over."""

    def __init__(
        self,
        app: str,
        heartbeat: Heartbeat,
        control: Control,
        claimant: Callable[[], str | None],
        on_doubt: Callable[[], None],
    ) -> None:
        self._app = app
        self._heartbeat = heartbeat
        self._control = control
        self._claimant = claimant
        self._on_doubt = on_doubt
        self.is_open = False
        """Whether the last claim left slots free."""
        self.keeping: set[Run] = set()
        """Runs that have ended, and keep their slots for their successors."""
        self.left_no_head = False
        """Whether the last write is known to have left nothing to claim in its jobs' lanes."""
        self._found_none = False
        self.under_way = threading.Lock()
        """Held while the store may count a job as ours that we do not yet know of."""

    def linger(self, write_took: float) -> float:
        """How long results may gather after a write. No free slot must be waiting for them."""
        if self._control.has_gates or self._claimant() is None:
            return 0
        if self.is_open:
            return LINGER if self._found_none else 0
        # What they free may be more urgent than what fills the slots, so they wait only while that pays.
        return 0 if self.keeping else min(write_took * 5, LINGER)

    def offer(self, run: Run, move: Move) -> bool:
        """Says whether the run keeps its slot."""
        is_plain = move.to is State.SUCCEEDED and run.job.batch is None and not run.written
        if is_plain and self._control.is_free(run):
            self.keeping.add(run)
            return True
        return False

    def write(
        self, store: Store, results: list[Result], moves: list[Move], take: Callable[[list[Claim]], None]
    ) -> list[bool]:
        self.left_no_head = self._found_none = False
        if not self.keeping or (heir := self._heir(results)) is None:
            self._found_none = self.is_open and not any(_may_free_a_job(*result) for result in results)
            return store.move(moves)
        with self.under_way:
            try:
                made, claims, passed_over = store.relay(moves, heir)
            except Exception:
                self._on_doubt()
                raise
            self.left_no_head = not passed_over
            self._found_none = not (claims or passed_over or any(move.then for move in moves))
            if heir.worker == self._heartbeat.id:  # or we were taken for dead, and these are being rescued
                take(claims)
        return made

    def _heir(self, results: list[Result]) -> Heir | None:
        """None unless there is a slot for whatever the write may claim."""
        in_lanes = [run for run, _ in results if run.claim.lane is not None or run.job.batch is not None]
        if not in_lanes or not self.keeping.issuperset(in_lanes) or (worker := self._claimant()) is None:
            return None
        guards = self._control.guards  # first, so that they are no newer than what is known of pauses
        lines: set[Line] = {(run.queue, run.name) for run in in_lanes}
        return Heir(
            self._app,
            worker,
            frozenset(each for each in lines if not self._control.is_paused(each[0])),
            guards,
        )


def _may_free_a_job(run: Run, move: Move) -> bool:
    return run.claim.lane is not None or run.job.batch is not None or bool(move.then)
