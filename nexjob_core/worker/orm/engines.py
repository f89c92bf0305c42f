"""The engines that a worker's jobs share, so that each statement is compiled once. They have no pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, event
from sqlalchemy.dialects import registry

from nexjob_core.errors import NexJobError
from nexjob_core.worker.orm import dialects
from nexjob_core.worker.orm.dialects import SAVEPOINT, InJob, savepoint_of
from nexjob_core.worker.orm.savepoint import Savepoint

for _database, _class in dialects.CLASSES.items():
    registry.register(f"{_database}.nexjob", dialects.__name__, _class)
    registry.register(f"{_database}.nexjob_async", dialects.__name__, f"Async{_class}")

_connecting: ContextVar[Savepoint | None] = ContextVar("nexjob_connecting", default=None)


@contextmanager
def connecting(savepoint: Savepoint) -> Iterator[None]:
    """Within this, an engine's `connect` gives the connection of the savepoint's transaction."""
    before = _connecting.set(savepoint)
    try:
        yield
    finally:
        _connecting.reset(before)


@lru_cache(maxsize=256)
def shared_engine(owner: object, dialect: str, asynchronous: bool, users: Engine | None) -> Engine:
    """Each `owner` has its own, since an engine learns about its database once.

    It takes over those settings of the user's engine that decide what is written and what is logged.
    """
    settings: dict[str, Any] = {}
    if users is not None:
        options = users.get_execution_options()
        settings = {
            "echo": users.echo,
            "hide_parameters": users.hide_parameters,
            "execution_options": {name: options[name] for name in options if name != "isolation_level"},
            "json_serializer": getattr(users.dialect, "_json_serializer", None),
            "json_deserializer": getattr(users.dialect, "_json_deserializer", None),
        }
    url = f"{dialect}+nexjob{'_async' if asynchronous else ''}://"
    engine = create_engine(url, poolclass=NullPool, pool_reset_on_return=None, **settings)
    event.listen(engine, "do_connect", _connect)
    event.listen(engine, "invalidate", _invalidated)
    event.listen(engine, "before_cursor_execute", _before_statement)
    event.listen(engine, "after_cursor_execute", _after_statement)
    return engine


def _connect(dialect: InJob, record: Any, _: object, parameters: dict[str, Any]) -> Any:
    if (savepoint := _connecting.get()) is None:
        raise NexJobError(
            "A job's session has only the one connection of the job's transaction. "
            "To open another connection, use an engine of your own."
        )
    record.info[SAVEPOINT] = savepoint
    savepoint.syntax = dialect.savepoint_syntax
    return dialect.borrow(savepoint.transaction, parameters)


def _invalidated(_: object, record: Any, cause: BaseException | None) -> None:
    """SQLAlchemy takes the work on such a connection for undone, but sends no rollback."""
    loss = NexJobError(
        "The session gave up its connection, which happens when a statement is interrupted. "
        "To limit a statement's time, use the job's timeout or the database's own limit."
    )
    loss.__cause__ = cause
    savepoint_of(record).lose(loss)


def _before_statement(connection: Connection, _: object, statement: str, *__: object) -> None:
    savepoint_of(connection).check(statement)


def _after_statement(connection: Connection, _: object, statement: str, *__: object) -> None:
    savepoint_of(connection).note(statement)
