"""Sends the messages in bursts, strikes in the middle of each, and at the end gathers the evidence."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from chaos.brokers import Kafka, RabbitMQ, Sqs
from chaos.evidence import Evidence
from chaos.faults import catalogue, draw_faults
from chaos.fleet import BEFORE_COMMIT, HEARTBEAT_TIMEOUT, LONGEST_START, Member
from chaos.journal import is_in_a_run, read_journals
from chaos.messages import draw_messages
from chaos.operator import Operator
from tests.servers.waiting import wait_until

GAP = 1.2
"""Seconds from one fault to the next. Most take longer than that to pass, so they overlap."""
PATIENT_HEARTBEAT_TIMEOUT = 12
"""Where no worker may be taken for dead, a busy machine must not be enough for that."""
PATIENCE = 90
"""With no progress for this long, what is left is stuck. Jobs that were rescued twice may wait a minute."""
EXPOSING_SABOTAGE = [f"kill a trigger of {broker} {BEFORE_COMMIT}" for broker in ("rabbitmq", "sqs")]


class Blow(NamedTuple):
    kind: str
    at: float
    landed: bool
    """False for a trap that nothing walked into."""


@dataclass
class Plan:
    seed: int
    messages: int
    faults: int
    sabotage: str | None = None
    each: int = 3
    """How many triggers, and how many workers."""
    spared: tuple[str, ...] = ()
    """Kinds of fault to leave out."""
    first: tuple[str, ...] = ()
    """Kinds of fault to begin with."""
    has_tenants: bool = False
    outages_only: bool = False
    """Strikes only the database, and then demands that no worker is taken for dead."""


class Campaign:
    """The brokers' servers are running already. Logs and journals go in `folder`."""

    def __init__(self, plan, folder, store, *, kafka, rabbitmq, sqs, tell=print):
        self._plan = plan
        self._folder = folder
        self._store = store
        self._tell = tell
        self._brokers = {"kafka": Kafka(kafka), "rabbitmq": RabbitMQ(rabbitmq), "sqs": Sqs(sqs)}
        self._members = []
        self._began = time.monotonic()

    def run(self):
        """Returns the evidence and the blows."""
        plan = self._plan
        seconds = max(plan.faults * GAP, plan.messages / 5000)
        during, last = draw_messages(plan.seed, plan.messages, seconds, bool(self._store.add_to_ledger))
        with ExitStack() as running:
            self._start(running)
            with Operator(plan.seed, running.enter_context(self._store.link()).url) as operator:
                struck = self._strike_all(during)
            self._offer(last)
            left = self._wait_for_the_end()
            self._stop()
        blows = [Blow(kind, at, sprung is None or sprung()) for kind, at, sprung in struck]
        return self._gather(during + last, left, operator), blows

    def _start(self, running):
        plan = self._plan
        setting = {name: running.enter_context(broker).setting for name, broker in self._brokers.items()} | {
            "folder": str(self._folder),
            "messages": plan.messages,
            "sabotage": plan.sabotage,
            "has_tenants": plan.has_tenants,
            "heartbeat_timeout": PATIENT_HEARTBEAT_TIMEOUT if plan.outages_only else HEARTBEAT_TIMEOUT,
            "add_to_ledger": self._store.add_to_ledger,
        }
        for role in ("worker", "trigger"):
            for number in range(1, plan.each + 1):
                link = running.enter_context(self._store.link())
                self._members.append(running.enter_context(Member(role, number, link, self._folder, setting)))
        self._wait_for_processes(self._members)

    def _strike_all(self, messages):
        plan = self._plan
        kinds = catalogue(self._members, self._store, self._brokers, self._folder)
        kinds = [
            kind
            for kind in kinds
            if kind.name not in plan.spared and (kind.is_outage or not plan.outages_only)
        ]
        faults = draw_faults(
            plan.seed, plan.faults, kinds, EXPOSING_SABOTAGE if plan.sabotage else plan.first
        )
        # The first burst has no fault: it shows that every binding is consuming.
        edges = [len(messages) * n // (len(faults) + 1) for n in range(len(faults) + 2)]
        self._offer(messages[: edges[1]])
        self._wait_for_the_end()
        struck, latest = [], {}
        with ThreadPoolExecutor(len(faults) + 1) as threads:
            for number, fault in enumerate(faults, 1):
                self._wait_for_target(fault, latest.get(fault.target))
                self._offer(messages[edges[number] : edges[number + 1]])
                time.sleep(fault.delay)
                self._wait_for_a_run(fault.target)
                label = f"{number}/{len(faults)} {_describe(fault)}"
                latest[fault.target] = strike = threads.submit(self._strike, fault, label)
                struck.append((fault.kind.name, time.time(), strike))
                time.sleep(GAP - fault.delay)
        return [(kind, at, strike.result()) for kind, at, strike in struck]

    def _strike(self, fault, label):
        self._note(label)
        sprung = fault.kind.strike(fault.target, fault.seconds)
        self._log(f"{label}: {'set' if sprung else 'over'}")
        return sprung

    def _wait_for_a_run(self, target):
        """A worker is struck in the middle of a handler, unless another fault keeps it idle."""
        if isinstance(target, Member) and target.role == "worker":
            deadline = time.monotonic() + 2 * GAP
            while not is_in_a_run(self._folder, target.pid) and time.monotonic() < deadline:
                time.sleep(0.01)

    def _wait_for_target(self, fault, last_strike):
        """Faults overlap, but not on one target: a process that is still starting has nothing to lose."""
        if last_strike:
            last_strike.result()
        self._wait_for_processes([member for member in self._members if member is fault.target])

    def _wait_for_processes(self, members):
        for member in members:
            wait_until(member.is_running, LONGEST_START, f"{member.name} to start")

    def _offer(self, messages):
        for name, broker in self._brokers.items():
            broker.offer([message for message in messages if message.broker == name])

    def _wait_for_the_end(self):
        """Returns what is left where, which is nothing unless it is stuck."""
        before, progress_at, told_at = {}, time.monotonic(), time.monotonic()
        while (left := self._left()) and time.monotonic() - progress_at < PATIENCE:
            if left != before:
                before, progress_at = left, time.monotonic()
            if time.monotonic() - told_at > 10:
                told_at = time.monotonic()
                self._note("waiting for " + ", ".join(f"{count:,} {where}" for where, count in left.items()))
            time.sleep(0.5)
        return left

    def _left(self):
        """The first stage of a message's way that is not clear, so that none slips between two looks."""
        brokers = self._brokers.items()
        stages = [
            lambda: {f"unsent to {name}": broker.unsent() for name, broker in brokers},
            lambda: {f"unacknowledged in {name}": broker.left() for name, broker in brokers},
            lambda: {"unfinished in the store": self._store.unfinished()},
        ]
        for stage in stages:
            if left := {where: count for where, count in stage().items() if count}:
                return left
        return {}

    def _stop(self):
        self._note("stopping the fleet")
        self._wait_for_processes(self._members)
        for member in self._members:
            member.retire()
        with ThreadPoolExecutor(len(self._members)) as threads:
            list(threads.map(Member.stop, self._members))

    def _gather(self, messages, left, operator):
        return Evidence(
            messages=messages,
            confirmed={n: at for broker in self._brokers.values() for n, at in broker.confirmed.items()},
            jobs=self._store.jobs(),
            runs=read_journals(self._folder),
            ledger=self._store.ledger(),
            arrivals=self._brokers["kafka"].arrivals(),
            left=left,
            cancelled=operator.cancelled,
            retried=operator.retried,
            mishaps=[mishap for member in self._members for mishap in member.mishaps],
            charges=self._store.charges(),
            workers_were_struck=not self._plan.outages_only,
            clock_lag=self._store.clock_lag,
        )

    def _note(self, text):
        self._tell(self._log(text))

    def _log(self, text):
        line = f"{time.strftime('%H:%M:%S')} {time.monotonic() - self._began:6.1f} s  {text}"
        with (self._folder / "campaign.log").open("a") as log:
            print(line, file=log)
        return line


def _describe(fault):
    details = [fault.target.name] if isinstance(fault.target, Member) else []
    details += [f"{fault.seconds:.1f} s"] if fault.seconds else []
    return ", ".join([fault.kind.name, *details])
