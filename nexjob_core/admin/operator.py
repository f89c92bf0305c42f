"""All that one person or program can do to an app. Python, the commands and the dashboard each use it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import tzinfo

from nexjob_core.admin import controls
from nexjob_core.admin.filters import Filters, checked, described, selection_of
from nexjob_core.admin.found import FoundJobs
from nexjob_core.admin.names import Declared, Names
from nexjob_core.admin.recording import LONGEST_TEXT, Actor, Recording, recorded
from nexjob_core.admin.tenants import tenant_label
from nexjob_core.errors import ConfigError
from nexjob_core.fleet.gaps import acknowledge_gaps, gaps_text
from nexjob_core.fleet.shared import BREAKER_SETTINGS, GAPS
from nexjob_core.fleet.values import Kind
from nexjob_core.store import Store
from nexjob_core.support.text import storable


class Operator:
    """Each action checks the name that it is given, and leaves a record in the audit trail."""

    def __init__(self, store: Store, app: str, declared: Declared, actor: Actor) -> None:
        self.names = Names(store, app, declared)
        self._store, self._app, self._declared, self._actor = store, app, declared, actor

    def find(
        self, filters: Filters, spelt: Callable[[str], str] = str, zone: tzinfo | None = None
    ) -> FoundJobs:
        """For errors, `spelt` gives a filter's name as it was written. A time with no zone is in `zone`."""
        values = checked(filters, self.names, spelt, zone)
        return FoundJobs(described(values), selection_of(values, self.names), self._store, self._actor)

    def set_queue_paused(self, name: str, paused: bool) -> str:
        """Returns a sentence that says what it did, as do the other pauses."""
        queue = self.names.queue(name)
        with self.recorded(f"queues {_verb(paused)}", {"queue": queue}) as record:
            changed = controls.set_paused(self._store, self._app, queue, paused, self._actor.saw_at)
            return _paused(record, queue, paused, changed)

    def reset_breaker(self, name: str, tenant: str | None = None) -> str:
        """Returns a sentence that says what it did."""
        store, app, queue = self._store, self._app, self.names.queue(name)
        self.names.refuse_removed(Kind.BREAKER, queue)
        if tenant is None:
            with self.recorded("queues reset", {"queue": queue}):
                return controls.reset_breaker(store, app, queue, self._actor.saw_at)
        breakers = BREAKER_SETTINGS.values(store, app).get(queue), self._declared.breakers.get(queue)
        if not any(breaker and breaker.per_tenant for breaker in breakers):
            raise ConfigError(f"{queue} has no breaker with per_tenant=True. Leave out the tenant.")
        with self.recorded("queues reset", {"queue": queue, "tenant": tenant_label(tenant)}):
            return controls.reset_tenants_breaker(store, app, queue, tenant, self._actor.saw_at)

    def set_binding_paused(self, name: str, paused: bool) -> str:
        self.names.refuse_removed(Kind.BINDING, name)
        with self.recorded(f"bindings {_verb(paused)}", {"binding": self.names.binding(name)}) as record:
            changed = controls.set_binding_paused(self._store, self._app, name, paused, self._actor.saw_at)
            return _paused(record, name, paused, changed, " Its triggers follow within a few seconds.")

    def forget(self, kind: Kind, name: str) -> str:
        """Returns a sentence that says what it did."""
        name = self.names.of(kind, name)
        with self.recorded(f"{kind}s forget", {kind.value: name}):
            controls.forget(self._store, self._app, kind, name, self._declared.names(kind))
        return f"Forgot the {kind} {name}. No job or stored position was deleted."

    def acknowledge_gaps(self, name: str) -> str:
        """Returns what the gaps were."""
        if GAPS.get(self._store, self._app, self.names.binding(name)) is None:
            return f"{name} has no gap to acknowledge."
        with self.recorded("bindings acknowledge", {"binding": name}) as record:
            gap = acknowledge_gaps(self._store, self._app, name, self._actor.saw_at)
            record.note = f"{gaps_text(gap)}: {storable(gap.text, LONGEST_TEXT)}"
        return f"Acknowledged for {name}: {record.note}"

    def renew_id(self) -> str:
        with self.recorded("bindings renew-id", {}):
            return controls.renew_id(self._store, self._app)

    def set_schedule_paused(self, name: str, paused: bool) -> str:
        schedule = self.names.schedule(name)
        with self.recorded(f"schedules {_verb(paused)}", {"schedule": name}) as record:
            changed = controls.set_schedule_paused(
                self._store, self._app, name, schedule, paused, self._actor.saw_at
            )
            return _paused(record, name, paused, changed)

    def run_schedule(self, name: str) -> tuple[int, str]:
        """Returns the id and the name of the job."""
        schedule = self.names.schedule(name)
        with self.recorded("schedules run", {"schedule": name}, takes_jobs=True) as record:
            id = controls.run_schedule(self._store, name, schedule)
            record.note = f"job {id}"
            record.took(1)
        return id, schedule.job.name

    def recorded(
        self, action: str, target: dict[str, str], *, takes_jobs: bool = False
    ) -> AbstractContextManager[Recording]:
        """Also for the commands whose actions need a binding's code, such as `seek` and `send`."""
        return recorded(self._store, self._app, self._actor, action, target, takes_jobs=takes_jobs)


def _paused(record: Recording, name: str, paused: bool, changed: bool, then: str = "") -> str:
    if changed:
        return f"{_verb(paused).capitalize()}d {name}.{then}"
    record.note = "no change"
    return f"{name} was {'already' if paused else 'not'} paused, so nothing has changed."


def _verb(paused: bool) -> str:
    return "pause" if paused else "resume"
