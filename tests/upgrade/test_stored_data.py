"""The released code fills a store and is killed. The current code must show all of it, and finish it."""

from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from nexjob_core.store import open_store
from tests.servers.waiting import wait_until
from tests.upgrade.filling import IDLE_KEYS, KEYS, fill
from tests.upgrade.versions import EVERY_JOB

UNFINISHED = ["scheduled", "waiting", "enqueued", "processing"]
STATES = [*UNFINISHED, "succeeded", "failed", "expired", "cancelled"]


@pytest.mark.stores("sqlite", "postgres", "redis", "mongodb")
@pytest.mark.timeout(600)
def test_the_current_code_takes_over_what_the_release_stored(
    release, released, current, brokers, journal, store_url
):
    stored = fill(released, brokers, store_url)
    old_jobs, views = released.jobs(), what_is_shown(released, stored.ids)
    released.close()
    assert released.origins() == {release}

    # PostgreSQL is migrated only once the heartbeat of the killed process has run out.
    wait_until(lambda: current.start("migrate").wait() == 0, 60, "the migration")
    check_that_all_is_shown(current, views)
    assert release not in current.origins()
    check_that_idempotency_keys_are_known(current, stored.ids)
    trigger = check_that_new_work_waits_behind_the_old(current, brokers, old_jobs)

    # A schedule that remembers its last occurrence makes up for those that it has missed since.
    last_tick = max(due(job) for job in old_jobs if "tick" in job["tags"])
    wait_until(lambda: datetime.now(UTC) > last_tick + timedelta(seconds=1), what="a missed occurrence")
    worker_began = datetime.now(UTC)
    worker = current.start("worker")
    for key in stored.staged_keys:
        wait_until_stored(current, 4, "--key", key)
    wait_until_only_these_are_left(current, {"receipt", "ledger", "backing_off"}, stored.ids)
    check_the_schedules(current, last_tick, worker_began)
    check_that_pauses_and_holds_stand(current, journal)

    current.nexjob("queues", "resume", "receipts")
    current.nexjob("bindings", "resume", "returns")
    current.nexjob("jobs", "retry", "--holding")
    current.nexjob("jobs", "retry", stored.ids["failing"], stored.ids["backing_off"])
    current.nexjob("jobs", "replay", stored.ids["succeeded"])
    wait_until_stored(current, 1, "--binding", "returns")
    wait_until_only_these_are_left(current, set(), stored.ids)
    assert [trigger.stop(), worker.stop()] == [0, 0]

    if store_url.startswith(("sqlite", "postgres")):
        with closing(open_store(store_url)) as store:
            assert store.verify() == []
    check_that_all_ran_once_in_order(journal, brokers, stored)
    check_what_was_published(brokers, stored)
    check_how_the_old_jobs_ended(current, old_jobs, stored.ids)


def what_is_shown(version, ids):
    """Returns the output of many commands, by their arguments."""
    jobs = version.jobs()
    # Each filter reads an index or a hash of its own.
    filters = [("--state", state) for state in STATES]
    filters += [("--key", "ann"), ("--tag", "vip"), ("--binding", "orders"), ("--queue", "receipts")]
    filters += [("--name", "export"), ("--holding",), ("--position", "1"), ("--position", "bob/3")]
    filters += [("--cause", job["cause"]) for job in jobs if job["cause"]]
    samples = {(job["name"], job["state"]): job["id"] for job in jobs}
    commands = [EVERY_JOB, *((*EVERY_JOB, *each) for each in filters)]
    commands += [("jobs", "show", id) for id in {*samples.values(), *ids.values()}]
    views = {command: version.json(*command) for command in commands}
    assert [command for command, shown in views.items() if not shown] == []

    # The rest of the status changes as the killed process's heartbeat ages.
    status = version.json("status")
    views["status",] = {name: status[name] for name in ("jobs", "queues", "throttles", "held_keys")}
    views["status",]["bindings"] = [
        {name: binding[name] for name in ("name", "sources", "jobs", "paused")}
        for binding in status["bindings"]
    ]
    return views


def check_that_all_is_shown(current, views):
    for command, shown in views.items():
        assert without_new_fields(current.json(*command), shown) == shown, command


def without_new_fields(new, old):
    if isinstance(new, dict) and isinstance(old, dict):
        return {name: without_new_fields(value, old[name]) for name, value in new.items() if name in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(without_new_fields, new, old))
    return new


def check_that_idempotency_keys_are_known(current, ids):
    for label in ("finished once", "unfinished once"):
        assert current.call("enqueue_once", label) == {"id": ids[label], "duplicate": True}


def check_that_new_work_waits_behind_the_old(current, brokers, old_jobs):
    """No worker runs yet, so a new job that had missed its key's backlog would be enqueued."""
    current.call("enqueue_steps", "entry", KEYS + IDLE_KEYS, [5, 6])
    current.call("enqueue_steps", "export", ["export"], [60])
    current.call("enqueue_steps", "ledger", ["held"], [3])
    current.call("publish", "ann", ["3"])
    # The new messages come last, so the repeats have been dealt with once those are stored.
    brokers.repeat_payments()
    brokers.send(KEYS)
    trigger = current.start("trigger")
    for binding in ("orders", "payments"):
        wait_until_stored(current, brokers.count, "--binding", binding)

    old_ids = {job["id"] for job in old_jobs}
    states = defaultdict(list)
    for job in current.jobs():
        if job["id"] not in old_ids:
            states[job["name"]].append(job["state"])
    counts = {"entry": 16, "export": 1, "ledger": 1, "publish:kafka": 1, "order": 4, "payment": 4}
    assert states == {name: ["waiting"] * count for name, count in counts.items()}
    return trigger


def wait_until_stored(current, count, *filters):
    wait_until(lambda: len(current.jobs(*filters)) >= count, 120, f"{count} jobs with {filters}", 0.2)


def wait_until_only_these_are_left(current, names, ids):
    """Schedules fire for ever, and the delayed job is not due for a day, so those are not waited for."""

    def left():
        jobs = [job for job in current.jobs() if job["state"] in UNFINISHED and job["id"] != ids["delayed"]]
        return [job for job in jobs if job["name"] not in {*names, "scheduled"}]

    try:
        wait_until(lambda: not left(), 120, "the jobs to finish", interval=0.2)
    except AssertionError as error:
        error.add_note(f"These are left: {left()}")
        raise


def check_the_schedules(current, last_tick, worker_began):
    def ticks():
        return [due(job) for job in current.jobs("--tag", "tick")]

    wait_until(lambda: max(ticks()) > worker_began, what="the schedule to fire")
    fired = ticks()
    assert len(fired) == len(set(fired))
    assert [tick for tick in fired if last_tick < tick < worker_began]
    assert current.jobs("--tag", "paused") == []
    # The job that the release fired is still in the paused queue, so this schedule skips its turns.
    assert len(current.jobs("--tag", "alone")) == 1


def check_that_pauses_and_holds_stand(current, journal):
    wait_until(lambda: current.binding("returns")["state"] == "paused", what="the binding to stay paused")
    assert [note for name in ("refund", "receipt", "ledger") for note in journal.notes(job=name)] == []
    # Follow-ups have a key of their own, in which the new ones wait behind those of the release.
    assert len(current.jobs("--name", "receipt", "--state", "enqueued")) == len(KEYS)


def check_that_all_ran_once_in_order(journal, brokers, stored):
    for job in ("order", "payment", "receipt"):
        assert journal.by_key(job) == brokers.sent, job
    entries = {key: list(range(7)) for key in KEYS + IDLE_KEYS}
    assert journal.by_key("entry") == entries | {key: [0, 1, 2] for key in stored.staged_keys}
    assert journal.by_key("export") == {"export": list(range(61))}
    assert journal.by_key("ledger") == {"held": [0, 1, 2, 3]}

    def values(job, version):
        return [note["value"] for note in journal.notes(job=job, version=version)]

    assert sorted(values("plain", "released")) == ["finished once", "succeeded"]
    # The job that had succeeded runs again because it was replayed.
    assert sorted(values("plain", "current")) == ["child", "due", "succeeded", "unfinished once"]
    assert values("report", "current") == [{"attempt": 2, "checkpoint": {"page": 3}}]
    (parent,), (child,) = journal.notes(job="report"), journal.notes(value="child")
    assert journal.notes().index(parent) < journal.notes().index(child)
    assert values("rich", "current") == [stored.rich]
    assert values("refund", "current") == ["a return"]
    assert values("failing", "current") == values("backing_off", "current") == [None]
    assert values("trimmed", "current") == []


def check_what_was_published(brokers, stored):
    bodies = defaultdict(list)
    for record in brokers.shipments():
        bodies[record.key().decode()].append(record.value().decode())
        assert ("carrier", b"post") in record.headers()
    assert bodies == {"ann": ["0", "1", "2", "3"]} | {key: ["0"] for key in stored.staged_keys}


def check_how_the_old_jobs_ended(current, old_jobs, ids):
    jobs = {job["id"]: job for job in current.jobs()}
    for old in old_jobs:
        if old["state"] in ("succeeded", "expired", "cancelled") or old["id"] == ids["delayed"]:
            assert without_new_fields(jobs[old["id"]], old) == old
        elif old["name"] != "scheduled":
            assert jobs[old["id"]]["state"] == "succeeded", old
    # The totals come from counters, to which both versions have now added.
    states = [job["state"] for job in jobs.values()]
    totals = {state: states.count(state) for state in STATES}
    assert without_new_fields(current.json("status")["jobs"], totals) == totals


def due(job):
    return datetime.fromisoformat(job["run_at"])
