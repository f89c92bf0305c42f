"""Says how many entries each tenant may start."""

from collections.abc import Collection, Container, Mapping

from nexjob_core.store import Grant
from nexjob_core.worker.tenant_limiters import TenantLimiter, allowances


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

    def allowances(self, tenants: Collection[str], now: float) -> dict[str, int]:
        """The most that each could start, as far as is known without asking the store."""
        allowed, busy = allowances(self._limiters, tenants, now), self._busy
        return (
            allowed if busy is None else {each: min(most, each not in busy) for each, most in allowed.items()}
        )

    def book(self, wanted: Mapping[str, int]) -> Mapping[str, int]:
        """Takes permits, and says how many each tenant got."""
        for limiter in self._limiters:
            wanted = limiter.book(wanted) if wanted else wanted
        return wanted
