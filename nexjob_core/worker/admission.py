"""Decides how many jobs of each type a worker may claim, given pauses, breakers, throttles and free cores."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from operator import attrgetter

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.fleet.shared import PAUSED_QUEUES
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.store import ABSENT, Grant, Store, Transition
from nexjob_core.worker.job_types import JobType
from nexjob_core.worker.limiters import BreakerLimiter, CoreLimiter, Limiter, ThrottleLimiter
from nexjob_core.worker.pace import horizon_under
from nexjob_core.worker.run import Run
from nexjob_core.worker.tenant_breakers import TenantBreakers
from nexjob_core.worker.tenant_limiters import TenantLimiter
from nexjob_core.worker.tenant_throttles import TenantThrottles

FEW_LIMITERS = 4
"""Up to this many are each asked for all the free slots. More must share them."""
NEXT_TURN = 0.002


class Admission:
    def __init__(self, store: Store, app: str, declared: Declarations, heartbeat: Membership) -> None:
        self._store = store
        self._app = app
        self._jobs = declared.jobs
        self._paused: frozenset[str] = frozenset()
        self._pause_version = ABSENT
        self._has_read = False
        self.horizon = horizon = horizon_under(declared.throttles.values())
        """How long a job that is claimed ahead is expected to wait for a slot, at most."""
        self._breakers = {
            q: BreakerLimiter(store, app, heartbeat, q, breaker) for q, breaker in declared.breakers.items()
        }
        throttles = {
            name: ThrottleLimiter(store, app, heartbeat, each, horizon)
            for name, each in declared.throttles.items()
        }
        cores = CoreLimiter()
        self._of_job: dict[str, list[Limiter]] = {name: [] for name in declared.jobs}
        for name, job in declared.jobs.items():
            self._of_job[name] += [cores] if job.process else []
            self._of_job[name] += [throttles[job.throttle.name]] if job.throttle else []
        self._tenant_breakers = {
            q: TenantBreakers(store, app, heartbeat, q, each)
            for q, each in declared.breakers.items()
            if each.per_tenant
        }
        self._tenant_throttles = {
            name: TenantThrottles(store, app, heartbeat, each, horizon)
            for name, each in declared.throttles.items()
            if each.per_tenant
        }
        self._of_tenants: list[TenantLimiter] = [
            *self._tenant_breakers.values(),
            *self._tenant_throttles.values(),
        ]
        self._replaced: set[Limiter] = {self._breakers[queue] for queue in self._tenant_breakers}
        """The limiters that apply only to jobs with no tenant, since the others have their tenants' own."""
        self._replaced |= {throttles[name] for name in self._tenant_throttles}
        self._active: set[Limiter] = set(self._breakers.values())
        """The limiters that may have something to settle."""
        self._limiters, self.tenant_limiters = cache(self._find_limiters), cache(self._find_tenant_limiters)
        self.has_limiters = bool(self._breakers) or any(self._of_job.values())
        self.next_try = math.inf
        """When to ask again a limiter that refused a ready job type in the last call of `grants`."""

    @property
    def guards(self) -> dict[str, int]:
        pause = {PAUSED_QUEUES.key(self._app, ""): self._pause_version}
        return pause | {breaker.key: breaker.version for breaker in self._breakers.values()}

    @property
    def waits_for_writes(self) -> bool:
        """Whether a permit is in use that only the writing of a result will free."""
        return any(limiter.runs and limiter.counts_runs for limiter in self._active) or any(
            limiter.waits_for_writes for limiter in self._of_tenants
        )

    def refresh(self) -> bool:
        """Reads the pauses and breakers again, and says whether one has come to hold back a queue."""
        before = self._held_back()
        entry = PAUSED_QUEUES.get(self._store, self._app, "")
        self._paused, self._pause_version = (
            (entry.value.queues, entry.version) if entry else (frozenset(), ABSENT)
        )
        for breaker in self._breakers.values():
            breaker.refresh()
        self._has_read = True
        return not self._held_back() <= before

    def grants(
        self,
        job_types: list[JobType],
        ready: set[JobType],
        free: int,
        ahead: Mapping[str, int] = {},
        *,
        of_tenants: bool = False,
    ) -> list[Grant]:
        """Takes permits only for the `ready` job types, and divides a limiter's permits evenly among them.

        A job whose name may be claimed `ahead` of the `free` slots gets that many more, if its limiters
        allow. For jobs `of_tenants`, the permits of `tenant_limiters` are still to be taken.
        """
        self.next_try = math.inf
        limited = {
            job_type: [each for each in self._limiters(job_type, of_tenants) if each.limits]
            for job_type in job_types
            if job_type[0] not in self._paused
        }
        sharing = Counter(
            limiter for job_type, limiters in limited.items() if job_type in ready for limiter in limiters
        )
        permits = dict.fromkeys(self._passed_over(sharing, free), 0)
        slots_each = math.ceil(free * FEW_LIMITERS / max(len(sharing), FEW_LIMITERS))
        grants = []
        for job_type, limiters in limited.items():
            more = ahead.get(job_type[1], 0) if all(limiter.allows_ahead for limiter in limiters) else 0
            if of_tenants and not all(limiter.allows_ahead for limiter in self.tenant_limiters(job_type)):
                more = 0
            limit = free + more if job_type in ready or not limiters else 0
            for limiter in limiters if limit else ():
                if limit and limiter not in permits:
                    permits[limiter] = self._acquire(limiter, slots_each + more, more)
                limit = min(limit, math.ceil(permits.get(limiter, 0) / sharing[limiter]))
                sharing[limiter] -= 1
            if limit > 0:
                grants.append(Grant(*job_type, limit))
                permits.update({limiter: permits[limiter] - limit for limiter in limiters})
        return grants

    def limits_only_by_tenant(self, job_type: JobType) -> bool:
        """Whether no tenant can use up another's permits, and a job that has its own may wait for a slot."""
        return (
            job_type[0] not in self._paused
            and not any(limiter.limits for limiter in self._limiters(job_type, True))
            and all(limiter.allows_ahead for limiter in self.tenant_limiters(job_type))
        )

    def review_tenants(self) -> None:
        for limiter in self._of_tenants:
            limiter.review_if_due()

    def look_for_resumed(self) -> None:
        """A claim finds out about a pause by its guards. But while every queue is paused, none is made."""
        if self._paused:
            self.refresh()

    def is_paused(self, queue: str) -> bool:
        return queue in self._paused

    def admit(self, runs: Sequence[Run]) -> None:
        for limiter, its_runs in self._by_limiter(runs):
            limiter.admit(its_runs)

    def judge(self, run: Run, transition: Transition) -> bool:
        """Any thread may call this. It says whether the result is going to open a breaker."""
        queue, tenant = run.claim.queue, run.claim.tenant
        if not run.job.obeys_breaker or queue not in self._breakers:
            return False
        if tenant is not None and queue in self._tenant_breakers:
            return self._tenant_breakers[queue].judge(run, tenant, transition)
        return self._breakers[queue].judge(run, transition)

    def leave(self, runs: Sequence[Run]) -> None:
        for limiter, its_runs in self._by_limiter(runs):
            limiter.leave(its_runs)

    def find_canaries(self, ready: set[JobType]) -> None:
        if self._breakers and not self._has_read:
            self.refresh()
        for queue in self._breakers.keys() - {queue for queue, _ in ready}:
            self._breakers[queue].find_canary()

    def count_failures(self) -> None:
        for breaker in self._breakers.values():
            breaker.settle()
        for breakers in self._tenant_breakers.values():
            breakers.settle()

    def settle(self) -> None:
        for limiter in list(self._active):
            limiter.settle()
            if not limiter.runs and isinstance(limiter, ThrottleLimiter):
                self._active.remove(limiter)
        for each in self._of_tenants:
            each.settle()

    def _by_limiter(self, runs: Sequence[Run]) -> Iterator[tuple[Limiter | TenantLimiter, list[Run]]]:
        alike = defaultdict(list)
        for run in runs if self.has_limiters else ():
            claim = run.claim
            alike[claim.queue, claim.name, claim.tenant is not None].append(run)
        for (queue, name, of_tenants), its_runs in alike.items():
            yield from ((each, its_runs) for each in self._limiters((queue, name), of_tenants))
            yield from ((each, its_runs) for each in self.tenant_limiters((queue, name)) if of_tenants)

    def _held_back(self) -> set[str]:
        return {queue for queue, breaker in self._breakers.items() if breaker.limits} | self._paused

    def _passed_over(self, limiters: Iterable[Limiter], free: int) -> list[Limiter]:
        """Taking permits costs a commit, so no more throttles are asked than there are slots.

        They take turns.
        """
        now = time.monotonic()
        willing = [each for each in limiters if isinstance(each, ThrottleLimiter) and each.may_grant(now)]
        if passed_over := sorted(willing, key=attrgetter("asked_at"))[max(free, 1) :]:
            self.next_try = now + NEXT_TURN
        return list(passed_over)

    def _acquire(self, limiter: Limiter, wanted: int, ahead: int) -> int:
        self._active.add(limiter)
        resting = limiter.rest_until > time.monotonic()
        granted = limiter.acquire(wanted, ahead)
        # A limiter that has just run out of permits needs no timer: freeing a permit wakes the claimer.
        if granted < wanted and limiter.rest_until and (resting or limiter.opens_with_time):
            self.next_try = min(self.next_try, limiter.rest_until)
        return granted

    def _find_limiters(self, job_type: JobType, of_tenants: bool) -> list[Limiter]:
        breaker = self._breakers.get(job_type[0]) if self._jobs[job_type[1]].obeys_breaker else None
        limiters = [breaker, *self._of_job[job_type[1]]] if breaker else self._of_job[job_type[1]]
        return [each for each in limiters if each not in self._replaced] if of_tenants else limiters

    def _find_tenant_limiters(self, job_type: JobType) -> list[TenantLimiter]:
        job, limiters = self._jobs[job_type[1]], list[TenantLimiter]()
        if job.obeys_breaker and (breaker := self._tenant_breakers.get(job_type[0])):
            limiters.append(breaker)
        if job.throttle and job.throttle.per_tenant:
            limiters.append(self._tenant_throttles[job.throttle.name])
        return limiters
