"""Notices when a database's files are deleted or replaced.

SQLite goes on committing to a file that no longer has a name, and all of that is lost when it is closed.
"""

import os
from pathlib import Path

from nexjob_core.errors import StoreLost


class Files:
    """The database file and its write-ahead log, as they were when first seen."""

    def __init__(self, path: Path) -> None:
        self._database, self._log = str(path), f"{path}-wal"
        self._inodes: dict[str, int] = {}

    def check_database(self) -> None:
        self._size_of(self._database)

    def check_both(self) -> int:
        """Returns the size of the log."""
        self.check_database()
        return self._size_of(self._log)

    def forget_log(self) -> None:
        """SQLite itself deletes the log when the last connection closes."""
        self._inodes.pop(self._log, None)

    def _size_of(self, name: str) -> int:
        # Asked first, since another thread may make the file, and see it, just after it is found missing.
        was_seen = name in self._inodes
        try:
            found = os.stat(name)  # noqa: PTH116 (a Path costs three times as much, at each commit)
        except (FileNotFoundError, NotADirectoryError):
            if not was_seen:
                return 0
        else:
            if self._inodes.setdefault(name, found.st_ino) == found.st_ino:
                return found.st_size
        raise StoreLost(
            f"{name} was deleted or replaced while this process had it open, so whatever it stores now "
            "would be lost. Put the store's files back, and start the process again."
        )
