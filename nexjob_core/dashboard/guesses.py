"""Limits how fast the password can be guessed, without letting a stranger lock an operator out.

Wrong passwords are counted by address. Behind a proxy all may share one address, so a browser that has given
the right password gets a signed cookie, and is then counted by itself.
"""

import hmac
import logging
import math
import secrets
import time
from hashlib import pbkdf2_hmac
from ipaddress import IPv6Address, IPv6Network, ip_address

from starlette.requests import Request
from starlette.responses import Response

log = logging.getLogger("nexjob")

MOST_WRONG = 10
PERIOD = 60.0
MOST_CLIENTS = 1000
"""Further clients share one count, so that many addresses can neither fill the memory nor guess freely."""
COOKIE = "nexjob-browser"


class Guesses:
    """Only the event loop uses it."""

    def __init__(self, password: bytes) -> None:
        # Every process derives the same key. It is slow to derive, so a cookie is a poor way to test guesses.
        self._key = pbkdf2_hmac("sha256", password, COOKIE.encode(), 100_000)
        self._wrong: dict[str, int] = {}
        self._ends_at = 0.0

    def wait(self, request: Request) -> int:
        """For how many more seconds this client's password is not even looked at."""
        if (now := time.monotonic()) >= self._ends_at:
            self._wrong, self._ends_at = {}, now + PERIOD
        is_spent = self._wrong.get(self._client(request), 0) >= MOST_WRONG
        return math.ceil(self._ends_at - now) if is_spent else 0

    def count_wrong(self, request: Request) -> None:
        client = self._client(request)
        self._wrong[client] = self._wrong.get(client, 0) + 1
        if self._wrong[client] == MOST_WRONG:
            log.warning("The dashboard has had %d wrong passwords from %r.", MOST_WRONG, _address(request))

    def remember(self, request: Request, response: Response) -> None:
        """For a browser that has given the right password. The cookie itself lets nobody in."""
        if not self._browser(request):
            cookie, is_secure = self._signed(secrets.token_hex(8)), request.scope["scheme"] == "https"
            response.set_cookie(COOKIE, cookie, max_age=365 * 86400, secure=is_secure, httponly=True)

    def _client(self, request: Request) -> str:
        if browser := self._browser(request):
            return browser
        address = _address(request)
        return address if address in self._wrong or len(self._wrong) < MOST_CLIENTS else "others"

    def _browser(self, request: Request) -> str | None:
        cookie = request.cookies.get(COOKIE, "")
        is_ours = cookie.isascii() and hmac.compare_digest(cookie, self._signed(cookie.partition(".")[0]))
        return cookie if is_ours else None

    def _signed(self, name: str) -> str:
        return f"{name}.{hmac.new(self._key, name.encode(), 'sha256').hexdigest()}"


def _address(request: Request) -> str:
    host = request.client.host if request.client else ""
    try:
        address = ip_address(host)
    except ValueError:
        return host
    if isinstance(address, IPv6Address):  # one machine usually has a whole /64
        return str(address.ipv4_mapped or IPv6Network((int(address), 64), strict=False))
    return host
