"""What only SQLite has: a path, one lock for the whole file, and perhaps the user's own tables."""

import os
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from nexjob_core.errors import ConfigError, StoreUnavailable
from nexjob_core.store import Promoted, Put, State, open_store
from nexjob_core.store.sqlite import SqliteStore, database, files
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    add,
    claim,
    claim_for,
    dedupe_key,
    ids,
    job,
    rows,
    states,
    to,
    together,
    transition,
    values,
)


@pytest.fixture
def backend(sqlite_backend):
    return sqlite_backend


@pytest.fixture
def outsider(tmp_path):
    """The user's own connection to the store's file."""
    with closing(sqlite3.connect(tmp_path / "jobs.db", isolation_level=None)) as connection:
        yield connection


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(database, "BUSY_TIMEOUT", 0.1)


def python(code, *arguments):
    command = [sys.executable, "-c", f"import sys; from nexjob_core.store import *\n{code}", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_relative_path_is_fixed_when_the_store_is_made_and_opened_later(tmp_path, monkeypatch, connect):
    monkeypatch.chdir(tmp_path)
    store = connect("sqlite:///my jobs.db")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert not (tmp_path / "my jobs.db").exists()

    store.migrate()

    assert store.durable
    assert (tmp_path / "my jobs.db").exists()


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://",
        "sqlite:///",
        "sqlite://:memory:",
        "sqlite:///:memory:",
        "sqlite://jobs.db",
        "sqlite:///file:jobs?mode=memory",
        "memory://shared",
    ],
)
def test_a_url_that_names_no_file_is_refused(url):
    with pytest.raises(ConfigError, match=re.escape("sqlite:///relative.db")):
        open_store(url)


@pytest.mark.parametrize("name", ["missing/jobs.db", "notes.txt", "folder"])
def test_a_path_that_cannot_hold_a_database_is_named(tmp_path, connect, name):
    notes = "Not a database.\n" * 100
    (tmp_path / "notes.txt").write_text(notes)
    (tmp_path / "folder").mkdir()
    store = connect(f"sqlite:///{tmp_path / name}")

    for use in (store.migrate, lambda: add(store, job())):
        with pytest.raises(ConfigError, match=re.escape(str(tmp_path / name))):
            use()
    assert (tmp_path / "notes.txt").read_text() == notes


def test_the_users_own_tables_and_version_are_left_alone(backend, connect, outsider):
    outsider.executescript("create table live (id); insert into live values (7); pragma user_version = 42")
    store = connect(backend.url)
    store.migrate()
    add(store, job())

    names = {name for (name,) in outsider.execute("select name from sqlite_master")}
    assert {name for name in names if not name.startswith("nexjob_")} == {"live"}
    assert outsider.execute("select * from live").fetchall() == [(7,)]
    assert outsider.execute("pragma user_version").fetchall() == [(42,)]


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        ("update nexjob_live set tenant = 'a' where state = 'failed'", "must not count for a tenant"),
        ("update nexjob_live set state = 'processing' where parked", "must not be claimed as a follower"),
    ],
)
def test_verify_names_a_job_whose_tenant_is_mishandled(store, outsider, damage, rule):
    store.enqueue([job(tenant="a", order_hash=1)] * 2)
    transition(store, State.FAILED, *claim_for(store, {"a": 9}), hold=True)
    assert store.verify() == []

    outsider.execute(damage)

    (problem,) = store.verify()
    assert rule in problem


def test_tenants_take_turns_within_a_claims_bound_in_bytes(store):
    store.enqueue([job(bytes(100), tenant=tenant) for tenant in "aaabbb"])

    assert [each.tenant for each in claim_for(store, {"a": 3, "b": 3}, max_bytes=150)] == ["a", "b"]


def test_commits_are_flushed_to_disk(store):
    with store._database.write() as transaction:
        names = ("journal_mode", "synchronous", "fullfsync")
        settings = [transaction.connection.execute(f"pragma {name}").fetchone() for name in names]

    assert settings == [("wal",), (2,), (1,)]


def test_an_id_is_not_reused_after_its_rows_are_deleted(store, outsider):
    (first,) = add(store, job())
    outsider.executescript("delete from nexjob_live; delete from nexjob_inputs")

    assert add(store, job())[0] > first


def test_a_locked_file_is_unavailable_and_nothing_is_written(store, outsider, impatient):
    add(store, job(), job())
    (held,) = claim(store, 1)
    outsider.execute("begin immediate")

    for write in (
        lambda: store.enqueue([job(dedupe_key=dedupe_key(1))], [Put("position", b"1")]),
        lambda: store.transition([to(State.SUCCEEDED, held)]),
        lambda: claim(store),
    ):
        with pytest.raises(StoreUnavailable, match="locked"):
            write()

    outsider.execute("rollback")
    assert states(store) == [State.PROCESSING, State.ENQUEUED]
    assert values(store) == {}
    assert isinstance(add(store, job(dedupe_key=dedupe_key(1)))[0], int)


def test_a_thread_does_not_wait_for_ever_behind_another(store, impatient):
    with store._database.write(), pytest.raises(StoreUnavailable):
        together(lambda: add(store, job()))

    assert rows(store) == []


def test_a_writer_waits_for_a_lock_that_is_given_up(store, peer):
    locked, other = threading.Event(), peer()

    def hold_briefly():
        with other._database.write():
            locked.set()
            threading.Event().wait(0.2)

    _, stored = together(hold_briefly, lambda: locked.wait() and add(store, job()))

    assert ids(rows(store)) == stored


def test_an_idle_worker_needs_no_write_lock(store, outsider, impatient):
    add(store, job(delay=HOUR), job(name="unknown"), job(app="other"))
    outsider.execute("begin immediate")

    store.migrate()
    store.notify(APP)

    assert claim(store) == []
    assert store.promote(APP, 10).count == 0
    assert store.promote("other", 10) == Promoted(0, None)


def test_a_write_that_fails_halfway_is_undone(store):
    with pytest.raises(OverflowError):
        store.enqueue([job(dedupe_key=dedupe_key(1)), job(priority=2**63)], [Put("position", b"1")])

    assert values(store) == {}
    assert add(store, job(dedupe_key=dedupe_key(1))) == ids(rows(store))


@pytest.mark.thorough
def test_ten_processes_that_start_together_on_an_empty_file_all_come_up(backend, connect):
    code = """
store = open_store(sys.argv[1])
print(flush=True)
sys.stdin.read()
store.migrate()
print(*store.enqueue([NewJob("shop", "orders", "record", None)]))
"""
    processes = [python(code, backend.url) for _ in range(10)]
    for process in processes:
        process.stdout.readline()
    outputs = together(*[process.communicate for process in processes])

    assert [process.returncode for process in processes] == [0] * 10
    assert sorted(int(output) for output, _ in outputs) == ids(rows(connect(backend.url)))


def test_a_file_that_another_thread_has_just_made_is_not_taken_for_lost(backend, connect, monkeypatch):
    store = connect(backend.url)

    def overtaken(name):
        monkeypatch.undo()
        try:
            return os.stat(name)  # noqa: PTH116
        finally:
            store.migrate()

    monkeypatch.setattr(files, "os", SimpleNamespace(stat=overtaken))
    store.migrate()

    assert files.os is os, "the race was never run"
    assert add(store, job()) == ids(rows(store))


def test_a_listener_hears_another_process_commit(backend, store):
    code = 'open_store(sys.argv[1]).enqueue([NewJob("shop", "orders", "record", None)])'
    with closing(store.listen(APP)) as listener:
        assert not listener.wait(0.05)
        with python(code, backend.url):
            assert listener.wait(60)

    assert len(claim(store)) == 1


@pytest.mark.parametrize("same_object", [True, False])
def test_a_writer_that_never_rests_lets_others_in(store, peer, same_object):
    hog, done = store if same_object else peer(), threading.Event()

    def write_without_rest():
        while not done.is_set():
            with hog._database.write():
                done.wait(0.06)

    def write_now_and_then():
        try:
            for _ in range(10):
                done.wait(0.01)
                add(store, job())
        finally:
            done.set()

    together(write_without_rest, write_now_and_then)

    assert len(rows(store)) == 10


def test_the_users_own_objects_neither_stop_a_migration_nor_are_lost_in_it(backend, connect, outsider):
    outsider.create_collation("mine", lambda *_: 0)
    outsider.executescript(f"""
        {SqliteStore.migrations[0].sql}
        update nexjob_meta set version = 1, oldest = 1;
        create table sorted (name text collate mine);
        create index by_name on sorted (name);
        create view stale as select * from gone;
        create view backlog as select count(*) from nexjob_live;
        create index by_worker on nexjob_live (worker);
    """)
    store = connect(backend.url)

    store.migrate()
    add(store, job())

    assert outsider.execute("select * from backlog").fetchall() == [(1,)]
    assert {"by_name", "stale", "by_worker"} < {
        name for (name,) in outsider.execute("select name from sqlite_master")
    }
