"""The way that messages go: from each binding, through its jobs' queues, to their destinations."""

from collections import Counter, defaultdict
from typing import NamedTuple

from nexjob_core.admin.loads import Load
from nexjob_core.admin.overview import BindingOverview, Overview
from nexjob_core.admin.search import envelopes
from nexjob_core.dashboard.request import PageRequest
from nexjob_core.fleet.presence import Presence
from nexjob_core.fleet.shared import JOBS, WIRINGS
from nexjob_core.fleet.values import Kind, Wiring
from nexjob_core.jobs.outbound import outbound_queue, sender_name
from nexjob_core.policies.breaker import Stage
from nexjob_core.store import LIVE, State, Where
from nexjob_core.support import validation

MOST_BINDINGS = 12
MOST_STEPS = 6
LATEST = 400
SAMPLE = 25
SAMPLE_KEPT = 15.0


class Leg(NamedTuple):
    """One way that messages are sent: by a job or a forwarding binding, to one address."""

    job: str | None
    binding: str | None
    sender: str
    address: str


class Exit(NamedTuple):
    sender: str
    address: str
    state: str
    load: Load
    """That of all the connector's outbound messages."""
    rate: float
    estimated: bool
    """The store counts by connector, so a rate is exact only if no other leg or binding shares that."""


class Step(NamedTuple):
    queue: str
    name: str
    state: str
    load: Load
    exits: list[Exit]
    inflow: float | None
    """The rate at which this row's binding makes the job."""
    share: float
    """The store counts by job. Of a job that several bindings feed, each is given a part, by its inflow."""


class Stream(NamedTuple):
    """One row of the diagram. With no binding, it has the jobs that are enqueued directly."""

    binding: BindingOverview | None
    broker: str
    steps: list[Step]
    more: int


class Flow:
    def __init__(self, request: PageRequest, overview: Overview) -> None:
        self._request = request
        self._overview = overview
        self._outbound = outbound_queue(request.app)
        self._loads = request.readings.loads(request.now)
        self._queues = {queue.name: queue for queue in overview.queues}
        self._unserved = {(each.queue, each.name) for each in overview.unserved}
        self._removed_jobs = {each.name for each in overview.removed if each.kind is Kind.JOB}
        self._jobs = JOBS.values(request.store, request.app)
        self._wirings = WIRINGS.values(request.store, request.app)
        self._forwards = [
            Leg(None, binding, sender_name(connector), address)
            for binding, wiring in self._wirings.items()
            for connector, address in wiring.forwards
        ]
        self._inflows: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self._legs = request.readings.shared("legs", self._sample_legs, SAMPLE_KEPT)

    def streams(self) -> list[Stream]:
        wirings = self._wirings
        bindings = [binding for binding in self._overview.bindings if binding.state != Presence.REMOVED]
        job_types = {
            binding.name: self._job_types(binding, wirings.get(binding.name)) for binding in bindings
        }
        for binding in bindings:
            for queue, name in job_types[binding.name]:
                self._inflows[queue, name].append(binding.job_rates.get(name, 0))
        troubled_first = sorted(bindings, key=lambda binding: binding.state == "receiving")
        streams = [
            self._stream(binding, wirings.get(binding.name), job_types[binding.name])
            for binding in sorted(troubled_first[:MOST_BINDINGS], key=lambda binding: binding.name)
        ]
        bound = {job_type for each in job_types.values() for job_type in each}
        others = [
            job_type for job_type in self._loads if job_type not in bound and job_type[0] != self._outbound
        ]
        return [*streams, self._stream(None, None, others)] if others else streams

    def _job_types(self, binding: BindingOverview, wiring: Wiring | None) -> list[tuple[str, str]]:
        senders = {sender_name(connector) for connector, _ in wiring.forwards} if wiring else set()
        default = validation.queue_name(self._request.app, None)
        declared = {name: self._jobs[name].queue if name in self._jobs else default for name in binding.jobs}
        return [
            (self._outbound if name in senders else (wiring and wiring.queue) or queue, name)
            for name, queue in declared.items()
        ]

    def _stream(
        self, binding: BindingOverview | None, wiring: Wiring | None, job_types: list[tuple[str, str]]
    ) -> Stream:
        busiest = sorted(
            job_types,
            key=lambda job_type: (-self._loads[job_type].unfinished, -self._loads[job_type].rate, job_type),
        )
        forwards = [leg for leg in self._forwards if binding and leg.binding == binding.name]
        steps = []
        for queue, name in sorted(busiest[:MOST_STEPS]):
            legs = [leg for leg in forwards if leg.sender == name] + [
                leg for leg in self._legs if leg.job == name
            ]
            inflow = binding.job_rates.get(name, 0) if binding else None
            share = 1.0 if inflow is None else _share(inflow, self._inflows[queue, name])
            exits = [self._exit(leg, share) for leg in sorted(legs, key=lambda leg: leg.address)[:MOST_STEPS]]
            state = self._state(queue, name, "active")
            steps.append(Step(queue, name, state, self._loads[queue, name], exits, inflow, share))
        return Stream(binding, wiring.broker if wiring else "", steps, len(job_types) - len(steps))

    def _exit(self, leg: Leg, of_job: float) -> Exit:
        job_type = self._outbound, leg.sender
        sharing = [count for other, count in self._legs.items() if other.sender == leg.sender]
        load, share = self._loads[job_type], self._legs[leg] / max(sum(sharing), 1)
        state = self._state(*job_type, "sending")
        share *= of_job if leg.binding is None else 1  # a forward is sampled by its binding already
        return Exit(leg.sender, leg.address, state, load, load.rate * share, len(sharing) > 1 or of_job < 1)

    def _state(self, queue: str, name: str, when_well: str) -> str:
        found, load = self._queues.get(queue), self._loads[queue, name]
        if name in self._removed_jobs:
            return "removed"
        if found and found.paused:
            return "paused"
        if found and found.breaker and found.breaker is not Stage.CLOSED:
            return found.breaker
        if (queue, name) in self._unserved:
            return "no worker"
        if load.errors:
            return "failing" if load.errors > load.rate else "errors"
        return when_well if load.rate or load.unfinished else "idle"

    def _sample_legs(self) -> Counter[Leg]:
        """A job names its destinations only as it runs, so they are learnt from its latest messages."""
        store, app, known = self._request.store, self._request.app, self._request.readings.legs
        present = {t.state for t in self._request.readings.job_counts() if t.queue == self._outbound}
        # Sent ones are found by an index. Others would cost a walk through all unfinished jobs.
        states = (State.SUCCEEDED,) if State.SUCCEEDED in present else tuple(present & set(LIVE))
        where = Where(app=app, queues=(self._outbound,), states=states)
        latest = store.find(where, limit=LATEST, newest_first=True)
        of_bindings = Counter((job.binding, job.name) for job in latest)
        legs = Counter({leg: of_bindings[leg.binding, leg.sender] for leg in self._forwards})
        published = [job for job in latest if job.binding is None]
        stride = len(published) // SAMPLE + 1
        sent = [
            (each.job.follows or 0, each.job.name, envelope.to or "")
            for each, envelope in envelopes(store, app, published[::stride])
        ]
        parents = store.find(Where(app=app, ids=tuple({parent for parent, _, _ in sent})), limit=SAMPLE)
        names = {job.id: job.name for job in parents}
        for parent, sender, address in sent:
            legs[Leg(names.get(parent), None, sender, address)] += stride
        # Those seen earlier stay on show, so that a rare destination does not come and go.
        legs.update(dict.fromkeys(known, 0))
        known[:] = list(legs)[:LATEST]
        return legs


def _share(inflow: float, inflows: list[float]) -> float:
    return inflow / sum(inflows) if any(inflows) else 1 / len(inflows)
