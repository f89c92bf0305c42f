"""Says how many entries each tenant may start."""

from collections.abc import Mapping

from nexjob_core.store import Grant
from nexjob_core.worker.tenant_limiters import UNLIMITED, TenantLimiter


class Gate:
    """For one job type, during one claim."""

    def __init__(self, grant: Grant, limiters: list[TenantLimiter]) -> None:
        self.grant = grant
        self._limiters = limiters

    def allowance(self, tenant: str, now: float) -> int:
        allowed = UNLIMITED
        for limiter in self._limiters:
            allowed = min(allowed, limiter.allowance(tenant, now))
        return allowed

    def book(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        for limiter in self._limiters:
            wanted = limiter.book(wanted) if wanted else wanted
        return wanted
