"""The user's own table, in the store's database."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.servers import mysql


class Ledger:
    def __init__(self, url, definition="n integer"):
        self.url = url
        self.is_sqlite = url.startswith("sqlite")
        self.is_mysql = url.startswith("mysql")
        self.is_postgres = url.startswith("postgres")
        self.table = "public.ledger" if self.is_postgres else "ledger"
        self.sleep = "select sleep(600)" if self.is_mysql else "select pg_sleep(600)"
        self.insert = f"insert into {self.table} values ({'?' if self.is_sqlite else '%s'})"
        self.run(f"create table {self.table} ({definition})")

    def connect(self):
        if self.is_sqlite:
            return sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=30)
        return mysql.connect(self.url) if self.is_mysql else psycopg.connect(self.url)

    def run(self, sql):
        with closing(self.connect()) as connection:
            (cursor := connection.cursor()).execute(sql)
            rows = list(cursor.fetchall()) if cursor.description else None
            connection.commit()
        return rows

    def rows(self):
        return sorted(n for (n,) in self.run(f"select n from {self.table}"))


@pytest.fixture
def ledger(store_url):
    return Ledger(store_url)
