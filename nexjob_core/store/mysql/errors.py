"""PyMySQL's errors in our words, and the servers that cannot be a store."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pymysql

from nexjob_core.errors import ConfigError, Conflict, SchemaError, StoreRefused, StoreUnavailable
from nexjob_core.store.relational.server.connections import ConnectionLost, NoConnectionLeft

# A server that is down, silent, stopping or no longer the primary, and a session that was ended.
LOST = {0, 1042, 1047, 1053, 1152, 1158, 1159, 1160, 1161, 1290, 1792, 1836, 1927, 2003, 2006, 2013}
LOST |= {3032, 3100, 4031}
_NO_CONNECTION_LEFT = {1040, 1135, 1203, 1226}
# No disk, memory or connection to spare, and a fault of the server's own I/O.
FULL = {3, 1021, 1026, 1030, 1037, 1038, 1041, 1114, 1180, 1197, 1206, 1598, *_NO_CONNECTION_LEFT}
_BUSY = {1020, 1205, 1213, 1317, 1412, 1969, 3024}
_REFUSED = {1044, 1045, 1049, 1095, 1129, 1130, 1142, 1143, 1227, 1698, 1820, 1862, 2026, 3118, 3159, 4151}
_NULL, _NO_TABLE, _TOO_LONG, _OVERFLOW = 1048, 1146, 1406, 1690

_LOSES = "a crash could lose acknowledged messages"
# For each setting: the values that are refused, why, and the value to give it.
_UNSAFE = {
    "innodb_flush_log_at_trx_commit": ("0|2", _LOSES, 1),
    "sync_binlog": ("(?!1$).*", _LOSES, 1),
    "innodb_flush_method": ("nosync|littlesync", _LOSES, "O_DIRECT"),
    "Innodb_redo_log_enabled": ("OFF", _LOSES, "ON"),
    "binlog_format": ("STATEMENT", "it refuses writes at READ COMMITTED", "ROW"),
    "wsrep_on": ("ON", "a lock would hold on only one node of Galera", "OFF"),
    "group_replication_single_primary_mode": ("OFF", "a lock would hold on only one node", "ON"),
}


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
            raise ConfigError(f"MySQL refused: {text}. A job's or queue's name can have 800 bytes.") from None
        if code == _OVERFLOW and "read_only" in text:  # see the statement `lock`
            code, text = 0, "it has become read-only, or no longer syncs each commit"
        if code in _REFUSED or "CERTIFICATE_VERIFY_FAILED" in text:
            raise StoreRefused(f"MySQL refused: {text}. Check the store's URL and account.") from None
        if code in LOST or text.startswith("Packet sequence number wrong"):
            raise ConnectionLost(f"MySQL is unavailable: {text}.") from None
        if code in FULL | _BUSY:
            kind = NoConnectionLeft if code in _NO_CONNECTION_LEFT else StoreUnavailable
            raise kind(f"MySQL is unavailable: {text}.") from None
        raise


def check_server(settings: Mapping[str, str]) -> None:
    version = settings["version"]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < ((10, 11) if "MariaDB" in version else (8, 0)):
        raise StoreRefused(f"The store needs MySQL 8 or MariaDB 10.11, or later. This is {version}.")
    if {settings["read_only"], settings["innodb_read_only"]} != {"OFF"}:  # an administrator could still write
        raise ConnectionLost("MySQL is unavailable: it is read-only. The URL must lead to the primary.")
    for name, (unsafe, danger, needed) in _UNSAFE.items():
        applies = name in settings and ("binlog" not in name or settings["log_bin"] == "ON")
        if applies and re.fullmatch(unsafe, settings[name]):
            raise StoreRefused(f"MySQL has {name} = {settings[name]}, so {danger}. Set it to {needed}.")
