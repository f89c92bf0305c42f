"""Tells the fleet that this process is alive, and notices when the fleet has taken it for dead."""

import logging
import math
import os
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from nexjob_core.errors import Conflict, OutdatedSchema, SchemaError, StoreLost
from nexjob_core.fleet.presence import Census
from nexjob_core.fleet.processes import serving_since, settings_to_store
from nexjob_core.fleet.shared import ANNOUNCED, PROCESSES
from nexjob_core.fleet.values import BindingState, JobSettings, Kind, Process, Role, WorkerState
from nexjob_core.policies.settings import AppSettings
from nexjob_core.store import ABSENT, Put, Store
from nexjob_core.store.reserve import on_reserved_connection
from nexjob_core.support.backoff import tries
from nexjob_core.support.loop import Loop

log = logging.getLogger("nexjob")

RATE_WINDOW = 60.0
BEATS_BETWEEN_SCHEMA_CHECKS = 6

Describe = Callable[[], tuple[WorkerState | None, tuple[BindingState, ...]]]


class Announcement(NamedTuple):
    """What a process stores of its app as it joins, for the processes that have none of the app's code."""

    puts: Sequence[Put]
    jobs: Mapping[str, JobSettings]
    schedules: tuple[str, ...] = ()
    role: Role | None = None
    declares: Mapping[Kind, tuple[str, ...]] = {}


class Membership(Protocol):
    """What a worker needs to know of its process's place in the fleet."""

    id: str
    interval: float

    @property
    def fresh(self) -> bool: ...


class Heartbeat:
    def __init__(
        self,
        store: Store,
        settings: AppSettings,
        announce: Callable[[], Announcement],
        describe: Describe,
        on_joined: Callable[[], None],
    ) -> None:
        self._store = store
        self._app = settings.app
        self._timeout = settings.heartbeat_timeout
        self._announce = announce
        self._announced = Announcement((), {})
        self._describe = describe
        self._on_joined = on_joined
        # At least three beats in a timeout, so that one lost beat costs nothing.
        self.interval = min(settings.heartbeat_interval, self._timeout / 3)
        self.id = _new_id()
        self.started_at: float | None = None
        self.fatal: SchemaError | None = None
        """Why this process cannot go on, if its store is gone or has been upgraded beyond it."""
        self._beats = count(1)
        self._owes_census = self._found_idle = False
        self._server_started: float | None = None
        self._version = ABSENT
        self._reported: Process | None = None
        self._last_beat = -math.inf
        self._quiet_until = math.inf
        self._stored = deque[tuple[float, dict[str, BindingState]]]([(time.monotonic(), {})])
        self.loop = Loop("The heartbeat", self._beat, finish=self._leave, longest_wait=min(self.interval, 1))

    @property
    def fresh(self) -> bool:
        """Whether its last beat is recent enough that no other process can have taken it for dead."""
        return time.monotonic() - self._last_beat < self._timeout

    @property
    def may_judge_others(self) -> bool:
        """Whether it may take others for dead. After an outage, they first get time to report in."""
        return self.fresh and time.monotonic() >= self._quiet_until and not self._overdue(time.monotonic())

    def _beat(self) -> float:
        with self._calling_store():
            return self._report()

    def _report(self) -> float:
        app, store = self._app, self._store
        began, info = time.monotonic(), store.info()
        if self.started_at is None:
            self._found_idle = not store.minutes(app, info.now - 60)
            self.started_at = info.now
        if info.up_since != self._server_started:
            serving_since(store, app)  # so that a new server is noticed now, and not only at a rescue
            self._server_started = info.up_since
        if is_joining := self._version == ABSENT:
            self._announced = self._announce()
        worker, bindings = self._describe()
        process = Process(
            socket.gethostname(),
            os.getpid(),
            store.session,
            self.started_at,
            self._timeout,
            worker,
            self._with_rates(bindings),
            self._announced.schedules,
            self._announced.role,
            dict(self._announced.declares),
            self.interval,
            self._found_idle,
        )
        puts = [PROCESSES.put(app, self.id, process, expected=self._version)]
        if is_joining:
            puts += [*self._announced.puts, *self._job_settings()]
        try:
            store.put(puts)
        except Conflict:
            self._recover()
            return 0
        self._note_contact(began)
        self._version, self._reported = puts[0].version, process
        if next(self._beats) % BEATS_BETWEEN_SCHEMA_CHECKS == 0:
            self._check_schema()
            self._restore_settings()
            self._owes_census = True
        if is_joining or self._owes_census:
            self._take_census()
        return self.interval

    def _take_census(self, leaver: Process | None = None) -> None:
        self._owes_census = True
        with suppress(Conflict):  # it is still owed
            Census(self._store, self._app).record(self._store.info().now, leaver)
            self._owes_census = False

    def _restore_settings(self) -> None:
        """Stores our settings again where another version's have replaced them, as a canary's may have."""
        ours = {put.key: put.value for put in self._announced.puts}
        puts = [
            Put(stored.key, ours[stored.key], stored.version)
            for prefix in (kind.key(self._app, "") for kind in ANNOUNCED)
            if any(key.startswith(prefix) for key in ours)
            for stored in self._store.shared_values(prefix)
            if ours.get(stored.key, stored.value) != stored.value
        ]
        if puts:
            with suppress(Conflict):
                self._store.put(puts)

    def _check_schema(self) -> None:
        try:
            self._store.migrate(apply=False)
        except OutdatedSchema:
            pass  # another build of this version has installed its own functions, which work too
        except SchemaError as error:
            self.fatal = error
            raise

    def _with_rates(self, bindings: tuple[BindingState, ...]) -> tuple[BindingState, ...]:
        now, samples = time.monotonic(), self._stored
        while len(samples) > 1 and now - samples[1][0] >= RATE_WINDOW:
            samples.popleft()
        then, before = samples[0]
        samples.append((now, {state.name: state for state in bindings}))
        elapsed = max(now - then, 1)
        return tuple(_with_rate(state, before.get(state.name), elapsed) for state in bindings)

    def _note_contact(self, began: float) -> None:
        now, was_fresh = time.monotonic(), self.fresh
        if self._quiet_until == math.inf:
            # A process whose beat has failed tries again within a second.
            self._quiet_until = now + min(self.interval, 2)
        elif self._overdue(now):
            self._quiet_until = now + self._timeout
        self._last_beat = began
        if not was_fresh:
            self._on_joined()

    def _overdue(self, now: float) -> bool:
        return now - self._last_beat > (self.interval + self._timeout) / 2

    def _recover(self) -> None:
        """Our stored heartbeat has changed: either a reply was lost, or we were taken for dead."""
        if ours := PROCESSES.read(self._store, self._app).get(self.id):
            self._version = ours.version
            return
        log.warning("This process was silent for too long, so other workers took its jobs. It starts afresh.")
        # Under a new id, so that a rescue still under way cannot take what we claim from now on.
        self._last_beat, self.id, self._version = -math.inf, _new_id(), ABSENT

    def _leave(self) -> None:
        if self._version != ABSENT:
            with self._calling_store():
                self._store.put([PROCESSES.put(self._app, self.id, None), *self._job_settings()])
                for _ in tries():  # no other process can tell that this one left in good order
                    self._take_census(self._reported)
                    if not self._owes_census:
                        break

    def _job_settings(self) -> list[Put]:
        is_worker = self._describe()[0] is not None
        return settings_to_store(self._store, self._app, self._announced.jobs, self.id, is_worker=is_worker)

    @contextmanager
    def _calling_store(self) -> Iterator[None]:
        try:
            with on_reserved_connection():
                yield
        except StoreLost as error:
            self.fatal = error
            raise


def _with_rate(state: BindingState, before: BindingState | None, elapsed: float) -> BindingState:
    stored, routed = (before.stored, before.routed) if before else (0, {})
    routed_rates = {job: (count - routed.get(job, 0)) / elapsed for job, count in state.routed.items()}
    return replace(state, rate=(state.stored - stored) / elapsed, routed_rates=routed_rates)


def _new_id() -> str:
    return f"{socket.gethostname()[:40]}:{os.getpid()}:{secrets.token_hex(3)}"
