"""Django on MySQL. Its own connections may be mysqlclient's, but the store's are PyMySQL's."""

from pathlib import Path
from ssl import SSLContext
from typing import Any
from urllib.parse import quote, urlencode

import pymysql
import sqlparse
from django.db.backends.mysql.base import CursorWrapper
from django.db.backends.utils import typecast_time
from pymysql.constants import FIELD_TYPE
from pymysql.optionfile import Parser

# The names that an option file and the two drivers also have for our settings.
_ALIASES = {"db": "database", "passwd": "password", "socket": "unix_socket"}

_server_data: dict[str, Any] = {}
"""By alias. Django would ask the server for its version and modes in each job."""


def mysql_url(connection: Any) -> str:
    given = _settings(connection.get_connection_params())
    options = {name: given[name] for name in ("ssl_ca", "ssl_cert", "ssl_key") if given.get(name)}
    if mode := _ssl_mode(given):
        options["ssl_mode"] = mode
    host = given.get("host") or "localhost"
    if given.get("unix_socket") and host == "localhost":
        options["unix_socket"] = given["unix_socket"]
    user, password, name = (quote(given.get(each) or "", "") for each in ("user", "password", "database"))
    place = f"{f'[{host}]' if ':' in host else host}:{given.get('port') or 3306}"
    return f"mysql://{user}:{password}@{place}/{name}?{urlencode(options, quote_via=quote)}".rstrip("?")


def _settings(parameters: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if path := parameters.get("read_default_file"):
        (file := Parser(strict=False)).read(Path(path).expanduser())
        for group in filter(file.has_section, ("client", parameters.get("read_default_group", ""))):
            found |= {
                name.replace("-", "_"): file.get(group, name) for name, text in file.items(group) if text
            }
    if isinstance(tls := parameters.get("ssl"), dict):
        found |= {f"ssl_{name}": value for name, value in tls.items()}
    return {_ALIASES.get(name, name): value for name, value in (found | parameters).items()}


def _ssl_mode(given: dict[str, Any]) -> str | None:
    if given.get("ssl_mode") or given.get("ssl_disabled"):
        return str(given.get("ssl_mode") or "disabled").lower()
    checks_name = given.get("ssl_verify_identity", given.get("ssl_check_hostname", given.get("ssl_ca")))
    if checks_name or isinstance(given.get("ssl"), SSLContext):  # no URL can carry a context's own settings
        return "verify_identity"
    if given.get("ssl_ca") or given.get("ssl_verify_cert"):
        return "verify_ca"
    return "required" if given.get("ssl") else None


class _Cursor(pymysql.cursors.Cursor):
    """Gives the values and errors that Django's own connections do."""

    def execute(self, query: Any, args: Any = None) -> int:
        driver: Any = self.connection
        usual = driver.decoders
        driver.decoders = usual | {FIELD_TYPE.TIME: typecast_time}
        try:
            return super().execute(query, args)
        except pymysql.OperationalError as error:
            if error.args[0] in CursorWrapper.codes_for_integrityerror:
                raise pymysql.IntegrityError(*error.args) from error
            raise
        finally:
            driver.decoders = usual


def set_up_mysql(connection: Any, lent: Any) -> None:
    connection.Database, connection.connection = pymysql, lent
    connection.create_cursor = lambda name=None: lent.cursor(_Cursor)
    options = connection.settings_dict["OPTIONS"]
    with connection.cursor() as cursor:
        if options.get("sql_mode") is not None:
            cursor.execute("set sql_mode = %s", [options["sql_mode"]])
        for statement in sqlparse.split(options.get("init_command") or ""):
            cursor.execute(statement)
    if connection.alias in _server_data:
        connection.mysql_server_data = _server_data[connection.alias]
    _server_data[connection.alias] = connection.mysql_server_data
