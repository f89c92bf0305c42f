"""Jobs that have a tenant are claimed apart, and keep their tenant wherever they go."""

from collections import Counter

import pytest

from nexjob_core.errors import Conflict
from nexjob_core.store import (
    ABSENT,
    FINAL,
    LIVE,
    Blocked,
    Claim,
    Duplicate,
    Expiry,
    Grant,
    Keep,
    Put,
    Ready,
    State,
    Where,
)
from nexjob_core.testing.store_contract.crowds import pages
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    NAME,
    QUEUE,
    about,
    add,
    claim,
    claim_for,
    counts_of,
    dedupe_key,
    failure,
    finish,
    ids,
    job,
    ready_tenants,
    row,
    rows,
    send_back,
    states,
    tenant_counts,
    transition,
)
from nexjob_core.testing.store_contract.races import RACERS, shuffled
from nexjob_core.testing.store_contract.verbatim import TEXTS

LONGEST = "".join(chr(0x1F300 + number * 37 % 700) for number in range(255))
ODD_TENANTS = [*TEXTS, "a\x01", "a:b", "a.b", "$a", "\x01", "\U0010ffff", LONGEST, LONGEST[:-1] + "x"]

# Many tests use the empty tenant, since a store most easily takes that one for none.
EMPTY = ""


def claim_as_only_ready_job(store, job_id, tenant):
    """Checks that the job is offered under its tenant and in no other way."""
    assert store.ready(APP) == [Ready(QUEUE, NAME, has_tenant=True)]
    assert ready_tenants(store) == {tenant: 1}
    assert claim(store) == []
    (claimed,) = claim_for(store, {tenant: 9})
    assert (claimed.id, claimed.tenant, row(store, job_id).tenant) == (job_id, tenant, tenant)
    assert (store.ready(APP), ready_tenants(store)) == ([], {})
    return claimed


def drain_tenant(store, tenant):
    order = []
    while claims := claim_for(store, {tenant: 1}):
        finish(store, *claims)
        order += ids(claims)
    return order


# Claiming


def test_a_tenants_claim_carries_the_input_and_counts_an_attempt(store):
    fields = {"envelope": b"envelope", "key": b"key", "order_hash": 7, "binding": "topic"}
    (job_id,) = add(store, job(b"body", tenant=EMPTY, **fields))
    store.clock.advance(HOUR)
    (claimed,) = claim_for(store, {EMPTY: 9}, worker="ada")
    found = row(store, job_id)

    assert claimed == Claim(
        job_id, found.claim_token, QUEUE, NAME, 1, body=b"body", waited=about(HOUR), tenant=EMPTY, **fields
    )
    assert (found.state, found.attempt, found.worker, found.tenant) == (State.PROCESSING, 1, "ada", EMPTY)
    assert (store.busy_workers(APP), store.in_flight(APP, "ada")) == (["ada"], [found])
    assert claim_for(store, {EMPTY: 9}) == []


def test_jobs_with_and_without_a_tenant_are_claimed_apart(store):
    empty, first, acme, second = add(store, job(tenant=""), job(), job(tenant="acme", priority=9), job())
    assert sorted(store.ready(APP)) == [Ready(QUEUE, NAME, False), Ready(QUEUE, NAME, True)]

    assert [(each.id, each.tenant) for each in claim(store, 1)] == [(first, None)]
    assert ids(claim_for(store, {"": 9, "acme": 9})) == [empty, acme]
    assert store.ready(APP) == [Ready(QUEUE, NAME, False)]
    assert [found.tenant for found in rows(store)] == ["", None, "acme", None]
    assert ids(claim(store)) == [second]


def test_each_tenant_is_held_to_its_own_limit(store):
    a1, b1, _, _, a2, b2, _, _, _, b3, _, _ = store.enqueue([job(tenant=tenant) for tenant in "abcd" * 3])
    grant = Grant(QUEUE, NAME, limit=1)  # its limit does not count

    assert store.claim_for_tenants(APP, "ada", grant, {}) == []
    claims = store.claim_for_tenants(APP, "ada", grant, {"b": 9, "absent": 1, "a": 2, "c": 0})

    assert sorted(ids(claims)) == ids(rows(store, states=(State.PROCESSING,))) == [a1, b1, a2, b2, b3]
    assert ready_tenants(store) == {"a": 1, "c": 3, "d": 3}


def test_a_tenants_jobs_of_other_types_and_apps_are_apart(store):
    others = [{"app": "other"}, {"queue": "other"}, {"name": "other"}]
    *stored, wanted = store.enqueue([job(tenant="a", **other) for other in [*others, {}]])

    assert sorted(store.ready(APP)) == sorted(
        Ready(*pair, True) for pair in [("other", NAME), (QUEUE, "other"), (QUEUE, NAME)]
    )
    assert (ready_tenants(store), ids(claim_for(store, {"a": 9}))) == ({"a": 1}, [wanted])
    for job_id, other in zip(stored, others, strict=True):
        assert ready_tenants(store, **other) == {"a": 1}
        assert ids(claim_for(store, {"a": 9}, **other)) == [job_id]


def test_a_tenants_jobs_go_by_priority_and_then_by_the_order_stored_or_retried(store):
    retried, requeued, low, plain, high = store.enqueue(
        [job(tenant="a", priority=priority) for priority in (0, 0, -1000, 0, 1000)]
    )
    transition(store, State.FAILED, row(store, retried))
    store.retry(APP, [retried])
    claims = claim_for(store, {"a": 2})
    assert ids(claims) == [requeued, high]
    send_back(store, *claims)

    assert drain_tenant(store, "a") == [high, requeued, plain, retried, low]


@pytest.mark.parametrize("waiting", [0, 1])
def test_a_claim_for_tenants_rests_on_its_guards(store, waiting):
    stored, put = store.enqueue([job(tenant="a")] * waiting), Put("pause/é", b"")
    store.put([put])

    def take(guards):
        return ids(store.claim_for_tenants(APP, "ada", Grant(QUEUE, NAME, 9), {"a": 9}, guards))

    for stale in ({put.key: put.version + 1}, {put.key: ABSENT}, {put.key: put.version, "gone": 1}):
        with pytest.raises(Conflict):
            take(stale)

    assert take({put.key: put.version, "gone": ABSENT}) == stored
    assert [shared.version for shared in store.shared_values("")] == [put.version]


@pytest.mark.parametrize("size", [100, 100_000])
def test_tenants_share_one_bound_in_bytes(store, size):
    """Which tenants get the room is the store's choice, but no job passes an earlier one of its tenant."""
    store.enqueue([job(bytes([number]) * size, tenant="ab"[number % 2]) for number in range(8)])

    for max_bytes, count in [(1, 1), (2 * size + 1, 3), (9 * size, 4)]:
        claims = claim_for(store, {"a": 9, "b": 9}, max_bytes=max_bytes)
        left = rows(store, states=(State.ENQUEUED,))
        assert len(claims) == count
        assert all(each.id < other.id for each in claims for other in left if other.tenant == each.tenant)
        assert ready_tenants(store) == Counter(other.tenant for other in left)


def test_a_batch_in_which_only_some_have_a_tenant_is_of_rows_even_if_it_names_a_stream(store):
    stored = store.enqueue([job(order_hash=n, stream=1, tenant="a" if n % 3 else None) for n in range(90)])

    assert ready_tenants(store) == {"a": 60}
    assert ids(claim_for(store, {"a": 99})) == [job_id for n, job_id in enumerate(stored) if n % 3]


def test_no_job_of_a_tenant_is_claimed_twice(store, race):
    tenants = [f"tenant{number}" for number in range(10)]
    stored = store.enqueue([job(tenant=tenant) for tenant in [*tenants, None] * 30])

    def take_all(own, number):
        taken, limits = [], dict.fromkeys(shuffled(tenants, number), 2)
        while claims := claim_for(own, limits, worker=f"w{number}") + claim(own, 2, worker=f"w{number}"):
            assert max(Counter(each.tenant for each in claims).values()) <= 2
            taken += ids(claims)
        return sorted(taken)

    taken = race(take_all)

    assert sorted(job_id for share in taken for job_id in share) == stored
    assert [ids(store.in_flight(APP, f"w{number}")) for number in range(RACERS)] == taken
    assert store.ready(APP) == []


def test_a_tenant_that_keeps_emptying_is_never_lost_from_the_ready_ones(store, race):
    def feed_and_take(own, number):
        for turn in range(15):
            add(own, job(tenant="ab"[turn % 2]))
            finish(own, *claim_for(own, {"ab"[(turn + number) % 2]: 1}, worker=f"w{number}"))

    race(feed_and_take)

    left = Counter(found.tenant for found in rows(store, states=LIVE))
    assert ready_tenants(store) == tenant_counts(store) == left
    assert store.count(Where(app=APP)) == 15 * RACERS


# Listing the ready tenants


def test_ready_tenants_counts_only_enqueued_jobs_and_no_further_than_asked(store):
    assert ready_tenants(store) == {}
    store.enqueue([job(tenant=tenant) for tenant in ["a", "b", "b", "busy", None, *"ccccc"]])
    (parent,) = add(store, job(order_hash=1))
    add(store, job(tenant="a", delay=HOUR), job(tenant="behind", order_hash=1))
    add(store, job(tenant="child", parents=(parent,)), job(tenant="later", delay=HOUR))
    claim_for(store, {"busy": 1})

    assert ready_tenants(store) == {"a": 1, "b": 2, "c": 5}
    assert ready_tenants(store, most=3) == {"a": 1, "b": 2, "c": 3}
    assert ready_tenants(store, most=1) == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("size", [1, 7])
def test_pages_of_ready_tenants_follow_one_order(store, size):
    store.enqueue([job(tenant=tenant) for tenant in [*ODD_TENANTS, None] * 2])
    order = list(ready_tenants(store))
    assert sorted(order) == sorted(ODD_TENANTS)

    after = None
    for start in range(0, len(order), size):
        page = ready_tenants(store, after=after, limit=size)
        assert list(page.items()) == [(tenant, 2) for tenant in order[start : start + size]]
        *_, after = page
    assert ready_tenants(store, after=after) == {}


def test_a_tenant_keeps_its_place_in_the_order_while_it_has_no_job(store):
    store.enqueue([job(tenant=tenant) for tenant in ["d", "", "b", "a", "c"]])
    order = list(ready_tenants(store))

    for position, tenant in enumerate(order):
        finish(store, *claim_for(store, {tenant: 1}), keep=Keep.NOTHING)
        assert list(ready_tenants(store, after=tenant)) == order[position + 1 :]
        add(store, job(tenant=tenant, priority=position))
        assert list(ready_tenants(store)) == order


def test_tenants_are_taken_literally(store):
    stored = store.enqueue([job(tenant=tenant) for tenant in ODD_TENANTS])
    assert tenant_counts(store) == dict.fromkeys(ODD_TENANTS, 1)

    for job_id, tenant in zip(stored, ODD_TENANTS, strict=True):
        assert ids(rows(store, tenant=tenant)) == [job_id]
        (claimed,) = claim_for(store, {tenant: 9})
        finish(store, claimed)
        assert (claimed.id, claimed.tenant) == (job_id, tenant)
        assert [(found.id, found.tenant) for found in rows(store, tenant=tenant)] == [(job_id, tenant)]


# Key order


def test_a_keys_order_holds_across_tenants_and_jobs_with_none(store):
    tenants = ["a", "a", "b", None, "", None, "a"]
    stored = store.enqueue([job(order_hash=1, tenant=tenant) for tenant in tenants[:4]])
    stored += [add(store, job(order_hash=1, tenant=tenant, priority=9))[0] for tenant in tenants[4:]]
    grant = Grant(QUEUE, NAME, 9, per_key=9)

    for job_id, tenant in zip(stored, tenants, strict=True):
        assert store.ready(APP) == [Ready(QUEUE, NAME, tenant is not None)]
        claims = store.claim_for_tenants(APP, "ada", grant, {"a": 9, "b": 9, "": 9}) + claim(store, per_key=9)
        assert [(each.id, each.tenant) for each in claims] == [(job_id, tenant)]
        finish(store, *claims)


def test_followers_end_before_a_job_that_has_a_tenant(store):
    first, second, third, *rest = store.enqueue(
        [job(order_hash=1, tenant=each) for each in (None, None, EMPTY, None, None)]
    )

    claims = claim(store, per_key=9)
    assert ids(claims) == [first, second]
    finish(store, *claims)
    finish(store, claim_as_only_ready_job(store, third, EMPTY))
    assert ids(claim(store, per_key=9)) == rest


def test_each_of_a_crowd_keeps_its_own_tenant(store):
    tenants = [["a", "b", "", None][number % 7 % 4] for number in range(300)]
    stored = store.enqueue([job(order_hash=n % 30, tenant=tenant) for n, tenant in enumerate(tenants)])
    assert tenant_counts(store) == Counter(tenant for tenant in tenants if tenant is not None)

    order = []
    while claims := claim(store, per_key=3) + claim_for(store, ready_tenants(store)):
        finish(store, *claims)
        order += claims

    assert {each.id: each.tenant for each in order} == dict(zip(stored, tenants, strict=True))
    assert ids(sorted(order, key=lambda each: each.order_hash)) == [
        job_id for key in range(30) for job_id in stored[key::30]
    ]
    assert [found.tenant for found in rows(store, states=FINAL)] == tenants


# The tenant stays with its job


@pytest.mark.parametrize("order_hash", [None, 1])
def test_the_tenant_stays_through_promotion_requeuing_and_retry(store, order_hash):
    def fall_due():
        assert (states(store), store.ready(APP), ready_tenants(store)) == ([State.SCHEDULED], [], {})
        assert claim_for(store, {EMPTY: 9}) == []
        store.clock.advance(2 * HOUR)
        assert store.promote(APP, 9).count == 1

    (job_id,) = add(store, job(tenant=EMPTY, order_hash=order_hash, delay=HOUR))
    fall_due()
    send_back(store, claim_as_only_ready_job(store, job_id, EMPTY), progress=b"half")
    send_back(store, claim_as_only_ready_job(store, job_id, EMPTY), delay=HOUR, report=failure())
    fall_due()
    transition(store, State.FAILED, claim_as_only_ready_job(store, job_id, EMPTY))
    assert (row(store, job_id).tenant, tenant_counts(store)) == (EMPTY, {})

    assert store.retry(APP, [job_id]) == [job_id]
    assert (tenant_counts(store), ids(rows(store, tenant=EMPTY))) == ({EMPTY: 1}, [job_id])
    assert claim_as_only_ready_job(store, job_id, EMPTY).progress == b"half"


@pytest.mark.parametrize(
    ("head_tenant", "ending"),
    [("other", "cancelled"), (None, "deleted"), ("other", "unblocked"), (None, "deleted while holding")],
)
def test_a_job_that_is_freed_behind_its_key_is_ready_for_its_tenant(store, head_tenant, ending):
    head, behind = add(store, job(order_hash=1, tenant=head_tenant), job(order_hash=1, tenant=""))
    if ending in ("unblocked", "deleted while holding"):
        transition(store, State.FAILED, row(store, head), hold=True)
        assert (store.blocked(APP, 9), tenant_counts(store)) == ([Blocked(head, 1)], {"": 1})
    assert claim_for(store, {"": 9}) == []

    if ending == "cancelled":
        transition(store, State.CANCELLED, row(store, head))
    else:
        assert (store.unblock if ending == "unblocked" else store.delete)(APP, [head]) == 1

    claim_as_only_ready_job(store, behind, "")


def test_a_retried_job_that_held_its_key_has_its_tenant_and_its_place(store):
    head, _ = add(store, job(order_hash=1, tenant=EMPTY), job(order_hash=1))
    transition(store, State.FAILED, *claim_for(store, {EMPTY: 1}), hold=True)
    assert ids(rows(store, tenant=EMPTY)) == ids(rows(store, tenant=EMPTY, holds_key=True)) == [head]

    store.retry(APP, [head])

    assert tenant_counts(store) == {EMPTY: 1}
    claim_as_only_ready_job(store, head, EMPTY)


def test_a_child_that_is_freed_is_ready_for_its_own_tenant(store):
    (parent,) = add(store, job(tenant="parent"))
    (child,) = add(store, job(tenant=EMPTY, parents=(parent,)))
    finish(store, *claim_for(store, {"parent": 9, EMPTY: 9}))

    assert store.promote(APP, 9).count == 1
    claim_as_only_ready_job(store, child, EMPTY)


@pytest.mark.parametrize("first_tenant", [None, "first"])
def test_follow_ups_have_the_tenants_that_they_are_given(store, first_tenant):
    (first,) = add(store, job(tenant=first_tenant))
    claims = claim(store) + claim_for(store, {"first": 1})
    finish(store, *claims, follow_ups=(job(tenant="a"), job(), job(tenant="", order_hash=1, stream=1)))

    assert [found.tenant for found in rows(store, follows=first)] == ["a", None, ""]
    assert [each.tenant for each in claim(store)] == [None]
    assert [each.tenant for each in claim_for(store, {"a": 9, "": 9})] == ["a", ""]


def test_an_overdue_job_of_a_tenant_is_listed_and_claimed_as_overdue(store):
    stored = add(store, job(tenant="a", expires_after=HOUR))
    store.clock.advance(2 * HOUR)

    assert ids(store.promote(APP, 9).unrunnable) == stored
    assert [each.overdue for each in claim_for(store, {"a": 1})] == [True]
    assert store.promote(APP, 9).unrunnable == ()


def test_a_duplicate_adds_no_tenant(store):
    first, second = store.enqueue([job(tenant=tenant, dedupe_key=dedupe_key(1)) for tenant in "ab"])

    assert second == Duplicate(first)
    assert ready_tenants(store) == tenant_counts(store) == {"a": 1}


@pytest.mark.parametrize("keep", [Keep.ALL, Keep.NO_BODY])
def test_the_history_keeps_the_tenant(store, keep):
    stored = store.enqueue([job(tenant="a")] * len(FINAL))
    for state, claimed in zip(FINAL, claim_for(store, {"a": 9}), strict=True):
        transition(store, state, claimed, keep=keep)

    assert [(found.job.tenant, found.trimmed) for found in store.details(APP, stored)] == [
        ("a", keep == Keep.NO_BODY)
    ] * len(FINAL)
    assert ids(rows(store, tenant="a")) == stored
    assert counts_of(store) == {(QUEUE, NAME, state): 1 for state in FINAL}

    (failed,) = store.retry(APP, stored)
    claim_as_only_ready_job(store, failed, "a")


# Searching and counting


def test_a_search_by_tenant_combines_with_every_other_filter(store):
    def alike(**fields):
        """Stores a job for "a", and its like for other tenants and for none."""
        return store.enqueue([job(tenant=tenant, **fields) for tenant in ("a", "b", "", None)])

    failed, done = alike(), alike(key=b"key", binding="topic")
    transition(store, State.FAILED, *rows(store, ids=tuple(failed)), attempt=1, report=failure("x"))
    finish(store, *rows(store, ids=tuple(done)))
    store.clock.advance(2 * HOUR)
    between = store.info().now - HOUR
    named, later = alike(name="other", tags=("tag",)), alike(queue="other", broker_ref=7, delay=HOUR)
    add(store, job(tenant="a", app="other"))

    for fields, groups in [
        ({}, [failed, done, named, later]),
        ({"states": LIVE}, [named, later]),
        ({"states": (State.FAILED, State.SCHEDULED)}, [failed, later]),
        ({"names": ("other",)}, [named]),
        ({"queues": (QUEUE,), "names": (NAME,)}, [failed, done]),
        ({"ids": (*done, *later)}, [done, later]),
        ({"key": b"key"}, [done]),
        ({"binding": "topic"}, [done]),
        ({"tag": "tag"}, [named]),
        ({"broker_ref": 7}, [later]),
        ({"cause": "x"}, [failed]),
        ({"attempted": True}, [failed]),
        ({"since": between}, [named, later]),
        ({"until": between}, [failed, done]),
        ({"due_before": between}, [failed, done]),
        ({"holds_key": True}, []),
        ({"follows": done[0]}, []),
    ]:
        for position, tenant in enumerate(["a", "b", ""]):
            assert ids(rows(store, tenant=tenant, **fields)) == [group[position] for group in groups], fields
            assert store.count(Where(app=APP, tenant=tenant, **fields)) == len(groups), fields
    assert rows(store, tenant="absent") == []


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_of_a_tenants_jobs_cut_through_every_state(store, newest_first):
    stored = store.enqueue([job(tenant="ab"[number % 2], name="xyz"[number % 3]) for number in range(40)])
    finish(store, *claim_for(store, {"a": 4, "b": 4}, name="x"))
    transition(store, State.FAILED, *claim_for(store, {"a": 3}, name="y"))
    claim_for(store, {"a": 2}, name="z")

    assert pages(store, Where(app=APP, tenant="a"), 3, newest_first) == sorted(
        stored[::2], reverse=newest_first
    )


def test_tenant_counts_gives_the_tenants_with_the_most_live_jobs(store):
    assert store.tenant_counts(APP, 9) == []
    store.enqueue([job(tenant=tenant) for tenant in ["small", "", "", "done", *[None] * 9]])
    store.enqueue([job(tenant="small", app="other")] * 9)
    in_every_state = [
        {"order_hash": 1},
        {"order_hash": 1},
        {"delay": HOUR},
        {"queue": "other"},
        {"name": "x"},
    ]
    store.enqueue([job(tenant="large", **fields) for fields in in_every_state])
    claim_for(store, {"large": 1})
    finish(store, *claim_for(store, {"done": 1}))

    assert tenant_counts(store) == {"large": 5, "": 2, "small": 1}
    assert tenant_counts(store, limit=2) == {"large": 5, "": 2}
    assert tenant_counts(store, "other") == {"small": 9}
    assert counts_of(store)[QUEUE, NAME, State.ENQUEUED] == 12


@pytest.mark.parametrize("way", ["deleted live", "deleted finished", "purged", "not kept"])
def test_a_tenant_leaves_nothing_behind(backend, store, way):
    kinds = [{}, {"order_hash": 1}, {"order_hash": 1}, {"delay": HOUR}]
    stored = store.enqueue([job(tenant=tenant, **fields) for tenant in ("a", "") for fields in kinds])
    if way != "deleted live":
        claim_for(store, {"a": 1})
        finish(store, *rows(store), keep=Keep.NOTHING if way == "not kept" else Keep.ALL)
    if way == "purged":
        expiry = Expiry(QUEUE, NAME, State.SUCCEEDED, store.info().now + HOUR)
        assert store.purge(APP, expiry, 99).count == len(stored)
    elif way != "not kept":
        assert store.delete(APP, stored) == len(stored)

    assert ready_tenants(store) == tenant_counts(store) == {}
    assert store.ready(APP) == rows(store, tenant="a") == rows(store, tenant="") == []
    assert store.count(Where(app=APP, tenant="a")) == 0
    if backend.count_traces:
        assert backend.count_traces() == 0
