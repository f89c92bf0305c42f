"""How an operator writes a tenant's name, and what is shown of an app's tenants."""

from msgspec import Struct

from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.shared import (
    BREAKER_SETTINGS,
    PROCESSES,
    TENANT_THROTTLES,
    THROTTLE_SETTINGS,
    tenant_circuits,
)
from nexjob_core.fleet.values import Kind
from nexjob_core.policies.breaker import Stage
from nexjob_core.store import Store
from nexjob_core.support.text import key_text, parse_key, tenant_text

MOST_TENANTS = 10
"""How many of the tenants with the most unfinished jobs are shown."""

_EMPTY = '""'
_GRAVEST_FIRST = (Stage.OPEN, Stage.HALF_OPEN, Stage.RECOVERING)


class TenantBreaker(Struct):
    """A tenant's breaker that is not closed."""

    tenant: str
    stage: Stage
    until: float
    """When an open or a recovering stage ends."""
    since: float | None = None
    error: str = ""
    """The error that last opened it."""


def tenant_label(tenant: str) -> str:
    """A tenant as it is shown, and as `parse_tenant` reads it back. It is escaped as a key is.

    The empty tenant is a pair of quotes, since an empty cell or form field means that there is no tenant.
    """
    return r'\x22"' if tenant == _EMPTY else key_text(tenant.encode()) or _EMPTY


def parse_tenant(label: str) -> str:
    return "" if label == _EMPTY else tenant_text(parse_key(label))


def tripped_breakers(store: Store, app: str, now: float) -> dict[str, list[TenantBreaker]]:
    """By queue. Every queue whose breaker is per tenant is there, even if all its tenants' are closed."""
    queues = [queue for queue, breaker in BREAKER_SETTINGS.values(store, app).items() if breaker.per_tenant]
    queues = _not_removed(store, app, Kind.BREAKER, queues)
    return {queue: _tripped(store, app, queue, now) for queue in queues}


def tenants_permits(store: Store, app: str) -> dict[str, int]:
    """For each throttle that is per tenant, how many permits all the tenants have in use."""
    names = [name for name, throttle in THROTTLE_SETTINGS.values(store, app).items() if throttle.per_tenant]
    if not (names := _not_removed(store, app, Kind.THROTTLE, names)):
        return {}
    usages, processes = TENANT_THROTTLES.values(store, app), PROCESSES.read(store, app)
    return {
        name: sum(
            sum(usage.permits.among(processes).in_use.values()) * len(tenants)
            for usage, tenants in usages.get(name, [])
        )
        for name in names
    }


def permits_in_all(without_tenant: dict[str, int], of_tenants: dict[str, int]) -> dict[str, int]:
    """A throttle that is per tenant counts the jobs that have no tenant where any other throttle does."""
    return without_tenant | {name: without_tenant.get(name, 0) + n for name, n in of_tenants.items()}


def _not_removed(store: Store, app: str, kind: Kind, names: list[str]) -> list[str]:
    if not names:
        return []
    census = Census(store, app)
    return [name for name in names if not census.is_removed(kind, name)]


def _tripped(store: Store, app: str, queue: str, now: float) -> list[TenantBreaker]:
    circuits = {tenant: each.at(now) for tenant, each in tenant_circuits(queue).values(store, app).items()}
    return [
        TenantBreaker(tenant, stage, circuit.until, circuit.opened_at, circuit.error)
        for stage in _GRAVEST_FIRST
        for tenant, circuit in circuits.items()
        if circuit.stage is stage
    ]
