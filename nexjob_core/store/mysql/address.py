"""Reads a mysql:// URL."""

from typing import Any

from nexjob_core.errors import ConfigError
from nexjob_core.store.relational.server.address import parse_address
from nexjob_core.store.relational.server.tls import tls_context

_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_FILES = ("ssl_ca", "ssl_cert", "ssl_key")


def connect_options(url: str, *, has_token: bool) -> tuple[dict[str, Any], bool]:
    """PyMySQL's arguments for one connection, and whether the server must offer TLS."""
    address = parse_address(url, "mysql", 3306, ("ssl_mode", *_FILES, "unix_socket"))
    options, path = address.options, address.options.get("unix_socket")
    if "ssl_ca" in options or (has_token and not path):  # a server may ask for a token in the clear
        usual = "verify_identity"
    elif "ssl_cert" in options:
        usual = "required"
    else:
        usual = "disabled" if address.is_local or path else "preferred"
    if (mode := options.get("ssl_mode", usual).lower()) not in _MODES:
        raise ConfigError(f"ssl_mode must be one of {', '.join(_MODES)}.")
    files, verify, check_name = map(options.get, _FILES), "verify" in mode, mode == "verify_identity"
    tls = None if mode == "disabled" else tls_context(*files, verify=verify, check_name=check_name)
    place = {"host": address.host, "port": address.port, "unix_socket": path, "database": address.database}
    login = {"user": address.user, "password": address.password.encode()}
    return place | login | {"ssl": tls, "ssl_disabled": tls is None}, mode != "preferred"
