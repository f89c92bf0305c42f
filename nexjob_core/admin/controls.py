"""What an operator does to queues, bindings, schedules and breakers."""

import secrets
from collections.abc import Container

from nexjob_core.admin.tenants import tenant_label
from nexjob_core.errors import ConfigError, Conflict
from nexjob_core.fleet.audit import is_unseen
from nexjob_core.fleet.shared import (
    CIRCUITS,
    IDENTITY,
    PAUSED_BINDINGS,
    PAUSED_QUEUES,
    PAUSED_SCHEDULES,
    SCHEDULES,
    SharedMap,
    tenant_circuits,
)
from nexjob_core.fleet.values import Fired, Flag, Identity, Kind, PausedQueues, ScheduleSettings
from nexjob_core.maintenance import forget as forgetting
from nexjob_core.maintenance.canaries import recall_canaries
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import ABSENT, Duplicate, Put, Store
from nexjob_core.support.text import counted
from nexjob_core.telemetry.counts import count_enqueued

CIRCUITS_AT_ONCE = 200
_OPENED_AGAIN = "The breaker of {} has opened again since you looked, so it was not reset."
_PAUSED_AGAIN = "{} has been paused again since you looked, so it was not resumed."


def set_paused(store: Store, app: str, queue: str, paused: bool, saw_at: float | None = None) -> bool:
    """From the moment that this returns, no worker claims from a paused queue.

    As for a binding or a schedule, it returns False if there was nothing to change. It refuses to end a pause
    that began after the operator looked, at `saw_at`.
    """
    was_paused, now = paused, store.info().now

    def change(old: PausedQueues) -> PausedQueues:
        nonlocal was_paused
        was_paused = queue in old.queues
        if paused:
            return old if was_paused else PausedQueues(old.queues | {queue}, old.since | {queue: now})
        if is_unseen(old.since.get(queue), saw_at):
            raise ConfigError(_PAUSED_AGAIN.format(queue))
        return PausedQueues(
            old.queues - {queue}, {name: at for name, at in old.since.items() if name != queue}
        )

    PAUSED_QUEUES.update(store, app, "", PausedQueues(), change)
    store.notify(app)
    return was_paused != paused


def set_binding_paused(
    store: Store, app: str, binding: str, paused: bool, saw_at: float | None = None
) -> bool:
    return _set_pause(store, app, PAUSED_BINDINGS, binding, paused, saw_at)


def _set_pause(
    store: Store, app: str, flags: SharedMap[Flag], name: str, to: bool, saw_at: float | None, *also: Put
) -> bool:
    now, entry = store.info().now, flags.get(store, app, name)
    if (entry is not None) == to:
        return False
    if entry and is_unseen(now - entry.age, saw_at):
        raise ConfigError(_PAUSED_AGAIN.format(name))
    try:
        store.put([flags.put(app, name, Flag() if to else None, entry.version if entry else ABSENT), *also])
    except Conflict:  # someone else has just done the same
        return False
    return True


def renew_id(store: Store, app: str) -> str:
    store.put([IDENTITY.put(app, "", Identity(id := secrets.token_hex(6)))])
    return id


def forget(store: Store, app: str, kind: Kind, name: str, declared: Container[str]) -> None:
    if name in declared:
        raise ConfigError(f"{app} still declares {name}. Remove the {kind} from the code or file first.")
    try:
        forgetting.forget(store, app, kind, name)
    except Conflict:
        raise ConfigError("A process has just started or stopped. Try again.") from None


def set_schedule_paused(
    store: Store, app: str, name: str, schedule: ScheduleSettings, paused: bool, saw_at: float | None = None
) -> bool:
    """Occurrences that fall in a pause are not made up for."""
    skip = [] if paused else [SCHEDULES.put(app, schedule.key, Fired(store.info().now))]
    return _set_pause(store, app, PAUSED_SCHEDULES, name, paused, saw_at, *skip)


def run_schedule(store: Store, name: str, schedule: ScheduleSettings) -> int:
    """Enqueues its job now, paused or not, and returns the id."""
    (stored,) = store.enqueue([schedule.job])
    count_enqueued([schedule.job], [stored])
    if isinstance(stored, Duplicate):
        raise ConfigError(f"{name} does not overlap itself, and its job {stored.id} is unfinished.")
    store.notify(schedule.job.app)
    return stored


def reset_breaker(store: Store, app: str, queue: str, saw_at: float | None = None) -> str:
    """Closes the queue's breaker and those of all its tenants, and returns a sentence that says so.

    One that has opened since the operator looked, at `saw_at`, stays open.
    """
    entry, of_tenants = CIRCUITS.get(store, app, queue), tenant_circuits(queue)
    own, circuits = {queue: entry.value} if entry else {}, of_tenants.values(store, app)
    if entry and is_unseen(entry.value.opened_at, saw_at):
        raise ConfigError(_OPENED_AGAIN.format(queue))
    seen = {tenant: each for tenant, each in circuits.items() if not is_unseen(each.opened_at, saw_at)}
    _close(store, app, CIRCUITS, own)
    _close(store, app, of_tenants, seen)
    store.notify(app)
    if left := len(circuits) - len(seen):
        return (
            f"The breaker of {queue} is closed, except for {counted(left, 'tenant')} "
            "for which it has opened since you looked."
        )
    outcome = _outcome(store, [*own.values(), *circuits.values()])
    return f"The breaker of {queue} {outcome}{' for every tenant' if circuits else ''}."


def reset_tenants_breaker(
    store: Store, app: str, queue: str, tenant: str, saw_at: float | None = None
) -> str:
    """Returns a sentence that says whether it was closed already, which gives away a misspelt tenant."""
    entry, whose = tenant_circuits(queue).get(store, app, tenant), f"for the tenant {tenant_label(tenant)}"
    if entry and is_unseen(entry.value.opened_at, saw_at):
        raise ConfigError(_OPENED_AGAIN.format(f"{queue} {whose}"))
    _close(store, app, tenant_circuits(queue), {tenant: entry.value} if entry else {})
    store.notify(app)
    return f"The breaker of {queue} {_outcome(store, [entry.value] if entry else [])} {whose}."


def _outcome(store: Store, circuits: list[Circuit]) -> str:
    now = store.info().now
    return (
        "was already closed" if all(each.at(now).stage is Stage.CLOSED for each in circuits) else "is closed"
    )


def _close(store: Store, app: str, kind: SharedMap[Circuit], circuits: dict[str, Circuit]) -> None:
    names = list(circuits)
    for start in range(0, len(names), CIRCUITS_AT_ONCE):
        chunk = names[start : start + CIRCUITS_AT_ONCE]
        store.put([kind.put(app, name, None) for name in chunk])
        recall_canaries(store, app, tuple(id for name in chunk for id in circuits[name].canaries))
