"""Reads a mysql:// URL."""

import ssl
from functools import cache
from typing import Any

from nexjob_core.errors import ConfigError
from nexjob_core.store.relational.server.address import parse_address

_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_OPTIONS = ("ssl_mode", "ssl_ca", "ssl_cert", "ssl_key", "unix_socket")


def connect_options(url: str, *, has_token: bool) -> dict[str, Any]:
    """A token is sent as it is, so it needs a server whose identity is verified."""
    address = parse_address(url, "mysql", 3306, _OPTIONS)
    options = address.options
    if "ssl_ca" in options or has_token:
        usual = "verify_identity"
    elif "ssl_cert" in options:
        usual = "required"
    else:
        usual = "disabled" if address.is_local or "unix_socket" in options else "preferred"
    if (mode := options.get("ssl_mode", usual).lower()) not in _MODES:
        raise ConfigError(f"ssl_mode must be one of {', '.join(_MODES)}.")
    files = [options.get(name) for name in ("ssl_ca", "ssl_cert", "ssl_key")]
    return {
        "host": address.host,
        "port": address.port,
        "user": address.user,
        "password": address.password.encode(),
        "database": address.database,
        "unix_socket": options.get("unix_socket"),
        "ssl_disabled": mode == "disabled",
        "ssl": None if mode in ("disabled", "preferred") else _context(mode, *files),
    }


@cache
def _context(mode: str, authority: str | None, certificate: str | None, key: str | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ConfigError(f"The store's ssl_ca, ssl_cert or ssl_key cannot be read: {error}.") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which the certificates that MySQL makes do not pass
    context.check_hostname = mode == "verify_identity"
    context.verify_mode = ssl.CERT_NONE if mode == "required" else ssl.CERT_REQUIRED
    return context
