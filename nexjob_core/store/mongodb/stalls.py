"""Ends the open transactions of frozen processes. That is always safe: an owner that wakes starts again.

A user needs no privilege to see and end their own sessions.
"""

import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pymongo.errors import OperationFailure, PyMongoError

from nexjob_core.store.mongodb.database import Database, Doc

_FROZEN_AFTER = 2.0


def evict(database: Database, session: str) -> None:
    _end(database, _open_transactions(database, {"appName": database.label(session)}))


class StallWatch:
    """For a write that keeps meeting locks. It ends the store's transactions that have stopped moving."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._looked_at = -math.inf
        self._idle: list[Doc] = []

    def look(self) -> None:
        if time.monotonic() - self._looked_at < _FROZEN_AFTER:
            return
        ours = {"appName": {"$regex": f"^{re.escape(self._database.label(''))}"}, "active": False}
        with suppress(OperationFailure):  # Atlas's shared tiers refuse both commands
            before, self._idle = self._idle, _open_transactions(self._database, ours)
            _end(self._database, [each for each in self._idle if each in before])
        self._looked_at = time.monotonic()


@contextmanager
def watched(database: Database) -> Iterator[None]:
    """For a command that queues for its lock, and so cannot look between tries as a write does."""
    done = threading.Event()

    def watch() -> None:
        stalls = StallWatch(database)
        while not done.wait(_FROZEN_AFTER):
            with suppress(PyMongoError):  # the command meets the same failure, and reports it
                stalls.look()

    watcher = threading.Thread(target=watch, name="nexjob-stalls", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _open_transactions(database: Database, which: Doc) -> list[Doc]:
    pipeline: list[Doc] = [
        {"$currentOp": {"idleSessions": True}},
        {"$match": which | {"transaction": {"$exists": True}}},
        {
            "$project": {
                "lsid.id": 1,
                "transaction.parameters.txnNumber": 1,
                "transaction.timeActiveMicros": 1,
            }
        },
    ]
    handle = database.handle
    admin = handle.client.get_database("admin", None, handle.read_preference, None, handle.read_concern)
    return list(admin.aggregate(pipeline))


def _end(database: Database, transactions: list[Doc]) -> None:
    if transactions:  # an empty list would mean every session of the user
        database.handle.client.admin.command("killSessions", [each["lsid"] for each in transactions])
