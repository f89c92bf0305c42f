"""What is particular to tenants on PostgreSQL. The contract has the rest."""

import random
from collections import Counter

import psycopg
import pytest

from nexjob_core.store import LIVE, Origin, Ready, State, Transition, Where
from nexjob_core.testing.store_contract.helpers import (
    APP,
    NAME,
    QUEUE,
    claim_for,
    ids,
    job,
    ready_tenants,
    rows,
    send_back,
    tenant_counts,
    to,
)


@pytest.fixture
def backend(postgres_backend):
    return postgres_backend


def test_ready_tenants_are_counted_exactly_wherever_a_step_ends(store):
    chance = random.Random(0)
    counts = {f"t{number}": chance.choice([1, 1, 2, 3, chance.randint(4, 40)]) for number in range(150)}
    counts |= {"": 24, chr(0x10FFFF) * 255: 25}
    store.enqueue([job(tenant=tenant) for tenant, count in counts.items() for _ in range(count)])

    for most in (1, 2, 5, 16, 17, 23, 24, 25, 30, 2**40):
        assert ready_tenants(store, most=most) == {each: min(count, most) for each, count in counts.items()}


def test_a_tenants_job_that_is_sent_back_is_found_behind_the_cursor(store, peer):
    store.enqueue([job(tenant="acme")] * 500)
    mine, theirs, *_ = claim_for(store, {"acme": 400})

    send_back(store, mine)
    assert ids(claim_for(store, {"acme": 1})) == [mine.id]
    claim_for(store, {"acme": 100})
    send_back(peer(), theirs)
    assert ids(claim_for(store, {"acme": 1})) == [theirs.id]


def test_a_jobs_own_transaction_stores_tenants_which_the_view_shows(store, postgres_url):
    store.enqueue([job(tenant="acme")])
    (running,) = claim_for(store, {"acme": 1})
    follow_ups = (job(tenant="o'hara", stream=0), job(name="other", stream=0))

    assert store.begin().commit([to(State.SUCCEEDED, running, follow_ups=follow_ups)])

    with psycopg.connect(postgres_url) as connection:
        shown = connection.execute("select tenant from nexjob_store.jobs order by id").fetchall()
    assert (
        [tenant for (tenant,) in shown] == [each.tenant for each in rows(store)] == ["acme", "o'hara", None]
    )
    assert (ready_tenants(store), store.verify()) == ({"o'hara": 1}, [])


def test_entries_keep_their_tenants_wherever_they_go(store):
    tenants = ["", 'a"{,}\\', "NULL", "NULL", "b"]
    plain, *_ = store.enqueue([job(stream=1, order_hash=1)])
    stored = store.enqueue([job(tenant=each, stream=1, order_hash=32 * n) for n, each in enumerate(tenants)])
    assert store.ready(APP) == [Ready(QUEUE, NAME), Ready(QUEUE, NAME, has_tenant=True)]
    assert ready_tenants(store) == {}
    (log,) = [each.log for each in store.look(APP) if each.has_tenant]
    (segment,) = store.lease(log, "ada", {0: None}, 99, take_over=False).segments
    assert segment.tenants == tenants

    entries = [(id, key, segment) for id, key in zip(stored, segment.order_hashes, strict=True)]
    origin = Origin(log, segment.first_id, store.record([], entries[2:], entries[:2], [], {}).started_at)
    store.transition([Transition(stored[4], segment.claim_token, State.SUCCEEDED, 1, origin=origin)])

    assert [(each.id, each.tenant) for each in rows(store)] == [
        (plain, None),
        *zip(stored, tenants, strict=True),
    ]
    assert (ready_tenants(store), tenant_counts(store)) == (Counter(tenants[:2]), Counter(tenants[:4]))
    assert ids(rows(store, tenant="b")) == stored[4:]
    assert ids(rows(store, tenant="NULL", states=LIVE)) == stored[2:4]
    assert store.count(Where(app=APP, tenant="NULL", states=LIVE)) == 2
    assert store.verify() == []


def test_a_page_of_a_tenants_entries_passes_over_the_segments_that_it_has_left(store):
    stored = [store.enqueue([job(tenant=each, stream=1, order_hash=n) for each in "ab"])[0] for n in range(9)]
    store.delete(APP, stored[:6])

    assert ids(store.find(Where(app=APP, tenant="a", states=LIVE), limit=2)) == stored[6:8]
