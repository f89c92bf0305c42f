"""Seeded simulations of a fleet: workers, triggers and an operator take turns at random on a real store."""

import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from nexjob_core import Retry, State, StoreUnavailable, Throttle
from nexjob_core.admin import controls
from nexjob_core.admin.actions import CANCEL, DELETE, RETRY_OUT_OF_ORDER
from nexjob_core.admin.selection import Selection
from nexjob_core.maintenance.cancel import finish_cancelling
from nexjob_core.maintenance.promote import promote
from nexjob_core.maintenance.rescue import rescue_transitions
from nexjob_core.store import LIVE, Where
from nexjob_core.worker.pace import Pace
from tests.support import all_jobs, counts

KEYS = [None, 0, 0, 0, 32, 64, 1, 33, 2, -5]


class Hopeless(Exception):
    pass


class Simulation:
    def __init__(self, fleet, seed, tenants=(None,)):
        self.tenants = tenants
        self.fleet, self.store, self.chance = fleet, fleet.store, random.Random(seed)
        self.runs_ahead = seed % 4 == 3
        retry = Retry(attempts=1000, backoff=0.05, never_on=[Hopeless])
        throttle = Throttle("each", rate=50, per_tenant=True) if any(tenants) and seed % 3 else None
        on_failure = "hold" if seed % 2 else "continue"
        fleet.declare(retry=retry, on_failure=on_failure, run_ahead=self.runs_ahead, throttle=throttle)
        fleet.on_start = self.check_start
        self.workers = [fleet.worker(concurrency) for concurrency in (40, 40, 3)]
        self.key_of, self.order = {}, defaultdict(list)
        self.returned, self.excused, self.violations = Counter(), set(), []

    def check_start(self, worker, job):
        if (key := self.key_of[job.id]) is None or worker not in self.workers:
            return
        if beside := [id for each in self.workers for id in each.running if self.key_of[id] == key]:
            self.violations.append(f"{job.id} began beside {beside}")
        earlier = tuple(self.order[key][: self.order[key].index(job.id)])
        for each in all_jobs(self.fleet.app, ids=earlier[-30:]) if earlier else ():
            has_run_ahead = self.runs_ahead and each.state is State.PROCESSING and self.returned[each.id]
            if (each.state in LIVE or each.holds_key) and not has_run_ahead:
                self.violations.append(f"{job.id} began before {each}")

    def receive(self):
        keys = self.chance.choices(KEYS, k=self.chance.choice([1, 5, 30]))
        unusual = self.chance.choice([{}] * 12 + [{"queue": "other"}, {"stream": None}, {"delay": 0.1}])
        unusual = unusual | {"tenant": self.chance.choice(self.tenants) if any(self.tenants) else None}
        for id, key in zip(self.fleet.receive(*keys, **unusual), keys, strict=True):
            self.key_of[id] = key
            self.order[key].append(id)

    def step(self):
        with suppress(StoreUnavailable):
            self.chance.choice(self.workers).step()

    def end(self, worker=None, trouble=0.08):
        worker = worker or self.chance.choice(self.workers)
        for id in [id for id in worker.running if self.chance.random() < 0.8]:
            error = self.chance.choice([ValueError(), Hopeless()]) if self.chance.random() < trouble else None
            self.returned[id] += error is None
            worker.end(id, error=error)

    def pass_time(self):
        self.fleet.pass_time(self.chance.choice([0.002] * 6 + [0.03, 0.3]))
        promote(self.store, "shop", lambda: None)
        finish_cancelling(self.store, "shop")

    def operate(self):
        ids = tuple(self.chance.sample(list(self.key_of)[-60:], min(len(self.key_of), 3)))
        self.excused.update(ids)
        self.chance.choice([CANCEL, DELETE]).apply(self.store, Selection(Where(app="shop", ids=ids)))

    def retry(self):
        for job in all_jobs(self.fleet.app, states=(State.FAILED,)):
            RETRY_OUT_OF_ORDER.apply(self.store, Selection(Where(app="shop", ids=(job.id,))))
            if not job.holds_key:
                self.order[job.order_hash].remove(job.id)
                self.order[job.order_hash].append(job.id)

    def pause(self, paused=None):
        paused = self.chance.random() < 0.3 if paused is None else paused
        controls.set_paused(self.store, "shop", "shop.default", paused)

    def crash(self):
        dead = self.workers.pop(self.chance.randrange(3))
        jobs = self.store.in_flight("shop", dead.name)
        self.excused.update(job.id for job in jobs)
        declared = {"book": self.fleet.app.jobs["book"].settings}
        assert all(self.store.transition(rescue_transitions("shop", dead.name, jobs, declared)))
        self.workers.append(self.fleet.worker(40))
        if self.chance.random() < 0.5:  # it was only frozen, and tries to go on
            dead.end(*dead.running)
            dead.dispatcher.stop_claiming()
            with suppress(StoreUnavailable):
                dead.step()

    def lose_a_reply(self):
        self.store.lose_a_reply_to_results()
        self.end(worker := self.chance.choice(self.workers))
        worker.step()
        self.store.hooks.clear()

    def check_the_store(self):
        jobs, app = all_jobs(self.fleet.app), self.fleet.app
        assert self.store.verify() == []
        assert counts(app) == Counter(job.state for job in jobs)
        for state in LIVE:
            expected = [job.id for job in jobs if job.state is state]
            assert [job.id for job in all_jobs(app, states=(state,))] == expected
            assert self.store.count(Where(app="shop", states=(state,))) == len(expected)

    def finish(self):
        self.pause(False)
        for _ in range(600):
            self.retry()
            if not counts(self.fleet.app).keys() & LIVE:
                return
            self.fleet.pass_time(0.2)
            self.pass_time()
            for worker in self.workers * 3:
                worker.step()
                self.end(worker, trouble=0)
        raise AssertionError(f"These are stuck: {all_jobs(self.fleet.app, states=LIVE)[:5]}")


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(2, 60))]
)
def test_every_job_runs_once_and_in_order_whatever_happens(fleet, seed):
    simulate(Simulation(fleet, seed))


@pytest.mark.stores("postgres")
@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(2, 40))]
)
def test_so_does_every_job_with_a_tenant(fleet, seed, monkeypatch):
    # These handlers take a while, and would otherwise seldom run from the log.
    monkeypatch.setattr(Pace, "is_quick", property(lambda pace: not pace.is_slow))
    simulate(Simulation(fleet, seed, ("a", "a", "b", "c", "", None)))


def simulate(it):
    weights = {it.step: 60, it.end: 50, it.pass_time: 20, it.receive: 6, it.operate: 3, it.retry: 2}
    weights |= {it.pause: 1, it.crash: 1, it.lose_a_reply: 1, it.check_the_store: 2}
    it.receive()
    for act in it.chance.choices(list(weights), list(weights.values()), k=700):
        act()
    it.finish()

    assert it.violations == []
    it.check_the_store()
    states = {job.id: job.state for job in all_jobs(it.fleet.app)}
    plain = it.key_of.keys() - it.excused
    assert len(plain) > 100
    assert {(states[id], it.returned[id]) for id in plain} == {(State.SUCCEEDED, 1)}
