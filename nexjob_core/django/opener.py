"""Opens the store in one of Django's databases, and never the real one in a test."""

import os
import sqlite3
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from django.db import connections

from nexjob_core.app import App
from nexjob_core.app.opener import StoreOpener
from nexjob_core.errors import ConfigError
from nexjob_core.jobs.django_commits import django_is_testing
from nexjob_core.store import Store, open_store
from nexjob_core.store.sqlite import SqliteStore
from nexjob_core.support.plugins import needs_extra

_INSTEAD = "Set NEXJOB['DATABASE'] to another alias, or NEXJOB['STORE'] to the URL of a store."


class DjangoOpener(StoreOpener):
    def __init__(self, app: App, alias: str | None) -> None:
        """`alias` is that of the database which has the store, or None if it is none of Django's."""
        own, timeout = app.opener, app.settings.heartbeat_timeout
        super().__init__(own.url, migrate=own.migrates, password=own.password, heartbeat_timeout=timeout)
        self.alias = alias

    def unchecked(self) -> Store:
        return self._for_tests if django_is_testing() else super().unchecked()

    def ready(self) -> Store:
        return self._for_tests if django_is_testing() else super().ready()

    def find_url(self) -> str:
        return self.url or url_of(connections[self.alias])

    def open(self, url: str) -> Store:
        store = super().open(url)
        if isinstance(store, SqliteStore) and self.alias is not None:
            store.prepare_writer(_as_django_does)
        return store

    @cached_property
    def _for_tests(self) -> Store:
        """Takes what a test enqueues outside a Harness."""
        store = open_store("memory://")
        store.migrate()
        return store


def url_of(connection: Any) -> str:
    """The URL of a store in the database of one of Django's connections."""
    where = f"DATABASES[{connection.alias!r}]"
    if connection.vendor == "postgresql":
        return _postgres_url(connection)
    if connection.vendor == "mysql":
        with needs_extra("mysql"):
            from nexjob_core.django.mysql import mysql_url

        return mysql_url(connection)
    if connection.vendor != "sqlite":
        engine = connection.settings_dict["ENGINE"]
        raise ConfigError(
            f"Jobs can be kept in PostgreSQL, MySQL or SQLite, and {where} is {engine}. {_INSTEAD}"
        )
    name = str(connection.settings_dict["NAME"])
    if not name or connection.is_in_memory_db() or name.startswith("file:"):
        raise ConfigError(
            f"Jobs need a file that a worker can open, and {where} has NAME {name!r}. {_INSTEAD}"
        )
    return f"sqlite:///{Path(name).resolve()}"


def _postgres_url(connection: Any) -> str:
    with needs_extra("postgres"):
        from psycopg.pq import Conninfo

    # The other OPTIONS are Django's and psycopg's own.
    of_libpq = {option.keyword.decode() for option in Conninfo.get_defaults()}
    given = connection.get_connection_params()
    parameters = {name: str(given[name]) for name in given if name in of_libpq and given[name] is not None}
    # Django's connections must be able to stage calls in the store's tables, so the same role owns those.
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        others = parameters.get("options", os.environ.get("PGOPTIONS", ""))  # libpq reads only one of these
        parameters["options"] = f"{others} -c role={escaped}".strip()
    return f"postgresql://?{urlencode(parameters, quote_via=quote)}"


def _as_django_does(writer: sqlite3.Connection) -> None:
    """A job's ORM borrows this connection. Foreign keys cannot be turned on once it is in a transaction."""
    from django.db.backends.sqlite3._functions import register

    register(writer)
    writer.execute("pragma foreign_keys = on")


def is_in_database(app: App) -> bool:
    """Whether the store is in one of Django's databases. A bindings file may have chosen another."""
    return isinstance(app.opener, DjangoOpener) and app.opener.alias is not None
