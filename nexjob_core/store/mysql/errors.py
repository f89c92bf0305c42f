"""PyMySQL's errors in our words, and the servers that cannot be a store."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pymysql

from nexjob_core.errors import ConfigError, Conflict, SchemaError, StoreRefused, StoreUnavailable
from nexjob_core.store.relational.server.connections import ConnectionLost

# A server that is down, silent, stopping or no longer the primary, and a session that was ended.
LOST = {0, 1042, 1047, 1053, 1152, 1158, 1159, 1160, 1161, 1290, 1836, 1927, 2003, 2006, 2013, 4031}
# No disk, memory or connection to spare, and a fault of the server's own I/O.
FULL = {3, 1021, 1026, 1030, 1037, 1038, 1040, 1041, 1114, 1135, 1180, 1197, 1203, 1226, 1598}
_BUSY = {1020, 1205, 1213, 1317, 1412}
_REFUSED = {1044, 1045, 1049, 1095, 1130, 1142, 1143, 1227, 1698, 1820, 1862, 2026, 3118, 3159}
_NULL, _NO_TABLE, _TOO_LONG = 1048, 1146, 1406


def code_of(error: BaseException) -> object:
    return error.args[0] if isinstance(error, pymysql.Error) and error.args else None


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except pymysql.Error as error:
        code, text = code_of(error), str(error.args[-1] or "the connection is closed").rstrip(".")
        if code == _NULL and "'app'" in text:  # see `forbid`
            raise Conflict("The store has changed since it was read.") from None
        if code == _NO_TABLE:
            raise SchemaError(f"The store's schema is incomplete ({text}). Run: nexjob migrate") from None
        if code == _TOO_LONG:
            raise ConfigError(
                f"MySQL refused: {text}. A job's name or a queue's can have 800 bytes."
            ) from None
        if code in _REFUSED:
            raise StoreRefused(f"MySQL refused: {text}. Check the store's URL and account.") from None
        if code in LOST | FULL | _BUSY:
            raise (ConnectionLost if code in LOST else StoreUnavailable)(
                f"MySQL is unavailable: {text}."
            ) from None
        raise


def check_durability(flush_log: int, has_binlog: int, sync_binlog: int) -> None:
    if flush_log not in (1, 3):  # MariaDB's 3 syncs even more often
        _refuse("innodb_flush_log_at_trx_commit", flush_log, 1, "a crash could lose acknowledged messages")
    if has_binlog and sync_binlog != 1:
        _refuse("sync_binlog", sync_binlog, 1, "a power cut could lose acknowledged messages")


def check_server(variables: Mapping[str, str]) -> None:
    version = tuple(map(int, re.findall(r"\d+", variables["version"])[:2]))
    if version < ((10, 11) if "MariaDB" in variables["version"] else (8, 0)):
        raise StoreRefused(
            f"The store needs MySQL 8 or MariaDB 10.11, or later. This is {variables['version']}."
        )
    if variables.get("wsrep_on") == "ON":
        raise StoreRefused(
            "The store cannot use a Galera cluster (wsrep_on), whose locks hold on one node only."
        )
    if variables.get("group_replication_single_primary_mode") == "OFF":
        _refuse("group_replication_single_primary_mode", "OFF", "ON", "a lock would hold on one node only")
    if variables["log_bin"] == "ON" and variables.get("binlog_format") == "STATEMENT":
        _refuse("binlog_format", "STATEMENT", "ROW", "it refuses writes at READ COMMITTED")


def _refuse(setting: str, value: object, needed: object, danger: str) -> None:
    raise StoreRefused(f"MySQL has {setting} = {value}, so {danger}. Set it to {needed}.")
