"""A job's session, from when the handler asks for it until the handler has ended."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self, TypeVar, cast

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session, SessionTransaction, SessionTransactionOrigin

from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.store import JobTransaction
from nexjob_core.worker.orm.engines import connecting, shared_engine
from nexjob_core.worker.orm.savepoint import Savepoint

T = TypeVar("T")
Factory = Callable[..., Any]


class InJobSession(Session):
    """What a job's session does differently. All of the job's code shares it, so no part can end it."""

    nexjob_connection: Connection
    nexjob_savepoint: Savepoint
    nexjob_blocks: list[SessionTransaction]
    """A savepoint for each open `with session:`, so that an error undoes only that block's work."""

    def __enter__(self) -> Self:
        self.nexjob_blocks.append(self.begin_nested())
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.leave_block(has_failed=kind is not None)

    def begin(self, nested: bool = False) -> SessionTransaction:
        return super().begin(nested=nested or self.in_transaction())

    def rollback(self) -> None:
        if self.nexjob_blocks and self._is_open(block := self.nexjob_blocks[-1]):
            block.rollback()
            self.nexjob_blocks[-1] = self.begin_nested()
        else:
            super().rollback()

    def close(self) -> None:
        self.leave(is_raising=sys.exception() is not None)

    reset = close

    def get_bind(self, *args: Any, **kwargs: Any) -> Connection:
        if self.nexjob_connection.closed:
            raise NexJobError(
                "This session has ended with its job. Call current_job().session() in each job, "
                "and do not keep the session for later."
            )
        if super().get_bind(*args, **kwargs) is not self.nexjob_connection:
            raise ConfigError(
                "The session's `binds` or `get_bind` chose a connection outside the job's transaction. "
                "Use a session of your own for another database."
            )
        return self.nexjob_connection

    def keep(self) -> None:
        """Puts the work so far beyond a later rollback, unless a `begin` is open to decide on it."""
        if self._is_in_begin():
            self.flush()
        elif self.in_transaction():
            self.commit_without_expiring()

    def commit_without_expiring(self) -> None:
        expires, self.expire_on_commit = self.expire_on_commit, False
        try:
            self.commit()
        finally:
            self.expire_on_commit = expires

    def leave_block(self, *, has_failed: bool) -> None:
        if not self._is_open(block := self.nexjob_blocks.pop()):  # a `commit` has ended it
            return self.rollback() if has_failed or not self.is_active else self.flush()
        try:
            if not has_failed and self.is_active:
                block.commit()
        finally:
            if self._is_open(block):
                block.rollback()
        return None

    def leave(self, *, is_raising: bool) -> None:
        if self.is_active and not is_raising:
            return self.keep()
        if not self.is_active and not self.nexjob_blocks:
            self.nexjob_savepoint.lose(
                NexJobError(
                    "The session was closed after a failed flush had undone its work. Call rollback() first."
                )
            )
        # In a `finally` the changes are half done, and in an `except` they may be wanted. We cannot tell.
        if self.is_active and (self.nexjob_savepoint.has_writes or self.has_pending()):
            self.nexjob_savepoint.lose(
                NexJobError(
                    "The session was closed with uncommitted changes while an exception was being handled. "
                    "Call commit() or rollback() first."
                )
            )
        return self.rollback()

    def has_pending(self) -> bool:
        return bool(self.new or self.deleted or any(map(self.is_modified, self.dirty)))

    def _is_open(self, block: SessionTransaction) -> bool:
        transaction = self.get_nested_transaction()
        while transaction is not None and transaction is not block:
            transaction = transaction.parent
        return transaction is block

    def _is_in_begin(self) -> bool:
        root = self.get_transaction()
        return self.in_nested_transaction() or bool(root and root.origin is SessionTransactionOrigin.BEGIN)


def mix_in(mixin: type[T], session: object) -> T:
    """Changes the class of a session that the user's own factory has made."""
    session.__class__ = _mixed(mixin, type(session))  # type: ignore[arg-type]
    return cast(T, session)


@lru_cache(maxsize=64)
def _mixed(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {})


class JobSession:
    session: Any
    """What the handler is given."""
    asynchronous = False
    _sync: InJobSession

    def __init__(self, transaction: JobTransaction, factory: Factory | None) -> None:
        if factory is not None and not callable(factory):
            raise ConfigError(f"A session is made by a sessionmaker or a Session class, not {factory!r:.80}.")
        self._factory = factory
        # A scoped session would keep ours for the thread's next job.
        self._make: Factory | None = getattr(factory, "session_factory", factory)
        self._savepoint = Savepoint(transaction)

    def open(self, owner: object) -> None:
        engine = self._engine(owner)
        with connecting(self._savepoint):
            connection = engine.connect()
        try:
            self._adopt(self._made(Session, connection), connection)
        except BaseException:
            connection.close()
            raise
        self.session = self._sync

    def session_from(self, factory: Factory | None, *, asynchronous: bool) -> Any:
        """Two sessions would share one stack of savepoints, so that one's rollback undid the other's work."""
        if asynchronous != self.asynchronous or factory not in (None, self._factory):
            raise ConfigError(
                "This job already has a session of another kind, and can have only one. "
                "Give the factory in the first call, and do not mix session() with asession()."
            )
        return self.session

    def flush(self) -> None:
        """Writes what is pending, or raises why the attempt cannot succeed."""
        self.check()
        if self._sync.in_transaction():
            self._savepoint.is_last = True
            self._sync.commit_without_expiring()

    async def aflush(self) -> None:
        self.flush()

    def check(self) -> None:
        if self._savepoint.loss is not None:
            raise self._savepoint.loss

    def close(self) -> None:
        """Sends nothing to the database, so it suits any thread, and a connection in any state."""
        self._savepoint.is_closed = True
        # A task that the handler has left behind may still be using it.
        with suppress(Exception):
            super(InJobSession, self._sync).close()
        with suppress(Exception):
            self._sync.nexjob_connection.close()

    def _engine(self, owner: object) -> Engine:
        bind = getattr(self._make, "kw", {}).get("bind")
        users = getattr(bind, "sync_engine", None) or getattr(bind, "engine", None)
        if self.asynchronous:  # an engine's first connection takes a lock that belongs to one event loop
            owner = owner, threading.get_ident()
        return shared_engine(owner, self._savepoint.transaction.dialect, self.asynchronous, users)

    def _made(self, kind: type[T], bind: object) -> T:
        """The factory's class is checked first, since one of the other kind would choke on `bind`."""
        make: Factory = self._make or kind
        made = getattr(make, "class_", make if inspect.isclass(make) else kind)
        if not issubclass(made, kind) or not isinstance(session := make(bind=bind), kind):
            raise ConfigError(
                f"{make!r:.80} makes no {kind.__name__}. "
                "Give session() a sessionmaker, and asession() an async_sessionmaker."
            )
        return session

    def _adopt(self, session: Session, connection: Connection) -> None:
        if session.twophase:
            raise ConfigError("A job's session commits with the job, so it cannot have twophase=True.")
        self._sync = mix_in(InJobSession, session)
        # Or a statement that ran on the bind first would keep `commit` from releasing the savepoint.
        self._sync.join_transaction_mode, self._sync.nexjob_blocks = "control_fully", []
        self._sync.nexjob_connection, self._sync.nexjob_savepoint = connection, self._savepoint
