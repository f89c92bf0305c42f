"""Makes a connection of Django's over a job's own transaction."""

from functools import cache
from typing import Any

from django.db import connections, transaction
from django.db.backends.signals import connection_created


def borrow(alias: str, lent: Any) -> Any:
    """To Django, it is within an `atomic()` block that never ends. So its own blocks are savepoints."""
    connection = connections.create_connection(alias)
    connection.inc_thread_sharing()
    connection.in_atomic_block = True
    connection.atomic_blocks = [transaction.atomic(alias)]
    connection.close = lambda: None  # handlers that were written for other queues close their connections
    if connection.vendor == "sqlite":
        connection.connection = _Sqlite(lent)
        return connection
    if connection.vendor == "mysql":
        from nexjob_core.django.mysql import set_up_mysql

        set_up_mysql(connection, lent)
    else:
        _set_up_postgres(connection, lent)
    connection_created.send(type(connection), connection=connection)  # django.contrib.postgres adds types
    return connection


def _set_up_postgres(connection: Any, lent: Any) -> None:
    from psycopg.adapt import AdaptersMap

    parameters = connection.get_connection_params()
    lent.cursor_factory, lent._adapters = parameters["cursor_factory"], AdaptersMap(parameters["context"])
    connection.connection = lent
    with connection.wrap_database_errors:
        connection._configure_connection(lent)  # the time zone and the role, which end with the job


class _Sqlite:
    """As much of a sqlite3 connection as Django uses."""

    def __init__(self, lent: Any) -> None:
        self._lent = lent
        self.getlimit = lent.cursor().connection.getlimit

    def cursor(self, factory: type | None = None) -> Any:
        cursor = self._lent.cursor()
        if factory is not None:
            cursor.__class__ = _both(factory, cursor.__class__)
        return cursor


@cache
def _both(djangos: type, ours: type) -> type:
    """Django's cursor translates placeholders, and ours refuses to run once the transaction has ended."""
    return type("Cursor", (djangos, ours), {})
