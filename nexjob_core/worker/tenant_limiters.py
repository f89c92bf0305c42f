"""Limiters that apply to each tenant apart. Nothing is stored for a tenant that is at rest."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping

from nexjob_core.fleet.heartbeat import Membership
from nexjob_core.store import Store
from nexjob_core.worker.run import Run

REVIEW_INTERVAL = 1.0
UNLIMITED = 2**31


class TenantLimiter(ABC):
    """As a `Limiter`, but it grants permits to many tenants in one call."""

    allows_ahead = True
    most_at_once = UNLIMITED
    waits_for_writes = False
    """Whether a permit is in use that only the writing of a result will free."""

    def __init__(self, store: Store, app: str, heartbeat: Membership) -> None:
        self._store = store
        self._app = app
        self._heartbeat = heartbeat
        self._next_review = 0.0
        self.next_try = math.inf
        """The earliest time at which a tenant that `allowances` has refused may be allowed."""

    @abstractmethod
    def allowances(self, tenants: Iterable[str], now: float) -> dict[str, int]:
        """The tenants that are known, without asking the store, to get fewer than `most_at_once` permits."""

    @abstractmethod
    def acquire(self, wanted: Mapping[str, int], *, is_ahead: bool) -> dict[str, int]:
        """The permits of each tenant that gets any."""

    @abstractmethod
    def book(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """As `acquire` ahead of the slots, but it may be called again before the jobs are admitted."""

    @abstractmethod
    def admit(self, runs: list[Run]) -> None: ...

    @abstractmethod
    def leave(self, runs: list[Run]) -> None: ...

    @abstractmethod
    def settle(self) -> None: ...

    def review_if_due(self) -> None:
        if time.monotonic() >= self._next_review:
            self._review()
            self._next_review = time.monotonic() + REVIEW_INTERVAL

    @abstractmethod
    def _review(self) -> None:
        """Catches up with the other workers, and deletes what has lapsed."""

    def _refuse_until(self, moment: float) -> int:
        self.next_try = min(self.next_try, moment)
        return 0


def allowances(limiters: list[TenantLimiter], tenants: Collection[str], now: float) -> dict[str, int]:
    """The most permits that each tenant could get, as far as is known without asking the store."""
    allowed = dict.fromkeys(tenants, min((each.most_at_once for each in limiters), default=UNLIMITED))
    for limiter in limiters:
        for tenant, most in limiter.allowances(tenants, now).items():
            if most < allowed.get(tenant, 0):
                allowed[tenant] = most
    return allowed
