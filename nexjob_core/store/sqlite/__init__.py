"""The relational store's dialect for SQLite, in a file that several processes share or in memory.

`transaction` runs the statements, and `database` owns the connections and the file's one write lock.
"""

from nexjob_core.store.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
