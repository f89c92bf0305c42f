"""Says how many entries each tenant may start."""

from collections.abc import Container, Mapping

from nexjob_core.store import Grant
from nexjob_core.worker.tenant_limiters import UNLIMITED, TenantLimiter


class Gate:
    """For one job type, during one claim.

    If only reserved slots are left, `busy` has the tenants that have a job running, and so may not use them.
    """

    def __init__(
        self, grant: Grant, limiters: list[TenantLimiter], busy: Container[str | None] | None
    ) -> None:
        self.grant = grant
        self._limiters = limiters
        self._busy = busy

    def allowance(self, tenant: str, now: float) -> int:
        """The most that it could start, as far as is known without asking the store."""
        allowed = UNLIMITED if self._busy is None else int(tenant not in self._busy)
        for limiter in self._limiters:
            allowed = min(allowed, limiter.allowance(tenant, now))
        return allowed

    def book(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """Takes permits, and says how many each tenant got."""
        for limiter in self._limiters:
            wanted = limiter.book(wanted) if wanted else wanted
        return wanted
