"""Decides whether a binding may take messages: a pause, its backlog, its lease and rival bindings."""

from collections.abc import Iterable
from shlex import quote

from nexjob_core.errors import ConfigError
from nexjob_core.fleet.heartbeat import Heartbeat
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import PAUSED_BINDINGS
from nexjob_core.intake.backlog import Backlog
from nexjob_core.intake.binding import Binding
from nexjob_core.intake.lease import Lease
from nexjob_core.store import Store


class FlowControl:
    def __init__(self, store: Store, binding: Binding, heartbeat: Heartbeat) -> None:
        self._store = store
        self._binding = binding
        self._heartbeat = heartbeat
        self.backlog = Backlog(
            binding.app, binding.name, binding.max_backlog, has_tenants=bool(binding.tenant)
        )
        exclusive = binding.trigger.is_exclusive(binding.order)
        self.lease = Lease(binding.app, binding.qualified_sources if exclusive else [])
        self.is_paused = False
        self._others: list[str] = []
        self.found: set[str] = set()
        """The sources that are known to match the trigger's pattern, if it has one."""
        self._has_asked = binding.trigger.pattern is None

    def find_sources(self) -> None:
        """Asks the broker once. Later sources are met in `admit`."""
        if not self._has_asked:
            self.found.update(self._binding.trigger.find_sources(self._binding.context(self._store)))
            self._has_asked = True

    def admit(self, sources: Iterable[str]) -> None:
        """Refuses a new source that an older binding's pattern matches too."""
        if new := set(sources) - self.found:
            self.refuse_rival(new)
            self.found |= new

    def review(self) -> None:
        self.is_paused = self._binding.name in PAUSED_BINDINGS.read(self._store, self._binding.app)

    def count_consumers(self) -> None:
        name, processes = self._binding.name, live_processes(self._store, self._binding.app)
        self._others = [
            id
            for id, process in processes.items()
            if id != self._heartbeat.id
            and any(b.name == name and b.lag is not None for b in process.bindings)
        ]

    def share_of(self, lag: int | None) -> int | None:
        """A queue tells every consumer its whole length.

        Each reports its share, so that the fleet's sum is right.
        """
        if lag is None or not self._others:
            return lag
        return (lag + sum(other > self._heartbeat.id for other in self._others)) // (len(self._others) + 1)

    def why_closed(self) -> str | None:
        if self.is_paused:
            return f"It was paused by hand. Run: nexjob bindings resume {quote(self._binding.name)}"
        if self.backlog.room(self._store) <= 0:
            return self.backlog.why_full
        return None

    def acquire(self) -> str | None:
        """Takes the lease if one is needed, or returns the process that has it."""
        return None if self.has_lease() else self.lease.acquire(self._store, self._heartbeat.id)

    def has_lease(self) -> bool:
        return self.lease.is_owned(self._store, self._heartbeat.id)

    def is_caught_up(self, process: str) -> bool:
        found = live_processes(self._store, self._binding.app).get(process)
        return bool(found and any(b.caught_up for b in found.bindings if b.name == self._binding.name))

    def refuse_rival(self, found: set[str]) -> None:
        """Refuses a second binding of one source.

        In two processes, two that share a job count as two versions of the same binding. In one process,
        only two patterns can get this far, and the one whose name sorts first keeps the source.
        """
        name, ours = self._binding.name, self._binding.settings
        jobs = {name for target in self._binding.targets for name in (target.job, *target.aliases)}
        started_at = self._heartbeat.started_at or 0.0
        for id, process in live_processes(self._store, self._binding.app).items():
            for rival in process.bindings:
                if id == self._heartbeat.id:
                    comes_first = rival.name < name
                else:
                    comes_first = process.started_at < started_at and jobs.isdisjoint(rival.settings.jobs)
                if comes_first and (source := ours.shared_source(rival.settings, found)):
                    self.found.add(source)  # so that it is refused before the trigger opens again
                    raise ConfigError(
                        f"{id} already binds {source} to {', '.join(rival.settings.jobs)}, and a second "
                        "binding would split its messages. Bind once, to a list of jobs."
                    )
