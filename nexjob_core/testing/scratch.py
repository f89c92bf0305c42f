"""A store that is made for one test and removed after it, and whose clock stands still."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from tempfile import TemporaryDirectory

from nexjob_core.errors import ConfigError
from nexjob_core.store import Store, open_store
from nexjob_core.store.clock import StillClock
from nexjob_core.support.plugins import needs_extra

# The store adds the clock's offset to the server's time. In a test's database, it uses the offset alone.
_STOP_THE_CLOCK = """
    create or replace function nexjob_store.clock(skew float8) returns timestamptz
    language sql as $$ select to_timestamp(skew) $$
"""


@contextmanager
def scratch_store(given: str, template: str | None, clock: StillClock) -> Iterator[tuple[Store, str]]:
    """An empty store of the kind that is `given`, and its URL."""
    on_postgres = str(given).startswith(("postgresql://", "postgres://"))
    on_mysql, name = str(given).startswith("mysql://"), f"nexjob_test_{secrets.token_hex(8)}"
    if not (on_postgres or on_mysql) and given not in ("memory://", "sqlite://"):
        raise ConfigError(
            "A test's store is memory://, sqlite:// for a temporary file, or the URL of a PostgreSQL "
            "or MySQL server on which the test may create a database. Give one of those as store."
        )
    if template is not None and not (on_postgres or on_mysql):
        raise ConfigError("template names a database to copy, so store must be a PostgreSQL or MySQL URL.")
    with ExitStack() as made:
        if on_postgres:
            url = made.enter_context(_database(given, name, template))
        elif on_mysql:
            with needs_extra("mysql"):
                from nexjob_core.testing.scratch_mysql import mysql_database

            url = made.enter_context(mysql_database(given, name, template))
        elif given == "sqlite://":
            url = f"sqlite:///{made.enter_context(TemporaryDirectory(prefix='nexjob-'))}/test.db"
        else:
            url = given
        store = made.enter_context(closing(open_store(url, clock)))
        if on_postgres and template is not None:
            _execute(url, "drop schema if exists nexjob_store cascade")  # the copy's jobs are not this test's
        store.migrate()
        if on_postgres:
            _execute(url, _STOP_THE_CLOCK)
        yield store, url


@contextmanager
def _database(server: str, name: str, template: str | None) -> Iterator[str]:
    _execute(server, "create database {} template {}", name, template or "template1")
    try:
        yield _with_database(server, name)
    finally:
        _execute(server, "drop database {} with (force)", name)


def _with_database(url: str, name: str) -> str:
    """libpq lets a `dbname` parameter override the path, so that must go too."""
    address, _, query = url.partition("?")
    scheme, _, rest = address.partition("://")
    kept = "&".join(pair for pair in query.split("&") if pair and not pair.startswith("dbname="))
    return f"{scheme}://{rest.partition('/')[0]}/{name}{kept and '?'}{kept}"


def _execute(url: str, statement: str, *names: str) -> None:
    with needs_extra("postgres"):
        from psycopg import errors, sql

        from nexjob_core.store.postgres.errors import translated_errors
        from nexjob_core.store.postgres.server import Server

    with translated_errors(), Server(url, "nexjob:test").open_watched() as connection:
        try:
            connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))
        except (errors.InvalidCatalogName, errors.ObjectInUse, errors.InsufficientPrivilege) as error:
            raise ConfigError(
                f"The test's database cannot be made or dropped: {error.diag.message_primary}. The role "
                "needs CREATEDB, and a template must exist and have no connections."
            ) from None
