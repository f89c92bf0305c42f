"""Keeps a file's connections from crossing a fork.

A driver remembers a file's locks for the whole process, and a child inherits that memory but not the locks.
Even a connection that the child opens afresh then believes that it has them, and other processes delete the
log that it is writing to. So every connection is closed before a fork, and opened again when it is next used.
"""

import os
import threading
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

from nexjob_core.errors import ConfigError


class Forkable(Protocol):
    path: Path | None

    def suspend(self) -> bool:
        """Closes its connections and lets none open. Returns False if one is in use and had to stay."""

    def resume(self) -> None: ...

    def start_afresh(self) -> None:
        """In the child, which lacks the other threads that had or awaited its locks."""


_databases: WeakSet[Forkable] = WeakSet()
_forking = threading.RLock()
_suspended: dict[Forkable, bool] = {}
_crossed: list[Forkable] = []
"""In a child: those whose connections it has inherited. They are kept, since closing one would do harm."""


def guard(database: Forkable) -> None:
    with _forking:
        _databases.add(database)


def refuse_if_inherited(path: Path | None) -> None:
    if any(database.path == path for database in _crossed):
        raise ConfigError(
            f"This process was forked while a transaction was open on {path}, and cannot use that file "
            "safely. Fork outside transaction(), or use multiprocessing's start method 'spawn'."
        )


def _before() -> None:
    _forking.acquire()
    for database in _databases:
        _suspended[database] = database.suspend()


def _in_parent() -> None:
    while _suspended:
        _suspended.popitem()[0].resume()
    _forking.release()


def _in_child() -> None:
    global _forking
    _forking = threading.RLock()
    _crossed.extend(database for database, is_closed in _suspended.items() if not is_closed)
    while _suspended:
        _suspended.popitem()[0].start_afresh()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
