"""Takes what has left an app's code off show. It deletes no job, position, message id or pause."""

import logging
from contextlib import suppress
from typing import Any

from nexjob_core.errors import ConfigError, Conflict
from nexjob_core.fleet import shared
from nexjob_core.fleet.presence import FORGOTTEN_AFTER, Census, Presence
from nexjob_core.fleet.values import Kind
from nexjob_core.store import LIVE, Put, State, Store, Where

log = logging.getLogger("nexjob")

_VALUES: dict[Kind, tuple[shared.SharedMap[Any], ...]] = {
    Kind.JOB: (shared.JOBS, shared.INVITATIONS),
    Kind.QUEUE: (),
    Kind.BINDING: (shared.BINDINGS, shared.WIRINGS),
    Kind.SCHEDULE: (shared.SCHEDULE_SETTINGS,),
    Kind.THROTTLE: (shared.THROTTLE_SETTINGS, shared.THROTTLES, shared.TENANT_THROTTLES),
    Kind.BREAKER: (shared.BREAKER_SETTINGS, shared.CIRCUITS),
}


def forget(store: Store, app: str, kind: Kind, name: str) -> None:
    """Raises Conflict if a process joined or left meanwhile."""
    # Read before the heartbeats, so that nothing is deleted which a process has stored as it joined.
    stored = _stored(store, app, kind, name)
    census = Census(store, app)
    if census.of(kind, name) is Presence.DECLARED:
        raise ConfigError(f"A live process still declares the {kind} {name}. Deploy code without it first.")
    if kind in (Kind.JOB, Kind.QUEUE) and _has_jobs(store, app, kind, name):
        raise ConfigError(
            f"The {kind} {name} still has stored jobs. It can be forgotten once they are purged or deleted."
        )
    roster = shared.ROSTER.put(app, "", census.roster_without(kind, name), census.version)
    store.put([roster, *(Put(key, None, version) for key, version in stored.items())])


def forget_long_removed(store: Store, app: str, now: float) -> None:
    for kind, name, removed_at in Census(store, app).removed():
        if removed_at is not None and now - removed_at >= FORGOTTEN_AFTER:
            with suppress(ConfigError, Conflict):
                if not (kind is Kind.BINDING and _still_matters(store, app, name)):
                    forget(store, app, kind, name)
                    log.info("Forgot the %s %s, which was removed from the code.", kind, name)


def _still_matters(store: Store, app: str, binding: str) -> bool:
    """A gap waits to be acknowledged, and a later binding must know how unfinished jobs are ordered."""
    return shared.GAPS.get(store, app, binding) is not None or _has_jobs(store, app, Kind.BINDING, binding)


def _has_jobs(store: Store, app: str, kind: Kind, name: str) -> bool:
    where = {
        Kind.JOB: Where(app=app, names=(name,)),
        Kind.QUEUE: Where(app=app, queues=(name,)),
        Kind.BINDING: Where(app=app, binding=name, states=(*LIVE, State.FAILED)),
    }
    return bool(store.find(where[kind], limit=1))


def _stored(store: Store, app: str, kind: Kind, name: str) -> dict[str, int]:
    """The key and version of each shared value that goes with it."""
    found = {
        each.key(app, name): entry.version for each in _VALUES[kind] if (entry := each.get(store, app, name))
    }
    if kind is Kind.SCHEDULE and (schedule := shared.SCHEDULE_SETTINGS.get(store, app, name)):
        if fired := shared.SCHEDULES.get(store, app, schedule.value.key):
            found[shared.SCHEDULES.key(app, schedule.value.key)] = fired.version
    elif kind is Kind.BREAKER:
        prefix = shared.tenant_circuits(name).key(app, "")
        found |= {each.key: each.version for each in store.shared_values(prefix)}
    return found
