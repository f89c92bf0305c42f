from nexjob_core.store import FINAL, LIVE, Blocked, State, Where
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    add,
    claim,
    failure,
    finish,
    ids,
    job,
    row,
    rows,
    send_back,
    transition,
)


def test_each_field_of_where_selects_among_live_and_finished_jobs(store):
    start = store.info().now
    named = {"plain": job(), "name": job(name="x", tags=("red",)), "queue": job(queue="x", key=b"")}
    late = {"binding": job(binding="x", delay=9 * HOUR), "key": job(key=b"x", tags=("blue", "red"))}
    live, done = {}, {}
    for jobs in (named, late):
        for labels in (live, done):
            labels.update(zip(jobs, store.enqueue(list(jobs.values())), strict=True))
        store.clock.advance(2 * HOUR)
    for labels, state in ((live, State.ENQUEUED), (done, State.CANCELLED)):
        transition(
            store, state, row(store, labels["plain"]), attempt=1, delay=9 * HOUR if labels is live else 0
        )
    transition(store, State.CANCELLED, *rows(store, ids=tuple(done.values()), states=LIVE))

    def check(labels, **fields):
        expected = sorted(group[label] for group in (live, done) for label in labels.split())
        assert ids(rows(store, **fields)) == expected, fields
        assert store.count(Where(app=APP, **fields)) == len(expected), fields

    check("plain name queue binding key")
    check("key", ids=(done["key"], live["key"], done["key"], done["key"] + 1000))
    check("name", names=("x", "absent"))
    check("queue", queues=("absent", "x"))
    check("binding", binding="x")
    check("", binding="")
    check("key", key=b"x")
    check("queue", key=b"")
    check("name key", tag="red")
    check("", tag="re")
    check("binding key", since=start + HOUR)
    check("plain name queue", until=start + HOUR)
    check("name key", due_before=start + 3 * HOUR, tag="red")
    check("key", due_before=start + 3 * HOUR, since=start + HOUR)
    check("name queue", due_before=start + HOUR, attempted=False)
    check("plain", attempted=True)
    check("name queue binding key", attempted=False)
    check("", names=("x",), queues=("x",))
    for field in ("ids", "states", "names", "queues"):
        check("", **{field: ()})


def test_jobs_are_selected_by_state(store):
    add(store, job(delay=HOUR), job(order_hash=1), job(order_hash=1))
    claim(store)
    enqueued, *finishing = store.enqueue([job()] * 5)
    for job_id, final in zip(finishing, FINAL, strict=True):
        transition(store, final, row(store, job_id))

    for state in State:
        assert [found.state for found in rows(store, states=(state,))] == [state]
        assert store.count(Where(app=APP, states=(state,))) == 1
    assert ids(rows(store, states=(State.FAILED, State.ENQUEUED))) == [enqueued, finishing[1]]


def test_since_takes_in_the_very_moment_and_until_leaves_it_out(store):
    (job_id,) = add(store, job())
    stored = row(store, job_id)

    assert ids(rows(store, since=stored.created_at)) == [job_id]
    assert rows(store, until=stored.created_at) == []
    assert rows(store, due_before=stored.run_at) == []


def test_finished_since_goes_by_when_a_job_last_finished(store):
    _, late, retried, _ = store.enqueue([job(tags=("red",))] * 4)
    first, second, third = claim(store, 3)
    finish(store, first)
    store.clock.advance(HOUR)
    finish(store, second)
    transition(store, State.FAILED, third)
    store.retry(APP, [retried])

    for others in ({}, {"tag": "red"}):
        where = Where(app=APP, finished_since=row(store, late).finished_at, **others)
        assert (ids(store.find(where, limit=9)), store.count(where)) == ([late], 1)


def test_pages_go_by_id_across_live_and_finished_jobs(store):
    stored = store.enqueue([job()] * 7)
    finish(store, *claim(store)[::2])

    def pages(newest_first):
        after = None
        while page := ids(store.find(Where(app=APP), limit=3, after=after, newest_first=newest_first)):
            yield page
            after = page[-1]

    assert list(pages(newest_first=False)) == [stored[:3], stored[3:6], stored[6:]]
    assert list(pages(newest_first=True)) == [stored[:3:-1], stored[3:0:-1], stored[:1]]


def test_details_are_those_of_the_jobs_that_exist_by_id(store):
    first, second, _ = add(store, job(b"1"), job(b"2"), job(b"3"))
    done, back = claim(store, 2)
    finish(store, done)
    send_back(store, back)
    found = store.details(APP, [second, second + 1000, first, second])

    assert [(details.job, details.body) for details in found] == [
        (row(store, first), b"1"),
        (row(store, second), b"2"),
    ]


def test_apps_are_apart(store):
    failed, *_ = theirs = store.enqueue([job(app="theirs")] * 3 + [job(app="theirs", delay=HOUR)])
    transition(store, State.FAILED, claim(store, 2, app="theirs")[0])
    store.clock.advance(2 * HOUR)
    before = rows(store, "theirs")

    assert claim(store) == []
    assert store.retry(APP, [failed]) == []
    assert (store.promote(APP, 10).count, store.promote(APP, 10).next_in) == (0, None)
    assert store.ready(APP) == store.busy_workers(APP) == store.in_flight(APP, "worker") == []
    assert rows(store) == rows(store, ids=tuple(theirs)) == store.details(APP, theirs) == []
    assert store.count(Where(app=APP)) == 0
    assert store.job_counts(APP) == store.minutes(APP, 0) == []

    ours = add(store, job(), job(run_at=store.info().now + HOUR))
    store.clock.advance(2 * HOUR)

    assert store.promote(APP, 10).count == 1
    assert ids(claim(store)) == ours
    assert rows(store, "theirs") == before


def test_jobs_are_found_by_broker_ref_and_by_the_job_that_they_follow(store):
    first, second, other, zero = add(store, *(job(broker_ref=each) for each in (-7, -7, 2**63 - 1, 0)))
    one, two = claim(store, 2)
    finish(store, one, follow_ups=(job(name="next"), job(name="last")))
    send_back(store, two)
    emitted = rows(store, follows=first)

    assert ids(rows(store, broker_ref=-7)) == [first, second]
    assert ids(rows(store, broker_ref=2**63 - 1)) == [other]
    assert ids(rows(store, broker_ref=0)) == [zero]
    assert ids(rows(store, broker_ref=-7, states=LIVE)) == [second]
    assert [found.name for found in emitted] == ["next", "last"]
    assert rows(store, follows=second) == []
    assert [(d.job.follows, d.broker_ref) for d in store.details(APP, [first, *ids(emitted)])] == [
        (None, -7),
        (first, None),
        (first, None),
    ]


def test_a_page_of_one_key_goes_by_id_and_takes_no_key_with_the_same_checksum(store):
    stored = store.enqueue([job(key=b"plumless"), job(key=b"buckeroo")] * 4)[::2]
    finish(store, *claim(store)[::4])
    where = Where(app=APP, key=b"plumless")

    assert ids(store.find(where, limit=2, after=stored[0])) == stored[1:3]
    assert ids(store.find(where, limit=2, after=stored[3], newest_first=True)) == stored[2:0:-1]
    assert store.count(where) == 4


def causes(store):
    return {(each.state, each.cause): each.count for each in store.job_counts(APP, by_cause=True)}


def test_a_cause_stays_with_a_job_until_it_is_mended(store):
    ours = store.enqueue([job()] * 6)
    a, b, c, d, e, f = claim(store)
    send_back(store, a, b, c, report=failure("timeout"))
    transition(store, State.FAILED, d, e, report=failure("declined"))
    finish(store, f)

    assert causes(store) == {(State.ENQUEUED, "timeout"): 3, (State.FAILED, "declined"): 2}
    assert ids(rows(store, cause="timeout")) == ours[:3]
    assert ids(rows(store, cause="declined", states=(State.FAILED,))) == ours[3:5]
    assert [found.cause for found in rows(store)] == ["timeout"] * 3 + ["declined"] * 2 + [None]

    a, b, c = claim(store)
    assert causes(store)[State.PROCESSING, "timeout"] == 3
    send_back(store, a, attempt=1)
    send_back(store, b, attempt=0)
    finish(store, c)
    store.retry(APP, [d.id])

    assert causes(store) == {(State.ENQUEUED, "timeout"): 1, (State.FAILED, "declined"): 1}
    assert store.count(Where(app=APP, cause="declined")) == 1

    store.delete(APP, [a.id, e.id])
    assert causes(store) == {}


def test_the_longest_keys_whose_head_cannot_run_are_blocked(store):
    running, backing_off, holding, *_ = add(
        store, *(job(order_hash=order_hash) for order_hash in (1, 2, 3, 1, 2, 3, 3, 3))
    )
    add(store, job(order_hash=4, delay=HOUR), job(order_hash=5), job(order_hash=5))
    add(store, job(app="theirs", order_hash=6, delay=HOUR), job(app="theirs", order_hash=6))
    _, second, third = claim(store, 3)
    send_back(store, second, delay=HOUR)
    transition(store, State.FAILED, third, hold=True)
    waiting = ids(rows(store, states=(State.WAITING,)))[:4]

    assert store.blocked(APP, 10) == [Blocked(holding, 3), Blocked(backing_off, 1)]
    assert store.blocked(APP, 1) == [Blocked(holding, 3)]
    assert [found.head for found in store.details(APP, [running, holding, *waiting])] == [
        *(None, None),
        *(running, backing_off, holding, holding),
    ]


def test_the_sizes_of_bodies_are_known_without_reading_them(store):
    small, large, none = add(store, job(b"abc"), job(bytes(200_000)), job(None))
    finish(store, *claim(store, 1))

    sizes = store.body_sizes([small, large, none, none + 1])

    assert {id: size for id, size in sizes.items() if size} == {small: 3, large: 200_000}
