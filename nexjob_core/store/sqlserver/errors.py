"""pymssql's errors in our words, and the databases that cannot be a store."""

from collections.abc import Iterator
from contextlib import contextmanager

import pymssql

from nexjob_core.errors import ConfigError, SchemaError, StoreRefused, StoreUnavailable
from nexjob_core.store.relational.server.connections import ConnectionLost

# A server that is down, silent, stopping or no longer the primary, and a session that was ended.
LOST = {0, 596, 976, 978, 983, 3906, 6005, 18401, 20002, 20003, 20004, 20006, 20009, 20017, 20047}
LOST |= {615, 926, 4221, 40197, 40613, *range(40549, 40554)}  # Azure SQL
# No disk, log, memory or worker to spare, and a fault of the server's own I/O.
FULL = {701, 802, 823, 824, 1101, 1105, 1204, 3958, 3966, 8645, 8651, 9001, 9002, 17809}
FULL |= {10928, 10929, 10936, 40501, 40544, 49918, 49919, 49920}  # Azure SQL
_BUSY = {1205, 1222, 3956, 3960, 3961}
_REFUSED = {229, 262, 297, 300, 911, 916, 3952, 4060, 6102, 18452, 18456, 18486, 18487, 18488, 40615}
_TOO_LONG = {1946, 2628, 8152}
_NO_TABLE, _LOCK_IS_HELD = 208, 51222


class LockIsHeld(StoreUnavailable):
    """Perhaps by a frozen process."""


def report_of(error: BaseException) -> tuple[int | None, str]:
    """The error's number and text. The number is 0 if the driver has closed the connection."""
    if not isinstance(error, pymssql.Error):
        return None, ""
    details = error.args[0] if error.args and isinstance(error.args[0], tuple) else error.args
    if len(details) != 2:
        return 0 if isinstance(error, pymssql.InterfaceError) else None, str(error)
    text = details[1].decode(errors="replace") if isinstance(details[1], bytes) else str(details[1])
    own, _, drivers = text.partition("DB-Lib error message")
    return details[0], (own or " ".join(drivers.splitlines()[1:3])).strip().rstrip(".")


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except pymssql.Error as error:
        code, text = report_of(error)
        # Babelfish gives the first two no number of their own.
        if code == _NO_TABLE or text.startswith('relation "nexjob_'):
            raise SchemaError(f"The store's schema is incomplete ({text}). Run: nexjob migrate") from None
        if code in _TOO_LONG or "would be truncated" in text:
            raise ConfigError(
                "A name is too long for SQL Server's indexes. In UTF-8, a job's name or a queue's can have "
                f"255 bytes, and an app's 140. The server said: {text}."
            ) from None
        if code in _REFUSED:
            raise StoreRefused(f"SQL Server refused: {text}. Check the store's URL and account.") from None
        if code == _LOCK_IS_HELD:
            raise LockIsHeld(f"SQL Server is busy: {text}.") from None
        if code in LOST | FULL | _BUSY:
            kind = ConnectionLost if code in LOST else StoreUnavailable
            raise kind(f"SQL Server is unavailable: {text}.") from None
        raise


def check_settings(durability: str | None, reads_versions: bool, snapshots: int, level: int) -> None:
    if durability == "FORCED":
        _refuse("DELAYED_DURABILITY", "= FORCED", "= DISABLED", "a crash could lose acknowledged messages")
    if not reads_versions:
        _refuse("READ_COMMITTED_SNAPSHOT", "OFF", "ON", "workers would wait for uncommitted rows")
    if snapshots != 1:
        _refuse("ALLOW_SNAPSHOT_ISOLATION", "OFF", "ON", "readers and writers would block each other")
    if level < 130:
        _refuse("COMPATIBILITY_LEVEL", f"= {level}", "= 130", "it lacks OPENJSON")


def _refuse(setting: str, value: str, needed: str, danger: str) -> None:
    raise StoreRefused(
        f"The database has {setting} {value}, so {danger}. Run: ALTER DATABASE CURRENT SET {setting} {needed}"
    )
