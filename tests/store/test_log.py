"""The log, through the store's own methods. An entry must look and behave as a row would."""

import random
from functools import partial

import pytest

from nexjob_core.store import (
    FINAL,
    LIVE,
    Claim,
    Duplicate,
    Expiry,
    Keep,
    Origin,
    Progress,
    Put,
    Ready,
    Report,
    State,
    Where,
)
from nexjob_core.store.log_protocol import SHARDS, Supply
from nexjob_core.testing.store_contract import helpers
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    NAME,
    QUEUE,
    claim,
    claim_for,
    counts_of,
    dedupe_key,
    drain,
    finish,
    ids,
    row,
    rows,
    states,
    to,
    together,
    transition,
)
from nexjob_core.worker.window import Window
from tests.store.conftest import SQL_BACKENDS, run_sql

job = partial(helpers.job, binding="orders", stream=1)


@pytest.fixture(params=SQL_BACKENDS)
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture(autouse=True)
def _stays_sound(store):
    yield
    assert store.verify() == []


def lease(store, worker="ada", log=None):
    window = Window()
    for supply in store.look(APP):
        if supply.log is not None and log in (None, supply.log):
            window.add(
                store.lease(supply.log, worker, dict.fromkeys(range(SHARDS)), 10**5, take_over=False), 0
            )
    return window


def start(store, window, most=10**5, per_key=1, guards=None):
    entries = window.take(most, per_key)
    recorded = store.record([], entries, [], [], guards or {})
    if recorded.lost or recorded.is_stale:
        return recorded
    return [
        Claim(id, each.claim_token, QUEUE, NAME, 1, key, "orders", *input, origin=origin)
        for (id, key, each), input in zip(sorted(entries, key=lambda e: e[0]), recorded.inputs, strict=True)
        for origin in [Origin(0, each.first_id, recorded.started_at)]
    ]


def succeed(store, claims, **fields):
    assert all(store.transition([to(State.SUCCEEDED, each, origin=each.origin, **fields) for each in claims]))


def test_entries_are_stored_verbatim_in_the_order_of_each_key(store):
    chance = random.Random(0)
    bodies = [None, b"", b"\0\xff", bytes(100_000), *(b"%d" % number for number in range(600))]
    jobs = [job(body, order_hash=chance.choice([None, 1, 33, -2]), key=b"k") for body in bodies]
    stored = store.enqueue(jobs)

    by_id = {each.id: each for each in start(store, lease(store), per_key=999)}

    assert [(by_id[id].body, by_id[id].order_hash) for id in stored] == [(j.body, j.order_hash) for j in jobs]
    for key in (None, 1, 33, -2):
        of_key = [id for id, each in zip(stored, jobs, strict=True) if each.order_hash == key]
        assert of_key == sorted(of_key)


def test_an_entry_shows_its_state_wherever_it_is_asked_for(store):
    running, behind, ready, keyless = store.enqueue([job(order_hash=key) for key in (0, 0, 32, None)])
    (started,) = start(store, lease(store), 1)

    assert states(store) == [State.PROCESSING, State.WAITING, State.ENQUEUED, State.ENQUEUED]
    assert {state: count for (*_, state), count in counts_of(store).items()} == {
        State.PROCESSING: 1,
        State.WAITING: 1,
        State.ENQUEUED: 2,
    }
    assert ids(rows(store, states=(State.ENQUEUED,))) == [ready, keyless]
    assert ids(rows(store, attempted=True)) == ids(store.in_flight(APP, "ada")) == [running]
    assert store.count(Where(app=APP, binding="orders", states=LIVE)) == 4
    assert store.count(Where(app=APP, binding="other")) == store.count(Where(app=APP, until=1)) == 0
    assert (store.busy_workers(APP), store.ready(APP), claim(store)) == (["ada"], [Ready(QUEUE, NAME)], [])
    assert store.details(APP, [behind])[0].head == running
    assert row(store, running).started_at == pytest.approx(started.origin.started_at, abs=1e-5)


def test_a_duplicate_makes_no_entry_and_leaves_no_hole_in_its_key(store):
    (first,) = store.enqueue([job(order_hash=1, dedupe_key=dedupe_key("b"))])
    again = store.enqueue([job(order_hash=1, dedupe_key=dedupe_key(label)) for label in "babc"])
    assert again[0] == again[2] == Duplicate(first)
    assert store.enqueue([job(order_hash=1, dedupe_key=dedupe_key("a"))]) == [Duplicate(again[1])]
    assert ids(start(store, lease(store), per_key=9)) == [first, again[1], again[3]]


@pytest.fixture
def finished(store):
    """The ids of jobs that share rows of history, which overlap. Each has logged its id."""
    stored = sorted(store.enqueue([job(order_hash=number % 7) for number in range(700)]))
    claims = start(store, lease(store), per_key=999)
    random.Random(0).shuffle(claims)
    for part in (claims[:5], claims[5:300], claims[300:]):
        store.transition(
            [
                to(State.SUCCEEDED, each, origin=each.origin, report=Report(logs=(str(each.id),)))
                for each in part
            ]
        )
    return stored


def logs_of(store, *wanted):
    return [[attempt.logs for attempt in each.attempts] for each in store.details(APP, wanted)]


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize("size", [1, 37, 300])
def test_jobs_that_share_rows_are_paged_through_in_order(store, finished, newest_first, size):
    seen = []
    while len(seen) < 200 * size and (
        page := store.find(
            Where(app=APP), limit=size, after=seen[-1] if seen else None, newest_first=newest_first
        )
    ):
        seen += ids(page)
    assert seen == sorted(finished, reverse=newest_first)[: 200 * size]


def test_deleting_a_job_that_shares_a_row_takes_its_logs_and_leaves_the_others(store, finished, backend):
    assert logs_of(store, *finished) == [[(str(id),)] for id in finished]
    gone = finished.pop(350)

    assert store.delete(APP, [gone]) == 1

    assert logs_of(store, gone, *finished) == [[(str(id),)] for id in finished]
    assert store.count(Where(app=APP, states=FINAL)) == 699
    table = "history" if backend.url.startswith("postgres") else "successes"
    kept = str(run_sql(backend.url, f"select reports from {{}}{table}"))
    assert f'"{finished[350]}"' in kept
    assert f'"{gone}"' not in kept + str(run_sql(backend.url, "select report from {}attempts"))


@pytest.mark.parametrize("limit", [10, 90, 1000])
def test_one_pass_purges_all_the_jobs_that_share_rows_within_its_limit(store, finished, limit, backend):
    expiry, counts, resume = Expiry(QUEUE, NAME, State.SUCCEEDED, store.info().now + HOUR), [], None
    while resume is not None or not counts:
        purged = store.purge(APP, expiry, limit, resume)
        counts, resume = [*counts, purged.count], purged.resume
    assert (sum(counts), backend.count_traces()) == (700, 0)
    assert max(counts) <= limit


def test_a_success_keeps_no_more_of_an_entry_than_it_is_told_to(store):
    store.enqueue([job(b"secret", envelope=b"headers")] * 6)
    claims = start(store, lease(store))
    keeps = [Keep.ALL, Keep.NO_BODY, Keep.NOTHING] * 2
    store.transition(
        [
            to(State.SUCCEEDED, each, origin=each.origin, keep=keep, envelope=b"place")
            for each, keep in zip(claims, keeps, strict=True)
        ]
    )
    kept = [(each.body, each.envelope, each.trimmed) for each in store.details(APP, ids(claims))]
    assert kept == [(b"secret", b"headers", False), (None, b"place", True)] * 2


def test_a_success_is_recorded_once_with_its_follow_ups(store):
    store.enqueue([job(), job()])
    first, _ = start(store, lease(store))
    result = to(State.SUCCEEDED, first, origin=first.origin, follow_ups=(job(name="next"),))
    assert [store.transition([result]), store.transition([result])] == [[True], [False]]
    assert len(rows(store, follows=first.id)) == 1


def test_a_stale_guard_starts_nothing(store):
    store.enqueue([job()])
    store.put([Put("pause", b"")])
    assert start(store, lease(store), guards={"pause": 0}).is_stale
    assert states(store) == [State.ENQUEUED]


def test_a_lease_is_anothers_only_once_it_has_lapsed_and_what_had_started_goes_on(store):
    first, second, other = store.enqueue([job(order_hash=key) for key in (0, 0, 32)])
    store.clock.advance(HOUR)
    window = lease(store)
    (running,) = start(store, window, 1)
    store.clock.advance(-HOUR)  # so that no slow machine lets it lapse
    assert not lease(store, "bob").leases
    store.clock.advance(2 * HOUR)

    bobs = lease(store, "bob")

    assert start(store, window).lost == {running.claim_token}
    assert ids(start(store, bobs)) == [other]
    assert ids(store.in_flight(APP, "ada")) == [first]
    succeed(store, [running])
    bobs.free(store.record([], [], [], list(bobs.blocked), {}).freed)
    assert ids(start(store, bobs)) == [second]


def test_a_worker_starts_nothing_under_a_lease_that_another_process_has_revoked(store, peer):
    first, second = store.enqueue([job(order_hash=0)] * 2)
    window = lease(store)

    peer().delete(APP, [second])

    assert start(store, window).lost == {window.leases[0].claim_token}
    assert [(each.id, each.state) for each in rows(store)] == [(first, State.ENQUEUED)]


def test_a_workers_write_does_not_undo_a_success_that_was_recorded_apart_from_it(store, peer):
    store.enqueue([job(), job()])
    window = lease(store)
    succeed(peer(), start(store, window, 1))

    start(store, window)

    assert states(store) == [State.SUCCEEDED, State.PROCESSING]


def test_a_lease_whose_end_a_crash_has_undone_begins_again(store, backend):
    stored = [id for _ in range(3) for id in store.enqueue([job(order_hash=0)])]
    (supply,) = store.look(APP)
    ask = partial(store.lease, supply.log, "ada", most=2, take_over=False)
    last = ask({0: None}).segments[-1]
    run_sql(
        backend.url,
        f"update {{}}segments set worker = null, claim_token = null where first_id = {last.first_id}",
    )

    again = ask({0: last}).segments

    assert [each.first_id for each in again] == stored[:2]
    assert again[0].claim_token != last.claim_token


def test_a_row_that_joins_a_key_goes_behind_its_entries_and_leaves_other_keys_in_the_log(store):
    failed, *waiting, other = store.enqueue([job(order_hash=key) for key in (0, 0, 0, 32)])
    transition(store, State.FAILED, *start(store, lease(store), 1))
    assert store.retry(APP, [failed]) == [failed]
    (appended,) = store.enqueue([job(order_hash=0)])
    (replayed,) = store.enqueue([job(order_hash=0, stream=None)])

    assert drain(store) == [*waiting, failed, appended, replayed]
    assert ids(start(store, lease(store))) == [other]


def test_a_held_key_counts_its_entries_as_blocked(store):
    head, *_ = store.enqueue([job(order_hash=0)] * 4 + [job(order_hash=32)])
    transition(store, State.FAILED, *start(store, lease(store), 1), hold=True)
    assert [(each.head, each.behind) for each in store.blocked(APP, 9)] == [(head, 3)]


def test_a_child_waits_for_a_parent_that_is_an_entry(store):
    earlier, parent, _ = store.enqueue([job(order_hash=0)] * 3)
    (child,) = store.enqueue([helpers.job(name="child", parents=(parent,))])
    assert (row(store, child).state, drain(store)) == (State.WAITING, [earlier, parent])
    store.promote(APP, 9)
    assert row(store, child).state is State.ENQUEUED


def test_the_progress_of_an_entry_is_saved(store):
    store.enqueue([job()])
    (running,) = start(store, lease(store))
    store.save([Progress(running.id, running.claim_token, b"half")])
    assert store.details(APP, [running.id])[0].progress == b"half"
    succeed(store, [running])


@pytest.mark.parametrize("meanwhile", ["nothing", "revoked", "rescued"])
def test_a_jobs_own_transaction_commits_only_while_the_job_is_still_its_own(store, meanwhile, backend):
    _, waiting = store.enqueue([job(order_hash=0)] * 2)
    (running,) = start(store, lease(store))
    run_sql(backend.url, "create table written (id int)")

    def meddle():
        if meanwhile == "revoked":
            store.delete(APP, [waiting])
        elif meanwhile == "rescued":
            transition(store, State.ENQUEUED, running)

    if store.most_writers:
        meddle()
    own = store.begin()
    own.connection(asynchronous=False).execute("insert into written values (1)")
    if not store.most_writers:
        meddle()

    has_committed = own.commit([to(State.SUCCEEDED, running, origin=running.origin)])

    exists = bool(run_sql(backend.url, "select * from written"))
    assert has_committed is exists is (meanwhile != "rescued")
    assert (row(store, running.id).state is State.SUCCEEDED) is exists


def test_a_tenants_job_keeps_its_place_among_the_entries_of_its_key(store):
    _, second = store.enqueue([job(order_hash=0)] * 2)
    (running,) = start(store, lease(store), 1)
    (tenants,) = store.enqueue([job(order_hash=0, tenant="acme")])
    (last,) = store.enqueue([job(order_hash=0)])

    succeed(store, [running])
    assert (claim_for(store, {"acme": 9}), start(store, lease(store)), drain(store)) == ([], [], [second])
    (claimed,) = claim_for(store, {"acme": 9})
    assert (claimed.id, start(store, lease(store))) == (tenants, [])
    finish(store, claimed)
    assert ids(start(store, lease(store))) == [last]


def test_tenants_rows_are_a_supply_apart(store):
    _, plain = store.enqueue([job(tenant="acme", priority=5), job(priority=1)])
    store.enqueue([job()])

    assert {each for each in store.look(APP) if each.log is None} == {
        Supply(QUEUE, NAME, None, None, 1, plain),
        Supply(QUEUE, NAME, None, None, 0, 0, has_tenant=True),
    }


def test_triggers_that_append_at_once_keep_each_keys_ids_in_the_order_of_commit(store, connect, backend):
    stores, started = [connect(backend.url) for _ in range(3)], []

    def append(store):
        for _ in range(40):
            store.enqueue([job(order_hash=0)] * 3)

    def work():
        while len(started) < 360:
            claims = start(store, lease(store), per_key=999) if store.look(APP) else []
            started.extend(ids(claims))
            succeed(store, claims)

    together(work, *(partial(append, each) for each in stores))
    assert started == sorted(started)


@pytest.mark.parametrize("newest_first", [False, True])
@pytest.mark.parametrize(
    "wanted", [LIVE, (State.PROCESSING,), (State.WAITING,), (State.ENQUEUED, State.WAITING)]
)
def test_entries_are_paged_through_in_order_whatever_the_size_of_their_segments(store, wanted, newest_first):
    for size in [1] * 12 + [40] + [1] * 12:
        store.enqueue([job(order_hash=size * 32 + number % 3 * 32) for number in range(size)])
    succeed(store, start(store, window := lease(store), 12, per_key=4)[:-1])
    start(store, window)
    expected, seen = [each.id for each in rows(store) if each.state in wanted], []

    where = Where(app=APP, states=wanted)
    while page := store.find(where, limit=2, after=seen[-1] if seen else None, newest_first=newest_first):
        seen += ids(page)

    assert seen == sorted(expected, reverse=newest_first) != []
