"""The same random history, in a store that has a log and in one that has only rows. Every read must agree."""

import random
from collections import Counter

import pytest

from nexjob_core.store import FINAL, LIVE, Expiry, Grant, Keep, Report, State, Where
from nexjob_core.testing.store_contract import helpers
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    NAME,
    QUEUE,
    claim,
    counts_of,
    ready_tenants,
    rows,
    tenant_counts,
    to,
)
from tests.store.conftest import SQL_BACKENDS
from tests.store.test_log import job, lease, start

KEYS = [None, 0, 32, 64, 1, -31]
STATES = [None, LIVE, FINAL, *((state,) for state in State), (State.WAITING, State.PROCESSING)]


@pytest.fixture(params=SQL_BACKENDS)
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


class Twins:
    """A job has its own id in each store, and the same number as its body in both."""

    def __init__(self, logged, plain, seed, tenants):
        self.logged, self.plain, self.tenants = logged, plain, tenants
        self.chance = random.Random(seed)
        self.twin, self.claims = {}, {}

    def enqueue(self):
        kind = self.chance.choice([{}, {}, {}, {"stream": None}, {"binding": "other"}])
        choose, tenants = self.chance.choice, self.chance.choice(self.tenants)
        jobs = [
            job(
                order_hash=key,
                key=b"%r" % key,
                tags=choose([(), ("tagged",)]),
                tenant=choose(tenants),
                **kind,
            )
            for key in self.chance.choices(KEYS, k=self.chance.choice([1, 3, 12]))
        ]
        self.twin |= zip(self.logged.enqueue(jobs), self.plain.enqueue(jobs), strict=True)

    def start_all(self):
        started = claim_all(self.logged)
        for supply in self.logged.look(APP):
            if supply.log is not None:
                started += start(self.logged, lease(self.logged, log=supply.log))
        twins = {each.id: each for each in claim_all(self.plain)}
        assert sorted(self.twin[each.id] for each in started) == sorted(twins)
        self.claims |= {each.id: (each, twins[self.twin[each.id]]) for each in started}

    def finish(self):
        results = [], []
        for id in self.some(self.claims, 9):
            state = self.chance.choice([State.SUCCEEDED] * 6 + [State.FAILED, State.ENQUEUED])
            fields = {
                "keep": self.chance.choice([Keep.ALL] * 4 + list(Keep)),
                "hold": self.chance.random() < 0.3,
                "report": self.chance.choice([None, Report(logs=(str(id),))]),
            }
            for result, each in zip(results, self.claims.pop(id), strict=True):
                result.append(to(state, each, origin=each.origin, **fields))
        assert all(self.logged.transition(results[0]) + self.plain.transition(results[1]))

    def cancel(self):
        resting = {each.id: each for each in rows(self.logged, states=(State.WAITING, State.ENQUEUED))}
        chosen = [resting[id] for id in self.some(resting, 3)]
        twins = rows(self.plain, ids=tuple(self.twin[each.id] for each in chosen))
        for store, jobs in ((self.logged, chosen), (self.plain, twins)):
            assert all(store.transition([to(State.CANCELLED, each) for each in jobs]))

    def delete(self):
        chosen = self.some(self.twin, 4)
        assert self.logged.delete(APP, chosen) == self.plain.delete(APP, [self.twin[id] for id in chosen])

    def retry(self):
        for each in rows(self.logged, states=(State.FAILED,))[:2]:
            assert self.logged.retry(APP, [each.id]) != [] != self.plain.retry(APP, [self.twin[each.id]])

    def purge(self):
        for store in (self.logged, self.plain):
            expiry = Expiry(QUEUE, NAME, State.SUCCEEDED, store.info().now + HOUR)
            while store.purge(APP, expiry, 5).resume is not None:
                pass

    def some(self, ids, most):
        return self.chance.sample(sorted(ids), min(most, len(ids)))

    def compare(self):
        logged, plain, twin = self.logged, self.plain, self.twin
        assert counts_of(logged) == counts_of(plain)
        assert tenant_counts(logged) == tenant_counts(plain)
        assert logged.ready(APP) or not plain.ready(APP)
        assert logged.busy_workers(APP) == plain.busy_workers(APP)
        assert {twin[each.id] for each in logged.in_flight(APP, "ada")} == set(
            helpers.ids(plain.in_flight(APP, "ada"))
        )
        blocked = {twin[each.head]: each.behind for each in logged.blocked(APP, 99)}
        assert blocked == {each.head: each.behind for each in plain.blocked(APP, 99)}
        assert {
            twin[each.job.id]: facts(each, twin.get(each.head)) for each in logged.details(APP, list(twin))
        } == {each.job.id: facts(each, each.head) for each in plain.details(APP, list(twin.values()))}
        self.compare_a_search()

    def compare_a_search(self):
        filters = [{}, {"key": b"32"}, {"tag": "tagged"}, {"binding": "other"}, {"attempted": False}]
        filters += [{"tenant": tenant} for tenant in self.tenants[-1]]
        where = Where(app=APP, states=self.chance.choice(STATES), **self.chance.choice(filters))
        newest_first, seen = self.chance.random() < 0.5, []
        while page := self.logged.find(
            where, limit=7, after=seen[-1] if seen else None, newest_first=newest_first
        ):
            seen += helpers.ids(page)
        assert seen == sorted(seen, reverse=newest_first)
        assert Counter(map(self.twin.get, seen)) == Counter(helpers.ids(self.plain.find(where, limit=999)))
        assert self.logged.count(where) == len(seen)


def claim_all(store):
    of_tenants = dict.fromkeys(ready_tenants(store), 999)
    claims = store.claim_for_tenants(APP, "ada", Grant(QUEUE, NAME, 999), of_tenants) if of_tenants else []
    return claims + claim(store, 999, worker="ada")


def facts(details, head):
    row, logs = details.job, [each.logs for each in details.attempts]
    return (
        row.state,
        row.attempt,
        row.key,
        row.tags,
        row.binding,
        row.tenant,
        row.holds_key,
        details.trimmed,
        logs,
        head,
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 9))]
)
@pytest.mark.parametrize(
    "tenants", [[[None]], [[None], ["acme"], ["acme", "globex", ""]]], ids=["plain", "tenants"]
)
def test_jobs_in_a_log_are_read_and_changed_as_rows_are(store, connect, seed, tenants):
    plain = connect("memory://")
    plain.migrate()
    twins = Twins(store, plain, seed, tenants)
    steps = [twins.enqueue, twins.start_all, twins.finish] * 4 + [twins.cancel, twins.delete, twins.retry] * 2

    for step in twins.chance.choices([*steps, twins.purge], k=80):
        step()
        twins.compare()

    assert store.verify() == []
