"""Who may see the dashboard, and who may act."""

import inspect
import re
from base64 import b64decode
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from hmac import compare_digest
from ipaddress import ip_address

from starlette.authentication import BaseUser
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from nexjob_core.dashboard.guesses import Guesses
from nexjob_core.errors import ConfigError
from nexjob_core.support.text import counted

Authorize = Callable[[Request], bool | Awaitable[bool]]
User = Callable[[Request], str | Awaitable[str | None] | None]

SAFETY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class Access:
    def __init__(
        self,
        password: str | None,
        authorize: Authorize | None,
        read_only: bool,
        hosts: Sequence[str],
        user: User | None,
    ) -> None:
        if password is not None and not password.strip():
            raise ConfigError("The dashboard's password= is empty. Give it one, or only authorize=.")
        if password is None and authorize is None:
            raise ConfigError(
                "The dashboard shows every message and can delete jobs. Give it a password=, "
                "or authorize=, a function of the request."
            )
        if user is not None and not callable(user):
            raise ConfigError(
                f"user must be a function of the request that returns a name, not {user!r:.80}."
            )
        self._user = user
        self._password = None if password is None else password.encode(errors="surrogateescape")
        self._guesses = None if self._password is None else Guesses(self._password)
        self._authorize = authorize
        self._hosts = ["localhost", *map(_name_of, [hosts] if isinstance(hosts, str) else hosts)]
        self.read_only = read_only

    async def refusal(self, request: Request) -> Response | None:
        if not self._is_our_name(_name_of(request.headers.get("host", ""))):
            cure = "Add it with --allow-host, NEXJOB_DASHBOARD_HOSTS or hosts=."
            return PlainTextResponse(f"The dashboard does not answer to this host name. {cure}", 400)
        if refusal := self._for_password(request):
            return refusal
        # Only True will do, so that a hook which returns a response to refuse with lets nobody in.
        if self._authorize is not None and await _ask(self._authorize, request) is not True:
            return PlainTextResponse("You may not do this here.", 403)
        if request.method == "POST" and self.read_only:
            return PlainTextResponse("This dashboard is read-only.", 403)
        if request.method == "POST" and not _is_from_our_page(request):
            return PlainTextResponse("Actions are taken only from the dashboard's own pages.", 403)
        return None

    def welcome(self, request: Request, response: Response) -> None:
        """For the response to a request that was not refused."""
        if self._guesses:
            self._guesses.remember(request, response)

    async def user_of(self, request: Request) -> str:
        """The name for the audit trail. That which comes with the password is only what the person typed."""
        if self._user is not None and (name := await _ask(self._user, request)):
            return str(name)
        known = request.scope.get("user")  # where Starlette's AuthenticationMiddleware leaves it
        with suppress(NotImplementedError):  # a user's class need not have a name
            if isinstance(known, BaseUser) and known.is_authenticated and known.display_name:
                return str(known.display_name)
        typed = b"" if self._password is None else _login_of(request)[0]
        # Someone who fills in both fields with the password must not leave it on record.
        is_name = typed and typed != self._password
        return typed.decode(errors="backslashreplace") if is_name else "anonymous"

    def _for_password(self, request: Request) -> Response | None:
        if self._password is None or self._guesses is None:
            return None
        if wait := self._guesses.wait(request):
            text = f"There have been too many wrong passwords. Try again in {counted(wait, 'second')}."
            return PlainTextResponse(text, 429, {"retry-after": str(wait)})
        if compare_digest(typed := _login_of(request)[1], self._password):
            return None
        if typed:  # a browser first asks with none
            self._guesses.count_wrong(request)
        challenge = {"www-authenticate": 'Basic realm="NexJob", charset="UTF-8"'}
        return PlainTextResponse(
            "Give the dashboard's password, and your own name as the user.", 401, challenge
        )

    def _is_our_name(self, name: str) -> bool:
        """Any IP address passes. Another site can point its own name at us, but cannot pose as an address."""
        try:
            return bool(ip_address(name))
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._hosts)


def _name_of(host: str) -> str:
    return re.sub(r":[0-9]+$", "", host).strip("[]").lower()


def _login_of(request: Request) -> tuple[bytes, bytes]:
    """The user name and the password."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    try:
        name, _, password = (b64decode(credentials) if scheme.lower() == "basic" else b"").partition(b":")
    except ValueError:
        return b"", b""
    return name, password


async def _ask(hook: Callable[[Request], object], request: Request) -> object:
    answer = await run_in_threadpool(hook, request)
    return await answer if inspect.isawaitable(answer) else answer


def _is_from_our_page(request: Request) -> bool:
    """Browsers set both headers themselves, but the first only for HTTPS and localhost."""
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    return request.headers.get("origin", "").partition("://")[2] == request.headers.get("host")
