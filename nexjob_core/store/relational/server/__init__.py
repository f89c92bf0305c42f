"""The part of a dialect that every database server shares. SQLite has no use for it.

A dialect for a server subclasses `Connection`, `ServerTransaction`, `ServerJobTransaction` and `ServerStore`.
Its file of statements also has these, each of which may be several statements.

| Statement | What it does |
|---|---|
| `begin_read`, `begin_write` | Begins a snapshot, or a transaction at READ COMMITTED |
| `lock`, `lock_ids` | Takes that lock until the transaction ends, or fails after `:patience` seconds |
| `now` | Gives the seconds since the epoch |
| `commit`, `rollback` | Ends the transaction. `rollback` must not fail if there is none |
| `up_since` | Gives the time at which the server started, always the same |
"""

from nexjob_core.store.relational.server.connections import Connection
from nexjob_core.store.relational.server.lent import ServerJobTransaction
from nexjob_core.store.relational.server.store import ServerStore
from nexjob_core.store.relational.server.transaction import ServerTransaction

__all__ = ["Connection", "ServerJobTransaction", "ServerStore", "ServerTransaction"]
