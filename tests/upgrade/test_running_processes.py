"""The current code migrates a store and joins in, while a released worker and trigger are busy with it."""

import pytest

from tests.servers.waiting import wait_until
from tests.upgrade.versions import stop_cleanly

KEYS = [f"customer-{number}" for number in range(8)]
JOBS = ("order", "payment", "receipt")
MOST_BEHIND = 300


class Traffic:
    """Keeps messages coming for as long as the test waits for anything."""

    def __init__(self, brokers, journal):
        self._brokers = brokers
        self._journal = journal

    def until(self, condition, what):
        def send_and_look():
            # A slow machine must not be sent more than it can finish.
            if self._brokers.count * len(JOBS) - len(self._journal.notes()) < MOST_BEHIND:
                self._brokers.send(KEYS * 2)
            return condition()

        wait_until(send_and_look, 120, what, interval=0.1)

    def until_both_brokers_are_read(self):
        """Waits for the jobs of an order and of a payment that have yet to be sent."""
        first = len(self._brokers.sent[KEYS[0]])

        def has_run(job):
            return any(note["value"] >= first for note in self._journal.notes(job=job, key=KEYS[0]))

        self.until(lambda: has_run("order") and has_run("payment"), "new messages to run")


@pytest.mark.every_store
@pytest.mark.timeout(600)
def test_released_processes_work_on_through_an_upgrade(
    release, released, current, brokers, journal, folder, store_url
):
    traffic = Traffic(brokers, journal)
    # The old worker is inside this key's first jobs throughout, and both triggers store more behind them.
    brokers.send(["slow"], stall=True)
    brokers.send(["slow"])
    old = [released.start("worker", "--queues", "default,receipts,released"), released.start("trigger")]
    wait_until(lambda: journal.notes(stalled="order") and journal.notes(stalled="payment"), 120)
    traffic.until_both_brokers_are_read()

    migration = current.start("migrate")
    traffic.until(lambda: has_ended(migration), "the migration")
    if store_url.startswith(("postgres", "sqlite")):
        new = replace_the_release(migration, old, released, current, traffic, folder)
    else:
        new = join_the_release(migration, old, released, current, traffic, brokers, journal, folder)
    brokers.repeat_payments()
    traffic.until_both_brokers_are_read()

    def is_caught_up():
        return all(len(current.jobs("--name", job, "--state", "succeeded")) >= brokers.count for job in JOBS)

    wait_until(is_caught_up, 120, "every message's jobs", interval=0.3)
    for process in new:
        stop_cleanly(process)
    for job in JOBS:
        assert journal.by_key(job) == brokers.sent, job
        assert [each["state"] for each in current.jobs("--name", job)] == ["succeeded"] * brokers.count
    ticks = [each["run_at"] for each in current.jobs("--tag", "tick")]
    assert len(ticks) == len(set(ticks)) > 0
    assert released.origins() == {release}
    assert release not in current.origins()


def replace_the_release(migration, old, released, current, traffic, folder):
    """The release cannot use the new format, so nothing is migrated until it has stopped."""
    assert migration.returncode != 0
    assert "Stop them, and then migrate" in migration.output()
    assert all(f":{process.pid}:" in migration.output() for process in old)
    traffic.until_both_brokers_are_read()

    (folder / "go").touch()
    for process in old:
        stop_cleanly(process)
    current.nexjob("migrate")
    probe = released.start("status")
    assert probe.wait() != 0
    assert "Upgrade nexjob" in probe.output()
    return [current.start("trigger"), current.start("worker")]


def join_the_release(migration, old, released, current, traffic, brokers, journal, folder):
    assert migration.returncode == 0, migration.output()
    old_worker, old_trigger = old
    new_worker = current.start("worker", "--queues", "default,receipts,current")
    # The old trigger is still the only one, so whatever runs now was stored by it after the migration.
    traffic.until_both_brokers_are_read()
    new_trigger = current.start("trigger")
    traffic.until(lambda: has_joined(current, 2), "the new trigger")
    check_that_the_versions_share_a_key(released, current, traffic, journal)

    stop_cleanly(old_trigger)
    brokers.send(["slow"])
    traffic.until(lambda: len(current.jobs("--name", "order", "--key", "slow")) >= 3, "the slow key")
    states = [job["state"] for job in current.jobs("--name", "order", "--key", "slow")]
    assert states == ["processing", "waiting", "waiting"]
    (folder / "go").touch()
    stop_cleanly(old_worker)
    return [new_trigger, new_worker]


def check_that_the_versions_share_a_key(released, current, traffic, journal):
    """Either worker may win every claim on a shared queue, so this key goes through a queue of each."""
    turns = list(enumerate(["released", "current"] * 4))
    for number, queue in turns:
        (released if number % 4 < 2 else current).call("enqueue_step", "shared", number, queue)
    traffic.until(lambda: len(journal.notes(key="shared")) >= len(turns), "the workers to take turns")
    assert [(note["value"], note["version"]) for note in journal.notes(key="shared")] == turns


def has_ended(process):
    return process.poll() is not None


def has_joined(current, triggers):
    orders = current.binding("orders")
    return orders["triggers"] == triggers and orders["state"] == "receiving"
