"""The SQL stores' databases."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from nexjob_core.testing.store_contract import Backend, connect, peer, store  # noqa: F401
from tests.servers import mysql, sqlserver

SQL_BACKENDS = ["sqlite", "postgres", "mysql", pytest.param("mariadb", marks=pytest.mark.thorough)]
SQL_BACKENDS += ["sqlserver"] if sqlserver.URL else []


def connect_directly(url):
    if url.startswith("sqlite"):
        return sqlite3.connect(url.removeprefix("sqlite:///"))
    if url.startswith("mssql"):
        return sqlserver.connect(url)
    return mysql.connect(url) if url.startswith("mysql") else psycopg.connect(url)


def run_sql(url, statement):
    """Commits it, and returns its rows. Each `{}` becomes the prefix of the store's tables."""
    with closing(connect_directly(url)) as connection:
        cursor = connection.cursor()
        cursor.execute(statement.replace("{}", "nexjob_store." if url.startswith("postgres") else "nexjob_"))
        found = list(cursor.fetchall()) if cursor.description else []
        connection.commit()
        return found


def sql_backend(url, more_tables=("edges", "successes")):
    def pretend_upgrade(version, oldest):
        run_sql(url, f"update {{}}meta set version = {version}, oldest = {oldest}")

    def count_traces():
        tables = ("live", "history", "inputs", "attempts", "segments", *more_tables)
        return sum(run_sql(url, f"select count(*) from {{}}{table}")[0][0] for table in tables)

    return Backend(url, pretend_upgrade, count_traces)


@pytest.fixture
def memory_backend():
    return Backend("memory://")


@pytest.fixture
def sqlite_backend(tmp_path):
    return sql_backend(f"sqlite:///{tmp_path}/jobs.db")


@pytest.fixture
def postgres_backend(postgres_url):
    return sql_backend(postgres_url, ["dependencies"])


def backend_on(server, request):
    """A test that begins by migrating cannot tell an emptied database from a new one."""
    with server.emptied_database() if "store" in request.fixturenames else server.database() as url:
        yield sql_backend(url)


@pytest.fixture
def mysql_backend(request):
    yield from backend_on(request.getfixturevalue("mysql"), request)


@pytest.fixture
def mariadb_backend(mariadb, request):
    yield from backend_on(mariadb, request)


@pytest.fixture
def sqlserver_backend(request):
    yield from backend_on(request.getfixturevalue("sqlserver"), request)


def pytest_collection_modifyitems(items):
    """The contract's races and model take minutes on MongoDB."""
    for item in items:
        if item.path.name == "test_mongodb_contract.py" and item.function.__module__.endswith(
            ("races", "model")
        ):
            item.add_marker(pytest.mark.thorough)
