"""Describes an app's declarations as shared values, for the processes that have none of its code."""

import sys
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import PurePath

from nexjob_core.fleet.heartbeat import Announcement
from nexjob_core.fleet.shared import APPS, BREAKER_SETTINGS, SCHEDULE_SETTINGS, THROTTLE_SETTINGS, WIRINGS
from nexjob_core.fleet.values import BreakerSettings, Flag, Kind, Role, ThrottleSettings, Wiring
from nexjob_core.intake.binding import Binding
from nexjob_core.jobs.declarations import Declarations
from nexjob_core.support.durations import seconds


def role_of(
    program: tuple[str, ...], *, triggers: bool, workers: bool, queues: tuple[str, ...] | None
) -> Role:
    """With no `program`, the process's command line stands for it.

    Folders are left out, since each release may have its own. It is hashed, since it may hold a secret.
    """
    words = [PurePath(word).name for word in program or sys.orig_argv[1:]]
    digest = blake2b(ascii(words).encode(), digest_size=6).hexdigest()
    return Role(digest, triggers, workers, None if queues is None else frozenset(queues))


def announcement(
    app: str, declared: Declarations, bindings: Mapping[str, Binding], role: Role | None = None
) -> Announcement:
    puts = [APPS.put("", app, Flag())]
    puts += [WIRINGS.put(app, name, _wiring(binding)) for name, binding in bindings.items()]
    puts += [SCHEDULE_SETTINGS.put(app, name, each.settings) for name, each in declared.schedules.items()]
    puts += [THROTTLE_SETTINGS.put(app, name, _limits(declared, name)) for name in declared.throttles]
    for queue, breaker in declared.breakers.items():
        puts.append(BREAKER_SETTINGS.put(app, queue, BreakerSettings(breaker.failures, breaker.per_tenant)))
    jobs = {name: job.settings for name, job in declared.jobs.items()}
    declares = {Kind.QUEUE: tuple(declared_queues(declared, bindings))}
    if role is None or not role.runs_jobs:
        return Announcement(puts, jobs, (), role, declares)
    declares |= {Kind.THROTTLE: tuple(declared.throttles), Kind.BREAKER: tuple(declared.breakers)}
    return Announcement(puts, jobs, tuple(declared.schedules), role, declares)


def _wiring(binding: Binding) -> Wiring:
    forwards = tuple((each.job.partition(":")[2], each.to) for each in binding.targets if each.to is not None)
    return Wiring(type(binding.trigger.connector).__name__, binding.queue, forwards, binding.dead_letters)


def _limits(declared: Declarations, name: str) -> ThrottleSettings:
    throttle = declared.throttles[name]
    jobs = tuple(name for name, job in declared.jobs.items() if job.throttle == throttle)
    per = seconds(throttle.per, "per")
    return ThrottleSettings(throttle.concurrency, throttle.rate, per, jobs, throttle.per_tenant)


def declared_queues(declared: Declarations, bindings: Mapping[str, Binding]) -> set[str]:
    of_bindings = {binding.queue for binding in bindings.values() if binding.queue}
    return {job.settings.queue for job in declared.jobs.values()} | of_bindings | declared.breakers.keys()
