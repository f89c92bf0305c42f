"""Reads the URL of a database server. No error quotes it, since it has a password."""

from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from nexjob_core.errors import ConfigError
from nexjob_core.support import validation


class Address(NamedTuple):
    host: str
    port: int
    user: str
    password: str
    database: str
    options: dict[str, str]

    @property
    def is_local(self) -> bool:
        return self.host in ("localhost", "127.0.0.1", "::1")


def parse_address(url: str, scheme: str, usual_port: int, options: Collection[str]) -> Address:
    malformed = ConfigError(
        f"The store's URL is malformed. Write {scheme}://user:password@host:port/database, "
        "with any @, /, ?, # or % in the password percent-encoded."
    )
    try:
        parts = urlsplit(url)
        port = parts.port or usual_port
        (parts.hostname or "").encode("idna")
    except ValueError:
        raise malformed from None
    if not parts.path[1:] or "@" in parts.path + parts.query or "#" in url:
        raise malformed
    given = dict(parse_qsl(parts.query, keep_blank_values=True))
    validation.keywords(given, options, "The store's URL")
    if blank := [name for name, value in given.items() if not value]:
        raise ConfigError(f"The store's URL gives no value for {blank[0]}.")
    login = unquote(parts.username or ""), unquote(parts.password or "")
    return Address(parts.hostname or "localhost", port, *login, unquote(parts.path[1:]), given)
