"""Claims the jobs that have tenants: it lists the tenants, takes their permits, and claims for those."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count

from nexjob_core.fleet.invitations import Inviter
from nexjob_core.store import Claim, Grant, Store
from nexjob_core.worker.admission import Admission
from nexjob_core.worker.batches import LARGEST_BATCH, Batches
from nexjob_core.worker.gate import Gate
from nexjob_core.worker.in_flight import InFlight
from nexjob_core.worker.job_types import JobType, JobTypes, rotated
from nexjob_core.worker.pace import MOST_BYTES, Paces
from nexjob_core.worker.room import Room
from nexjob_core.worker.tenant_limiters import allowances
from nexjob_core.worker.turns import Page, Turns


def reserve_of(slots: int) -> int:
    """The slots that are kept for tenants that have no job running, since one that hangs would take all."""
    return max(slots // 10, slots >= 4)


class Tenants:
    def __init__(
        self,
        store: Store,
        app: str,
        job_types: JobTypes,
        admission: Admission,
        in_flight: InFlight,
        batches: Batches,
        paces: Paces,
        claim: Callable[[Grant, Mapping[str, int]], list[Claim]],
    ) -> None:
        self._store = store
        self._app = app
        self._job_types = job_types
        self._admission = admission
        self._in_flight = in_flight
        self._batches = batches
        self._paces = paces
        self._claim = claim
        self._inviter = Inviter(store, app)
        self._turns: dict[JobType, Turns] = {}
        self._calls = count()
        self._no_ahead_until = 0.0
        self.next_try = math.inf
        self._room_left = math.inf
        """If jobs were left for want of room: how much there was. With more, it tries again at once."""

    def expect(self) -> None:
        """Notes that a tenant may have a new job, or a permit."""
        if self._job_types.of_tenants:
            self.next_try = 0
            for turns in self._turns.values():
                turns.expect()

    def note_look(self) -> None:
        if self._job_types.ready_for_tenants:
            self.expect()
        elif not self._job_types.of_tenants:
            self.next_try = math.inf
        self._inviter.invite_only(self._names_to_invite())

    def gate(self, room: Room, job_type: JobType) -> Gate | None:
        """None unless the job type's entries may start from their log."""
        if not self._needs_no_turns(job_type):
            return None
        job, reserve = self._job_types.job_of(job_type), reserve_of(self._in_flight.slots.count)
        limit, busy = room.idle_slots if job.retry.attempts == 1 else room.slots, None
        if job.name in room.ahead:
            limit += room.ahead[job.name]
        elif limit > reserve:
            limit -= reserve
        else:
            busy = self._running()
        return Gate(Grant(*job_type, limit), self._admission.tenant_limiters(job_type), busy)

    def fill(self, room: Room) -> int:
        """Starts jobs, and returns how much of the room they took."""
        if room.limit <= 0 or (time.monotonic() < self.next_try and room.limit <= self._room_left):
            return 0
        self.next_try, self._room_left, taken = math.inf, math.inf, 0
        self._turns = {each: self._turns.get(each) or Turns() for each in self._job_types.of_tenants}
        for job_type in rotated(list(self._turns), next(self._calls)):
            if (left := room.less(taken)).limit > 0:
                taken += self._fill(job_type, left)
        if taken >= room.limit or any(turns.lacked_room for turns in self._turns.values()):
            self._room_left = min(self._room_left, room.limit - taken)
        return taken

    def _needs_no_turns(self, job_type: JobType) -> bool:
        job = self._job_types.job_of(job_type)
        return (
            not job.batch
            and self._paces[job.name].is_quick
            and self._admission.limits_only_by_tenant(job_type)
        )

    def _names_to_invite(self) -> set[str]:
        now, has_room = time.monotonic(), self._in_flight.slots_wanted < self._in_flight.slots.count

        def suits_a_log(job_type: JobType) -> bool:
            pace = self._paces[job_type[1]]
            # Jobs that hang never end, so the pace alone would not show that the worker is stuck.
            is_moving = has_room or pace.ahead(now) > 0
            return is_moving and now > pace.noisy_until and self._needs_no_turns(job_type)

        job_types = self._job_types.of_tenants
        return {name for _, name in job_types} - {each[1] for each in job_types if not suits_a_log(each)}

    def _running(self) -> Counter[str | None]:
        return Counter([claim.tenant for run in self._in_flight.running.copy() for claim in run.claims])

    def _fill(self, job_type: JobType, room: Room) -> int:
        admission, job = self._admission, self._job_types.job_of(job_type)
        if (job.retry.attempts == 1 and not room.idle_slots) or not self._batches.has_memory_for(job_type):
            self._room_left = 0
            return 0
        may_go_ahead = self._in_flight.slots.count > 1 and time.monotonic() >= self._no_ahead_until
        slots = min(room.slots, 1) if job.batch else room.slots
        grants = admission.grants(
            [job_type], {job_type}, slots, room.ahead if may_go_ahead else {}, of_tenants=True
        )
        self.next_try = min(self.next_try, admission.next_try)
        if not grants:
            return 0
        limit = min(grants[0].limit, room.limit)
        is_ahead = limit > room.slots
        reserve = 0 if is_ahead else max(reserve_of(self._in_flight.slots.count) - (room.slots - limit), 0)
        if job.batch is not None:
            return self._start_batch(job_type, job.batch.size, is_reserved=reserve > 0)
        limits = self._permits(job_type, self._choose(job_type, limit, reserve), is_ahead=is_ahead)
        claims = self._claim(Grant(*job_type, limit, max_bytes=MOST_BYTES if is_ahead else None), limits)
        if self._in_flight.take(
            claims, room.slots, {job_type[1]} if is_ahead else (), has_rows_ahead=is_ahead
        ):
            self._no_ahead_until = time.monotonic() + 1  # they were retries, which may not wait for a slot
        if len(claims) < sum(limits.values()):
            self.expect()  # another worker was quicker, or the bodies were large
        return len(claims)

    def _start_batch(self, job_type: JobType, size: int, *, is_reserved: bool) -> int:
        """It starts at once with what is ready. Under limiters for each tenant, it is of one tenant."""
        size = self._batches.size_for(job_type, size)
        if self._admission.tenant_limiters(job_type):
            limits = dict.fromkeys(
                self._permits(job_type, self._choose(job_type, 1, is_reserved), is_ahead=False), size
            )
        else:
            limits = self._choose(job_type, size, size * is_reserved)
        if claims := self._claim(Grant(*job_type, size, max_bytes=LARGEST_BATCH), limits):
            self._batches.start_at_once(job_type, claims)
            self.expect()
        return bool(claims)

    def _choose(self, job_type: JobType, room: int, reserve: int) -> dict[str, int]:
        def read(after: str | None, limit: int, most: int) -> Page:
            return self._store.ready_tenants(self._app, *job_type, after=after, limit=limit, most=most)

        limiters, turns = self._admission.tenant_limiters(job_type), self._turns[job_type]
        now = time.monotonic()
        for limiter in limiters:
            limiter.next_try = limiter.next_try if limiter.next_try > now else math.inf
        chosen = turns.choose(read, partial(allowances, limiters, now=now), self._running(), room, reserve)
        self.next_try = min([0 if turns.has_more else self.next_try, *(each.next_try for each in limiters)])
        return chosen

    def _permits(self, job_type: JobType, wanted: dict[str, int], *, is_ahead: bool) -> dict[str, int]:
        granted, limiters = wanted, self._admission.tenant_limiters(job_type)
        for limiter in limiters:
            granted = limiter.acquire(granted, is_ahead=is_ahead) if granted else granted
        if wanted and limiters:
            self.expect()  # to use the room of those that were refused, and to learn when they may go on
        return granted
