"""The outbox behind `connection=`: it stages a call inside the caller's own transaction.

A staged call is a shared value, so it takes no lock of ours however long that transaction stays open. Once it
has committed, a worker enqueues it in the usual way: see `maintenance/unstage.py`.
"""

import inspect
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, cast

import msgspec

from nexjob_core.errors import ConfigError
from nexjob_core.jobs.django_commits import enqueue_on_commit, is_test_store
from nexjob_core.store import NewJob, Store, sql_store

Wait = Callable[[Any], Awaitable[Any]]
"""Gives the outcome of a driver's call, which an asynchronous driver has returned as an awaitable."""

_KINDS = "a connection of a DB-API driver, SQLAlchemy or Django, or a SQLAlchemy session"
_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s"}
# Most drivers raise ProgrammingError for a missing table, or for another database's SQL. Some only say so.
_NOT_THE_STORE = re.compile(r"no such table|syntax error|no database selected|invalid object name", re.I)


def staged_prefix(app: str) -> str:
    return f"{app}/staged/"


def stage(store: Store, job: NewJob, connection: Any) -> None:
    if "django" in _libraries_of(connection) and is_test_store(store):
        enqueue_on_commit(store, job, [connection])
    else:
        with suppress(StopIteration):  # it never waits, so one step runs it to its end
            _stage(store, job, connection, _refuse_to_wait).send(None)


async def astage(store: Store, job: NewJob, connection: Any) -> None:
    if "django" in _libraries_of(connection):
        from asgiref.sync import sync_to_async

        return await sync_to_async(stage)(store, job, connection)
    return await _stage(store, job, connection, _wait)


async def _wait(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


async def _refuse_to_wait(result: Any) -> Any:
    if inspect.isawaitable(result):
        with suppress(AttributeError):  # only a coroutine has it, and would warn that it was never awaited
            cast(Any, result).close()
        raise ConfigError("That connection is asynchronous. Use aenqueue or apublish with it.")
    return result


async def _stage(store: Store, job: NewJob, connection: Any, wait: Wait) -> None:
    prefix, value = staged_prefix(job.app), msgspec.msgpack.encode(job)
    sql, values = sql_store(store, "connection=").staging_statement(prefix, value)
    try:
        added = await _insert(connection, sql, values, wait)
    except Exception as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy's own error quotes the call's arguments
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if "ProgrammingError" not in kinds and not _NOT_THE_STORE.search(str(cause)):
            raise  # as it is, since the caller may retry after a deadlock or a lost connection
        raise ConfigError(
            f"That connection cannot write to the store of {job.app}. Is it to another database? "
            f"The database said: {str(cause).splitlines()[0]}"
        ) from error
    if added != 1:
        raise ConfigError(
            f"That connection is to another database, not to the store of {job.app}. "
            "Give connection= a connection to the store's database."
        )
    store.notify(job.app)


async def _insert(connection: Any, sql: str, values: dict[str, object], wait: Wait) -> Any:
    """Returns how many rows it has added."""
    libraries = _libraries_of(connection)
    if "sqlalchemy" in libraries and hasattr(connection, "execute"):
        from sqlalchemy import text

        return (await wait(connection.execute(text(sql), values))).rowcount
    placeholder = "%s" if "django" in libraries else _placeholder_of(connection)
    if placeholder is None or not hasattr(connection, "cursor"):
        raise ConfigError(
            f"connection= takes {_KINDS}, not {type(connection).__name__}. "
            "To join a job's own transaction, use enqueue_on_success or current_job().publish."
        )
    names = re.compile(rf"(?<!:):({'|'.join(values)})\b")
    statement = names.sub(placeholder, sql.replace("%", "%%") if placeholder == "%s" else sql)
    cursor = await wait(connection.cursor())
    try:
        await wait(cursor.execute(statement, tuple(values[name] for name in names.findall(sql))))
        return cursor.rowcount
    finally:
        with suppress(Exception):  # it would hide the statement's error
            await wait(cursor.close())


def _libraries_of(connection: Any) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(connection).__mro__}


def _placeholder_of(connection: Any) -> str | None:
    """A driver's package has its `paramstyle`. A wrapper, such as aiomysql's, has the driver's `Error`."""
    for kind in (*type(connection).__mro__, getattr(connection, "Error", object)):
        module = kind.__module__
        while module:
            if style := getattr(sys.modules.get(module), "paramstyle", None):
                return _PLACEHOLDERS.get(style)
            module = module.rpartition(".")[0]
    return None
