"""What only PostgreSQL's log has: its tables' constraints, and writers that run at once."""

from functools import partial

import psycopg
import pytest

from nexjob_core.store import (
    Keep,
    State,
)
from nexjob_core.store.log_protocol import SHARDS
from nexjob_core.testing.store_contract import helpers
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    claim,
    finish,
    to,
    together,
    transition,
)
from tests.servers.waiting import wait_until
from tests.store.test_log import job, lease, start, succeed


@pytest.fixture
def backend(postgres_backend):
    return postgres_backend


def test_job_types_go_once_nothing_refers_to_them(store, postgres_url):
    store.enqueue([helpers.job(queue=f"emptied-{number}") for number in range(50)])
    for number in range(50):
        finish(store, *claim(store, queue=f"emptied-{number}"), keep=Keep.NOTHING)
    store.delete(APP, store.enqueue([job(queue="emptied-log")]))
    store.enqueue(
        [job(queue="in-a-log"), *(helpers.job(name=name, order_hash=1) for name in ("head", "waits"))]
    )

    store.prune_expired(APP, store.info().now + HOUR, 1000)

    with psycopg.connect(postgres_url) as connection:
        counts = [
            connection.execute(f"select count(*) from nexjob_store.{table}").fetchone()[0]
            for table in ("job_types", "logs", "totals")
        ]
    assert counts == [3, 1, 0]


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        ("delete from nexjob_store.segments", "exactly one of"),
        ("delete from nexjob_store.order_keys", "must be open"),
        ("update nexjob_store.live set place = 99 where parked", "rows must come before"),
        ("update nexjob_store.totals set count = 5", "must count the history"),
        ("update nexjob_store.history set holds_key = null", "holds its key"),
        ("update nexjob_store.inputs set job_type = 1", "known type"),
        ("update nexjob_store.live set tenant = 'acme'", "has a tenant"),
        ("update nexjob_store.history set tenant = 'acme'", "has a tenant"),
        ("update nexjob_store.inputs set tenant = 'acme' where id = 3", "has a tenant"),
        ("update nexjob_store.segments set (worker, claim_token) = ('x', first_id)", "one lease"),
    ],
)
def test_verify_names_what_breaks_an_invariant(store, postgres_url, damage, rule):
    store.enqueue([helpers.job(order_hash=0)] * 2)
    transition(store, State.FAILED, *claim(store), hold=True)
    for _ in range(2):
        store.enqueue([job(order_hash=0)])
    assert store.verify() == []
    with psycopg.connect(postgres_url) as connection:
        connection.execute(damage)
    assert rule in " ".join(store.verify())


@pytest.mark.parametrize(
    "damage",
    [
        "update nexjob_store.live set state = 'processing'",
        "update nexjob_store.live set parked = true",
        "insert into nexjob_store.live select * from nexjob_store.live",
        "update nexjob_store.segments set started = unstarted",
    ],
)
def test_the_tables_refuse_a_state_that_cannot_be(store, postgres_url, damage):
    store.enqueue([helpers.job(name="row"), job()])
    with psycopg.connect(postgres_url) as connection, pytest.raises(psycopg.IntegrityError):
        connection.execute(damage)


def test_two_writes_that_each_spill_behind_the_row_that_the_other_finishes_do_not_deadlock(
    own_postgres, connect
):
    store = connect(own_postgres.url)
    store.migrate()
    store.enqueue([job(order_hash=key, stream=None) for key in (1, 2)])
    claims = claim(store)
    store.enqueue([job(order_hash=key) for key in (1, 2)])
    entries = lease(store).spill_blocked(9, since=0)
    writes = [
        partial(store.record, [to(State.SUCCEEDED, row)], [], [entry], [], {})
        for row in claims
        for entry in entries
        if entry[1] != row.order_hash
    ]
    with psycopg.connect(own_postgres.url) as gate:

        def open_once_both_wait():
            wait_until(lambda: own_postgres.execute("select count(*) from pg_locks where not granted") == 2)
            gate.commit()

        gate.execute("select from nexjob_store.live for update")
        together(open_once_both_wait, *writes)

    assert "deadlock" not in own_postgres.log()
    assert (len(claim(store)), store.verify()) == (2, [])


@pytest.mark.parametrize("why", ["lapse", "levelling", "delete"])
def test_revoking_several_shards_does_not_deadlock_with_their_workers_write(own_postgres, connect, why):
    store = connect(own_postgres.url)
    store.migrate()
    # The shards' order is the reverse of the ids'.
    waiting = [store.enqueue([job(order_hash=key)] * 2)[1] for key in (4, 3, 2, 1)]
    store.clock.advance(2 * HOUR)
    claims, (supply,) = start(store, lease(store)), store.look(APP)
    store.clock.advance(1 if why == "lapse" else -HOUR)

    def wait_for_waiters(count):
        wait_until(lambda: own_postgres.execute("select count(*) from pg_locks where not granted") == count)

    def revoke():
        wait_for_waiters(1)
        if why == "delete":
            store.delete(APP, waiting)
        else:
            store.lease(supply.log, "bob", dict.fromkeys(range(SHARDS)), 99, take_over=why == "levelling")

    with psycopg.connect(own_postgres.url) as gate:
        gate.execute("select from nexjob_store.segments where shard = 2 for update")
        together(lambda: succeed(store, claims), revoke, lambda: (wait_for_waiters(2), gate.commit()))

    assert "deadlock" not in own_postgres.log()
    assert store.verify() == []
