import sqlite3
from contextlib import closing

import psycopg
import pytest
from pymysql.constants import CLIENT

from nexjob_core.errors import OutdatedSchema
from nexjob_core.store import ABSENT, Grant, Put, State
from nexjob_core.testing.store_contract import *  # noqa: F403
from nexjob_core.testing.store_contract.helpers import APP, NAME, QUEUE, claim, ids, job, to
from nexjob_core.testing.store_contract.schema import assert_usable
from tests.servers import mysql, sqlserver
from tests.store.conftest import SQL_BACKENDS


# Memory is SQLite again.
@pytest.fixture(params=[pytest.param("memory", marks=pytest.mark.thorough), *SQL_BACKENDS])
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.fixture(params=SQL_BACKENDS)
def durable_backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


def run_by_hand(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    elif url.startswith("mysql"):
        connection = mysql.connect(url, autocommit=True, client_flag=CLIENT.MULTI_STATEMENTS)
        with connection, connection.cursor() as cursor:
            cursor.execute(script)
    elif url.startswith("mssql"):
        with closing(sqlserver.Databases(url)) as database:
            database.execute(script)
    else:
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(script)


def test_the_script_run_by_hand_gives_a_usable_store(durable_backend, connect):
    store = connect(durable_backend.url)
    script = store.migration_sql()
    with pytest.raises(OutdatedSchema):
        store.migrate(apply=False)

    run_by_hand(durable_backend.url, script)

    store.migrate(apply=False)
    assert store.migration_sql() == ""
    assert_usable(store)


def test_one_commit_records_results_and_claims_the_jobs_that_they_free_unless_a_guard_is_stale(store):
    _, second, third = store.enqueue([job(order_hash=1)] * 3)
    store.put([Put("pause", b"")])

    def exchange(claims, guards):
        results = [to(State.SUCCEEDED, each) for each in claims]
        return store.transition_and_claim(results, APP, "ada", [Grant(QUEUE, NAME, 9)], 9, guards)

    applied, claims = exchange(claim(store), {})
    assert (applied, ids(claims)) == ([True], [second])
    assert exchange(claims, {"pause": ABSENT}) == ([True], None)
    applied, claims = exchange(claims, {})
    assert (applied, ids(claims)) == ([False], [third])
