"""What is particular to MongoDB: its URLs, its limits, its locks and its failures."""

import os
import random
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import msgspec
import pytest

from nexjob_core.errors import ConfigError, Conflict, StoreUnavailable
from nexjob_core.fleet.shared import PROCESSES
from nexjob_core.fleet.values import Process
from nexjob_core.maintenance.rescue import rescue
from nexjob_core.store import Duplicate, Keep, Progress, Put, Report, State, Where, open_store
from nexjob_core.store.clock import Clock
from nexjob_core.store.mongodb import blobs, server_clock, stalls
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    about,
    add,
    claim,
    dedupe_key,
    finish,
    ids,
    job,
    rows,
    send_back,
    states,
    to,
    together,
    values,
)
from tests.servers.mongodb import MongoServer
from tests.servers.proxy import Proxy
from tests.servers.server import supplied
from tests.servers.waiting import wait_until

MIB = 2**20


@pytest.fixture
def store(mongodb_url, connect):
    store = connect(mongodb_url)
    store.migrate()
    return store


@pytest.fixture
def database(mongodb, mongodb_url):
    return mongodb.database_at(mongodb_url)


@pytest.fixture
def standalone():
    yield from supplied(MongoServer(standalone=True))


@contextmanager
def failing(mongodb, store, command, times, **how):
    """The server fails this store object's next commands of that name."""
    data = {"failCommands": [command], "appName": store._database.label(store.session), **how}
    mongodb.client.admin.command("configureFailPoint", "failCommand", mode={"times": times}, data=data)
    try:
        yield
    finally:
        mongodb.client.admin.command("configureFailPoint", "failCommand", mode="off")


@contextmanager
def frozen(store, *job_ids):
    """The store object stops in a transaction that has written these jobs. Afterwards it goes on."""
    stopped, thawed, attempts = threading.Event(), threading.Event(), []

    def work(transaction):
        attempts.append(transaction)
        transaction.touch(job_ids)
        stopped.set()
        thawed.wait()

    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(store._run.write, work)
        try:
            assert stopped.wait(60)
            yield attempts
        finally:
            thawed.set()
        write.result()


def make_format_1(database):
    database.nexjob_jobs.drop_index("tenant_live")
    database.nexjob_meta.update_one({"_id": "store"}, {"$set": {"version": 1}})


# URLs and servers


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("mongodb://ada:s3cret@127.0.0.1:1", "names no database"),
        ("mongodb://ada:s3cret@127.0.0.1:1/?replicaSet=rs", "names no database"),
        ("mongodb://ada:s3cret@x@127.0.0.1:1/jobs", "percent-encoded"),
        ("mongodb://ada:s3cret/x@127.0.0.1:1/jobs", "percent-encoded"),
        ("mongodb://ada:s3cret%@127.0.0.1:1/jobs", "percent-encoded"),
        ("mongodb://ada:s3cret@127.0.0.1:port/jobs", "malformed"),
        ("mongodb://ada:s3cret@127.0.0.1:1/jo.bs", "malformed"),
        ("mongodb://127.0.0.1:1/jobs?s3cret=1", "an option"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, complaint):
    with pytest.raises(ConfigError, match=complaint) as raised:
        open_store(url).migrate()

    assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_a_wrong_login_is_refused_without_its_password(mongodb, mongodb_url, connect):
    wrong = mongodb_url.replace(mongodb.password, "s3cret")
    for url in (wrong, mongodb_url.replace(f"nexjob:{mongodb.password}@", "")):
        with pytest.raises(ConfigError, match="Check the user, password and authSource") as raised:
            connect(url).migrate()

        assert "s3cret" not in "".join(traceback.format_exception(raised.value))


def test_a_standalone_server_is_refused(standalone, connect):
    with pytest.raises(ConfigError, match=r"standalone.*--replSet"):
        connect(f"mongodb://127.0.0.1:{standalone.port}/jobs").migrate()


def test_no_url_weakens_writes_or_reads(mongodb_url, database, connect):
    weak = "w=0&journal=false&readPreference=secondary&readConcernLevel=available&retryWrites=false"
    store = connect(f"{mongodb_url}?{weak}")
    store.migrate()
    database.command("profile", 2)
    add(store, job(bytes(MIB)))
    finish(store, *claim(store))
    database.command("profile", 0)
    sent = [entry["command"] for entry in database.system.profile.find({"user": {"$regex": "^nexjob@"}})]
    database.system.profile.drop()

    assert states(store) == [State.SUCCEEDED]  # a read from a secondary would have found none
    concerns = [command["writeConcern"] for command in sent if "writeConcern" in command]
    assert {(concern["w"], concern["j"]) for concern in concerns} == {("majority", True)}
    assert {command["readConcern"]["level"] for command in sent if "startTransaction" in command} == {
        "snapshot"
    }
    assert all(name.startswith("nexjob_") for name in database.list_collection_names())


def test_a_user_who_may_only_read_can_look(mongodb, store, database, connect):
    stored = add(store, job())
    database.command("createUser", "reader", pwd=mongodb.password, roles=["read"])
    reader = connect(mongodb.url_of(database.name, "reader"))
    reader.migrate(apply=False)

    assert ids(rows(reader)) == stored
    assert reader.info().id == store.info().id
    with pytest.raises(ConfigError, match="readWrite"):
        add(reader, job())


def test_the_time_is_the_servers(store, monkeypatch):
    real = server_clock.time
    before = store.info().now
    astray = {"time": lambda: real.time() - 9 * HOUR, "monotonic": lambda: real.monotonic() + 5 * HOUR}
    monkeypatch.setattr(server_clock, "time", type("Astray", (), astray))
    add(store, job())

    assert rows(store)[0].created_at == about(before)


def test_large_numbers_come_back_as_plain_ints(store, database):
    database.nexjob_meta.update_one({"_id": "sequence"}, {"$set": {"last": 2**40}})
    new = job(order_hash=2**50, broker_ref=2**50, dedupe_key=dedupe_key(1))
    stored = store.enqueue([new, job(order_hash=2**50)], [Put("record", b"")])
    claims = claim(store)
    send_back(store, *claims, report=Report(), delay=HOUR)
    seen = [stored, add(store, new), claims, store.details(APP, stored), store.blocked(APP, 1)]

    assert stored[0] == 2**40 + 1
    assert msgspec.json.encode([*seen, store.shared_values("")])


# Large values


@pytest.mark.thorough
def test_the_largest_body_is_stored_whole_through_a_cache_of_twice_its_size(store, database):
    body = random.Random(0).randbytes(MIB + 1) * 127
    add(store, job(body))
    (held,) = claim(store)
    is_whole = held.body == body
    finish(store, held, keep=Keep.NO_BODY)

    assert is_whole
    assert database.nexjob_chunks.count_documents({}) == 0


def test_every_kind_of_value_may_be_over_the_document_limit(store):
    large = bytes(range(256)) * (17 * MIB // 256)
    stored = store.enqueue([job(envelope=large)], [Put("record", large)])
    (held,) = claim(store)
    send_back(store, held, progress=large, report=Report(logs=("x" * 17 * MIB,)))
    (kept,) = store.details(APP, stored)

    assert {held.envelope, kept.progress, values(store)["record"]} == {large}
    assert len(kept.attempts[0].logs[0]) == 17 * MIB


def test_a_batch_of_middling_bodies_is_kept_out_of_its_transaction(store, database, monkeypatch):
    monkeypatch.setattr(blobs, "_INLINE_IN_ALL", 3000)
    bodies = [bytes(1000)] * 5 + [b"1" * 1000]
    store.enqueue([job(body) for body in bodies])

    assert database.nexjob_jobs.count_documents({"body": {"$exists": True}}) == 3
    assert [held.body for held in claim(store)] == bodies


def test_no_chunk_outlives_its_value(store, database):
    large, report = bytes(20_000), Report(logs=("x" * 20_000,))
    new = job(large, envelope=large, key=large, dedupe_key=dedupe_key(1))
    stored, duplicate = store.enqueue([new, new], [Put("record", large)])
    with pytest.raises(Conflict):
        store.enqueue([job(large)], [Put("record", large, expected=1)])
    (held,) = claim(store)
    for _ in range(2):
        store.save([Progress(held.id, held.claim_token, large)])
        store.put([Put("record", large)])
    transitions = [to(State.FAILED, held, progress=large, report=report, follow_ups=(job(large),))]

    assert (duplicate, store.transition(transitions), store.transition(transitions)) == (
        Duplicate(stored),
        [True],
        [False],
    )
    assert ids(rows(store, key=large)) == [stored]
    assert database.nexjob_chunks.count_documents({}) == 7
    finish(store, *claim(store), keep=Keep.NOTHING, progress=large, report=report)
    store.delete(APP, [stored])
    store.put([Put("record", None)])
    assert database.nexjob_chunks.count_documents({}) == database.nexjob_loose.count_documents({}) == 0


def test_pruning_sweeps_up_the_chunks_of_a_write_that_failed_long_ago(mongodb, store, database):
    add(store, job(b"1" * 20_000))
    with failing(mongodb, store, "findAndModify", 1, errorCode=8), pytest.raises(StoreUnavailable):
        add(store, job(bytes(20_000)))

    for left in (2, 1):
        store.prune_expired(APP, 0, 9)
        assert database.nexjob_chunks.count_documents({}) == left
        store.clock.advance(2 * HOUR)
    assert [held.body for held in claim(store)] == [b"1" * 20_000]


# Locks


def test_evict_frees_what_a_frozen_process_has_locked(store, mongodb_url, connect):
    other, stored = connect(mongodb_url), store.enqueue([job()] * 5)
    claim(other)

    with frozen(other, stored[1], stored[4]) as attempts:
        store.evict("another")
        assert ids(store.in_flight(APP, "worker")) == stored
        assert ids(store.in_flight(APP, "worker", skip_locked=True)) == [stored[0], *stored[2:4]]
        store.evict(other.session)
        wait_until(lambda: ids(store.in_flight(APP, "worker", skip_locked=True)) == stored, 20)

    assert len(attempts) == 2


def test_a_write_ends_a_frozen_transaction_that_nobody_evicts(store, mongodb_url, connect, monkeypatch):
    monkeypatch.setattr(stalls, "_FROZEN_AFTER", 0.2)
    stored = add(store, job())

    with frozen(connect(mongodb_url), *stored) as attempts:
        assert ids(claim(store)) == stored

    assert len(attempts) == 2


def test_a_migration_ends_the_transaction_that_a_killed_process_left_open(
    store, database, mongodb_url, connect, monkeypatch
):
    monkeypatch.setattr(stalls, "_FROZEN_AFTER", 0.2)
    stored = add(store, job())
    make_format_1(database)

    with frozen(connect(mongodb_url), *stored) as attempts:
        store.migrate()

    assert len(attempts) == 2
    assert "tenant_live" in database.nexjob_jobs.index_information()


def test_an_index_may_take_longer_to_build_than_any_other_command(
    mongodb, store, database, mongodb_url, connect
):
    make_format_1(database)
    hasty = connect(f"{mongodb_url}?socketTimeoutMS=1000")

    with failing(mongodb, hasty, "createIndexes", 1, blockConnection=True, blockTimeMS=1500):
        hasty.migrate()

    assert "tenant_live" in database.nexjob_jobs.index_information()


def test_a_large_enqueue_gets_past_workers_that_keep_its_keys_busy(store, mongodb_url, connect):
    order_hashes, done = range(200), threading.Event()
    store.enqueue([job(order_hash=order_hash, name=f"{order_hash % 4}") for order_hash in order_hashes])

    def churn(own, name):
        while not done.is_set():
            send_back(own, *claim(own, name=name))

    def feed():
        try:
            wait_until(lambda: all(found.worker for found in rows(store)))
            return store.enqueue([job(order_hash=order_hash) for order_hash in order_hashes] * 5)
        finally:
            done.set()

    workers = [lambda name=name: churn(connect(mongodb_url), name) for name in "0123"]
    stored, *_ = together(feed, *workers)

    assert ids(rows(store, states=(State.WAITING,))) == stored


def test_a_key_is_not_left_without_a_head_when_a_job_joins_as_the_last_leaves(store, mongodb_url, connect):
    other = connect(mongodb_url)
    add(store, job(order_hash=1))
    for _ in range(20):
        (held,) = claim(store)
        together(lambda held=held: finish(store, held), lambda: add(other, job(order_hash=1)))

    assert len(claim(store)) == 1


def test_a_job_that_joined_after_a_write_had_read_the_clock_is_due(store, mongodb_url):
    later = Clock()
    later.advance(HOUR)
    add(store, job(order_hash=1))
    with closing(open_store(mongodb_url, clock=later)) as other:
        joined = add(other, job(order_hash=1))
    finish(store, *claim(store))

    assert ids(claim(store)) == joined


# Failures


def test_a_commit_whose_answer_is_lost_is_made_once(store, mongodb_url, connect):
    with Proxy(mongodb_url) as proxy:
        far = connect(f"{proxy.url}?directConnection=true")
        dropped = proxy.drop_reply_to(b"commitTransaction")
        stored = add(far, job())
        far.close()

    assert dropped.is_set()
    assert ids(rows(store)) == stored


def test_a_commit_that_stays_in_doubt_is_reported_and_not_repeated(mongodb, store):
    doubt = {"code": 64, "errmsg": "waiting for replication timed out", "errInfo": {"wtimeout": True}}
    with (
        failing(mongodb, store, "commitTransaction", 2, writeConcernError=doubt),
        pytest.raises(StoreUnavailable),
    ):
        add(store, job())

    wait_until(lambda: rows(store))
    assert store.count(Where(app=APP)) == 1


@pytest.mark.thorough
def test_what_was_stored_survives_a_kill_and_a_silent_server_is_unavailable(own_mongodb, connect):
    hasty = "serverSelectionTimeoutMS=1000&connectTimeoutMS=1000&heartbeatFrequencyMS=500&socketTimeoutMS=0"
    url = own_mongodb.create_database()
    store, impatient = connect(url), connect(f"{url}?{hasty}")
    store.migrate()
    before, listener, stored = store.info(), store.listen(APP), []

    def feed():
        while True:
            stored.extend(add(store, job(order_hash=1, dedupe_key=dedupe_key(len(stored)))))

    def kill():
        wait_until(lambda: len(stored) > 20)
        own_mongodb.crash()

    with pytest.raises(StoreUnavailable):
        together(feed, kill)
    with pytest.raises(StoreUnavailable):
        listener.wait(0)
    own_mongodb.start()

    assert ids(rows(store))[: len(stored)] == stored
    assert add(store, job(dedupe_key=dedupe_key(len(stored) - 1))) == [Duplicate(stored[-1])]
    assert add(store, job())[0] > stored[-1]
    assert store.info().up_since > before.now
    assert listener.wait(0)
    store.notify(APP)
    assert listener.wait(60)
    listener.close()

    wait_until(lambda: is_reachable(impatient))
    os.kill(own_mongodb.process.pid, signal.SIGSTOP)
    try:
        assert not is_reachable(impatient)
    finally:
        os.kill(own_mongodb.process.pid, signal.SIGCONT)


def is_reachable(store):
    try:
        store.put([Put("key", b"")])
    except StoreUnavailable:
        return False
    return True


def test_a_connection_made_while_the_server_was_starting_is_not_used_for_ever(store):
    add(store, job())
    for server in store._database.handle.client._get_topology()._servers.values():
        for connection in server.pool.conns:
            connection.supports_sessions = False  # as that server's greeting leaves it

    with pytest.raises(StoreUnavailable, match="Sessions are not supported"):
        claim(store)
    assert len(claim(store)) == 1


# Shared tiers


def test_a_dead_workers_job_is_rescued_where_sessions_cannot_be_ended(mongodb, store):
    add(store, job())
    claim(store)
    (worker,) = store.busy_workers(APP)
    store.put([PROCESSES.put(APP, worker, Process("host", 1, "gone", 0, 60, None, ()))])
    store.clock.advance(HOUR)

    with failing(mongodb, store, "aggregate", 1, errorCode=8000):  # as Atlas refuses $currentOp
        rescue(store, APP)

    assert states(store) == [State.ENQUEUED]


def test_a_server_that_is_too_old_is_refused(mongodb_url, connect, monkeypatch):
    monkeypatch.setattr("nexjob_core.store.mongodb.database.OLDEST_WIRE_VERSION", 1000)
    with pytest.raises(ConfigError, match=r"MongoDB 6\.0 or later"):
        connect(mongodb_url).migrate()
