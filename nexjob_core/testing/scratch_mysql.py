"""A database on a MySQL server that is made for one test."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import pymysql

from nexjob_core.errors import ConfigError
from nexjob_core.store.clock import Clock
from nexjob_core.store.mysql import MySqlStore

_TABLES = """
    select table_name from information_schema.tables
    where table_schema = %s and table_type = 'BASE TABLE' and left(table_name, 7) <> 'nexjob_'
"""
_STORED_COLUMNS = """
    select column_name from information_schema.columns
    where table_schema = %s and table_name = %s and coalesce(generation_expression, '') = ''
"""


@contextmanager
def mysql_database(server: str, name: str, template: str | None) -> Iterator[str]:
    """Yields its URL."""
    outside, url = (
        urlsplit(server)._replace(path=f"/{each}").geturl() for each in ("information_schema", name)
    )
    with _managing(outside) as cursor:
        cursor.execute(f"create database {name} {_defaults_of(cursor, template)}")
    try:
        if template is not None:
            with _managing(url) as cursor:
                _copy_tables(cursor, template)
        yield url
    finally:
        with _managing(outside) as cursor:
            # The drop would wait for a transaction that the test has left open.
            for (session,) in _rows(
                cursor, "select id from information_schema.processlist where db = %s", name
            ):
                with suppress(pymysql.OperationalError):  # it has ended by itself
                    cursor.execute("kill %s", [session])
            cursor.execute(f"drop database {name}")


def run_sql(url: str, statement: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
    """On a connection of its own, since a job's transaction refuses a statement such as CREATE TABLE."""
    with closing(_connect(url)) as connection, connection.cursor() as cursor:
        cursor.execute(statement, parameters or None)
        return list(cursor.fetchall())


def _defaults_of(cursor: Any, template: str | None) -> str:
    if template is None:
        return "character set utf8mb4"
    query = "select default_collation_name from information_schema.schemata where schema_name = %s"
    if not (found := _rows(cursor, query, template)):
        raise ConfigError(f"The template {template!r} does not exist, or this account cannot see it.")
    return f"collate {found[0][0]}"


def _copy_tables(cursor: Any, template: str) -> None:
    """The template's jobs are not this test's, so the store's tables are left out."""
    cursor.execute("set foreign_key_checks = 0, sql_mode = 'no_auto_value_on_zero'")
    for (table,) in _rows(cursor, _TABLES, template):
        source = f"{_quoted(template)}.{_quoted(table)}"
        cursor.execute(_rows(cursor, f"show create table {source}")[0][1])
        columns = ", ".join(_quoted(column) for (column,) in _rows(cursor, _STORED_COLUMNS, template, table))
        cursor.execute(f"insert into {_quoted(table)} ({columns}) select {columns} from {source}")


def _quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def _rows(cursor: Any, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
    cursor.execute(statement, parameters or None)
    return list(cursor.fetchall())


def _connect(url: str) -> Any:
    (connection := MySqlStore(url, Clock()).connect_for_job()).set_timeout(None)
    connection.driver.query("set names utf8mb4, autocommit = 1")
    return connection.driver


@contextmanager
def _managing(url: str) -> Iterator[Any]:
    try:
        with closing(_connect(url)) as connection:
            yield connection.cursor()
    except pymysql.Error as error:
        raise ConfigError(
            f"The test's database cannot be made or dropped: {error.args[-1]}. "
            "The account needs all privileges on the databases `nexjob_test_%`."
        ) from None
