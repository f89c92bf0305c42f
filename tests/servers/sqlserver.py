"""Databases on the SQL Server, or Babelfish, whose administrator's URL is in NEXJOB_TEST_MSSQL.

The tests start no such server.
"""

import os
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import pymssql
import pytest

from tests.servers.databases import BaseDatabases

URL = os.environ.get("NEXJOB_TEST_MSSQL")


def connect(url, **options):
    """A pymssql connection to a mssql:// URL."""
    parts = urlsplit(url)
    login = {"user": unquote(parts.username or ""), "password": unquote(parts.password or "")}
    place = {"server": parts.hostname, "port": str(parts.port or 1433), "database": parts.path[1:]}
    return pymssql.connect(**login | place | {"encryption": "require"} | options)


class Databases(BaseDatabases):
    def __init__(self, url):
        super().__init__(url)
        self._connection = connect(url, autocommit=True)
        self.is_babelfish = "Babelfish" in self.execute("select @@version")[0]

    def create_database(self):
        name, url = self.new_name()
        self._alone(f"create database {name}")
        if not self.is_babelfish:  # which always behaves so
            for setting in ("read_committed_snapshot", "allow_snapshot_isolation"):
                self.execute(f"alter database {name} set {setting} on")
        return url

    def drop_database(self, url):
        self.end_sessions(url)
        self._alone(f"drop database {urlsplit(url).path[1:]}")

    def empty(self, url):
        self.end_sessions(url)
        resets = {
            "nexjob_meta": "update nexjob_meta set version = 2, oldest = 2",
            "nexjob_ids": "update nexjob_ids set last_id = 0",
        }
        statements = [
            resets.get(table) or f"{'delete from' if table.startswith('nexjob_') else 'drop table'} {table}"
            for table in self.execute(f"use {urlsplit(url).path[1:]}; select name from sys.tables")
        ]
        self.execute(";".join([*statements, f"use {urlsplit(self.url).path[1:]}"]))

    def close(self):
        self.drop_spare_databases()
        self._connection.close()

    def end_sessions(self, url):
        """Cuts every connection to one database, and waits until they have gone."""
        using = f"database_id = db_id('{urlsplit(url).path[1:]}') and is_user_process = 1"
        while sessions := self.execute(f"select session_id from sys.dm_exec_sessions where {using}"):
            for session in sessions:
                with suppress(pymssql.Error):  # it has ended by itself
                    self.execute(f"kill {session}")

    def execute(self, statement):
        """Returns the first column."""
        with self._connection.cursor() as cursor:
            cursor.execute(statement)
            found = [row[0] for row in cursor.fetchall()] if cursor.description else []
            while cursor.nextset():
                pass
            return found

    def _alone(self, statement):
        """Two test processes that create or drop a database at once may fail each other."""
        self.execute("exec sp_getapplock 'nexjob_tests', 'Exclusive', 'Session'")
        try:
            self.execute(statement)
        finally:
            self.execute("exec sp_releaseapplock 'nexjob_tests', 'Session'")


@pytest.fixture(scope="session")
def sqlserver():
    if not URL:
        pytest.skip("NEXJOB_TEST_MSSQL names no server.")
    yield (databases := Databases(URL))
    databases.close()


@pytest.fixture
def sqlserver_url(sqlserver):
    """An empty database."""
    with sqlserver.database() as url:
        yield url
