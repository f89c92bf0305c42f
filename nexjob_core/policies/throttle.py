"""A named resource that jobs may use only so many at once, or only so often."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from msgspec import Struct

from nexjob_core.errors import ConfigError
from nexjob_core.policies.permits import Permits
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds

SLACK = 0.04
"""The share of a period by which starts may run ahead, so that a late worker can catch up.

They are spaced that much wider in return, and so no period ever holds more than the rate.
"""


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    permits: Permits = Permits()
    paid_until: float = 0.0
    """When the next start would be due if all so far had been evenly spaced."""

    def matters(self, now: float) -> bool:
        """Whether it could hold back a start."""
        return self.paid_until > now or self.permits.matter(now)


TenantUsages = list[tuple[Usage, list[str]]]
"""Tenants that started jobs together have one usage, so it is stored once for them all."""


@dataclass(frozen=True)
class Throttle:
    """At most `concurrency` jobs at once, and at most `rate` starts in any `per` seconds, fleet-wide.

    With `per_tenant`, each tenant has those limits to itself.
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    rate: int | None = None
    per: Duration = 1
    per_tenant: bool = False

    def __post_init__(self) -> None:
        validation.label(self.name, "A throttle's name")
        if self.concurrency is None and self.rate is None:
            raise ConfigError(f"The throttle {self.name} needs a concurrency, a rate, or both.")
        if self.concurrency is not None:
            validation.whole(self.concurrency, "concurrency", 1)
        if self.rate is not None:
            validation.whole(self.rate, "rate (for a slower rate, raise per)", 1)
        seconds(self.per, "per", above_zero=True)
        validation.instance(self.per_tenant, bool, "per_tenant")

    def can_book_ahead(self, within: float) -> bool:
        """Whether starts that may be so late fit in the slack, and are enough to be worth taking together."""
        return within <= self.longest_delay and within / self._spacing >= 50

    @property
    def longest_delay(self) -> float:
        """How late a start may be. Half the slack is kept for taking several at once, if that many fit."""
        return self._slack / 2 if self._spacing <= self._slack else self._slack

    @cached_property
    def most_at_once(self) -> int:
        """No call of `take` grants more."""
        burst = math.inf if self.rate is None else self._slack // self._spacing + 1
        return int(min(burst, self.concurrency or math.inf))

    def take(
        self, usage: Usage, process: str, in_use: int, wanted: int, now: float, within: float = 0
    ) -> tuple[Usage, int]:
        """Grants up to `wanted` starts to a process that is running `in_use` of these jobs.

        Starts that may be up to `within` seconds late are paid for as of then.
        """
        permits, paid_until = usage.permits, usage.paid_until
        if self.rate is not None:
            # It is further ahead than this only if the rate has been raised or the clock set back.
            paid_until = min(paid_until, now + self._slack + self._spacing)
            affordable = math.floor((now + self._slack - max(paid_until, now + within)) / self._spacing) + 1
            wanted = max(min(wanted, affordable), 0)
        if self.concurrency is not None:
            permits, wanted = permits.take(self.concurrency, process, in_use, wanted, now)
        if self.rate is not None and wanted:
            paid_until = max(paid_until, now + within) + wanted * self._spacing
        return Usage(permits, paid_until), wanted

    def give_back(self, usage: Usage, process: str, in_use: int, unused: int, after_taking: Usage) -> Usage:
        """Frees all permits but `in_use`, and refunds `unused` starts if none was paid for since."""
        permits = usage.permits if self.concurrency is None else usage.permits.with_count(process, in_use)
        if self.rate is not None and usage.paid_until == after_taking.paid_until:
            return Usage(permits, usage.paid_until - unused * self._spacing)
        return Usage(permits, usage.paid_until)

    def rest(self, usage: Usage, now: float, within: float = 0) -> float:
        """How long a process must wait for the rate to allow a start that may be `within` seconds late.

        Half the slack is left for waking late, unless the start needs it.
        """
        lead = max(self._slack / 2, within)
        return 0.0 if self.rate is None else max(usage.paid_until - lead - now, 0.0)

    @cached_property
    def _slack(self) -> float:
        return seconds(self.per, "per") * SLACK

    @cached_property
    def _spacing(self) -> float:
        return seconds(self.per, "per") * (1 + SLACK) / (self.rate or 1)
