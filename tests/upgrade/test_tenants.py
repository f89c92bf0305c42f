"""Processes of the release, which knows no tenants, go on beside the current code while it stores them."""

from contextlib import closing

import pytest

from nexjob_core.errors import OutdatedSchema
from nexjob_core.store import LIVE, Grant, Ready, State, TenantCount, Where, open_store
from nexjob_core.testing.store_contract.helpers import ids, transition
from tests.servers.waiting import wait_until
from tests.upgrade.versions import stop_cleanly

pytestmark = pytest.mark.timeout(600)

APP, QUEUE = "shop", "shop.default"


@pytest.fixture
def store(released, store_url):
    """The current code's view of a store that the release has made, and which is not migrated yet."""
    released.nexjob("migrate")
    with closing(open_store(store_url)) as opened:
        yield opened


def ready_tenants(store):
    return store.ready_tenants(APP, QUEUE, "plain", after=None, limit=99, most=99)


def claim(store, **limits):
    return store.claim_for_tenants(APP, "worker", Grant(QUEUE, "plain", 99, 1), limits)


@pytest.fixture
def old_worker(store, released, current, journal):
    """It is inside a key's first job from before the migration, and jobs with tenants wait behind that."""
    released.call("enqueue_steps", "entry", ["mixed"], [0], 0)
    worker = released.start("worker")
    wait_until(lambda: journal.notes(stalled="entry"), 120)
    current.nexjob("migrate")
    for number, tenant in enumerate(["acme", None, "", "acme", None], 1):
        current.call("enqueue_step", "mixed", number, "default", tenant)
    return worker


def wait_until_finished(store, worker):
    unfinished = Where(app=APP, names=("entry", "plain"), states=tuple(LIVE))
    wait_until(lambda: worker.poll() is not None or store.count(unfinished) == 0, 120, "the jobs to finish")
    assert worker.poll() is None, worker.output()


@pytest.mark.stores("redis", "mongodb")
def test_a_released_worker_passes_keys_on_to_jobs_with_tenants(store, old_worker, current, journal, folder):
    delayed = current.call("enqueue_with", "delayed", {"tenant": "acme", "delay": 0.1})
    expired = current.call("enqueue_with", "expired", {"tenant": "late", "deadline_after": 0.001})
    (folder / "go").touch()

    def states(*wanted):
        return [job.state for job in store.find(Where(app=APP, ids=wanted), limit=9)]

    wait_until(lambda: states(delayed, expired) == [State.ENQUEUED, State.EXPIRED], 120, "the old upkeep")
    wait_until(lambda: journal.notes(key="mixed"), 120)
    new_worker = current.start("worker")
    wait_until_finished(store, new_worker)
    stop_cleanly(old_worker)
    stop_cleanly(new_worker)

    assert journal.by_key("entry") == {"mixed": list(range(6))}
    assert [(note["value"], note["version"]) for note in journal.notes(job="plain")] == [
        ("delayed", "current")
    ]
    tenants = [job.tenant for job in store.find(Where(app=APP, names=("entry",)), limit=9)]
    assert tenants == [None, "acme", None, "", "acme", None]
    store.prune_expired(APP, 0, 99)
    assert ready_tenants(store) == store.tenant_counts(APP, 9) == []


@pytest.mark.stores("redis", "mongodb")
def test_released_commands_show_and_change_jobs_with_tenants(store, released, current, monkeypatch):
    monkeypatch.setattr("nexjob_core.store.redis.search.PAGE", 2)
    with pytest.raises(OutdatedSchema, match="version 1, and this release needs 2"):
        store.migrate(apply=False)
    store.migrate()
    tenants = ["kept", "retried", "cancelled", "deleted", "met", "met", "met", None]
    stored = [current.call("enqueue_with", "job", {"tenant": tenant}) for tenant in tenants]
    kept, retried, cancelled, deleted, *met, _ = stored
    transition(store, State.FAILED, *claim(store, retried=1))

    assert [job["id"] for job in released.jobs()] == stored
    assert released.json("status")["jobs"]["enqueued"] == 7
    released.nexjob("jobs", "retry", retried)
    released.nexjob("jobs", "cancel", cancelled, met[0])
    released.nexjob("jobs", "delete", "--yes", deleted, met[1])

    # A claim takes none of the jobs that are gone, even before they are pruned.
    assert ids(claim(store, met=9)) == [met[2]]
    assert ("retried", 1) in ready_tenants(store)
    store.prune_expired(APP, 0, 99)
    assert sorted(store.ready(APP)) == [Ready(QUEUE, "plain"), Ready(QUEUE, "plain", has_tenant=True)]
    assert ready_tenants(store) == [("kept", 1), ("retried", 1)]
    assert set(store.tenant_counts(APP, 9)) == {TenantCount(name, 1) for name in ("kept", "retried", "met")}
    assert ids(claim(store, kept=9, retried=9, cancelled=9, deleted=9)) == [kept, retried]
    assert ids(store.find(Where(app=APP, tenant="met"), limit=9)) == [met[0], met[2]]
