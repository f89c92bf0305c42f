"""One request for a page of one app."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import parse_qs, quote, unquote, urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from nexjob_core.admin.actions import asked_to_stop
from nexjob_core.admin.operator import Operator
from nexjob_core.admin.recording import Actor
from nexjob_core.dashboard.readings import Stores
from nexjob_core.dashboard.rendering import render
from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.fleet.audit import new_token
from nexjob_core.store import JobRow, State

T = TypeVar("T")


class Refusal(NexJobError):
    title, status = "That cannot be done", 400


class NotFound(Refusal):
    title, status = "Not found", 404


class Slice(NamedTuple, Generic[T]):
    """The part of a list that one page shows."""

    rows: Sequence[T]
    start: int
    size: int
    total: int


@contextmanager
def checking_input() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise Refusal(str(error)) from error


def root_of(request: Request) -> str:
    return quote(request.scope.get("root_path", "").rstrip("/"))


def app_url(request: Request, app: str) -> str:
    return f"{root_of(request)}/apps/{quote(app)}/"


def whole(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 18 else None


class PageRequest:
    def __init__(self, http: Request, form: bytes, stores: Stores, read_only: bool, user: str) -> None:
        self.http = http
        self.app: str = http.path_params["app"]
        self.apps = stores.names()
        if self.app not in self.apps:
            raise NotFound(f"There is no app {self.app!r:.80} here.")
        self.readings = stores.readings(self.app)
        self.store = self.readings.store
        self.now = self.store.info().now
        self.read_only = read_only
        self.root, self.base = root_of(http), app_url(http, self.app)
        self.fields = _fields(http.scope["query_string"]) | _fields(form)
        origin = http.client.host if http.client else ""
        self.actor = Actor(user, "dashboard", origin, self.get("token") or None)

    @property
    def operator(self) -> Operator:
        return Operator(self.store, self.app, self.readings.declared(), self.actor)

    def get(self, name: str) -> str:
        return self.fields.get(name, [""])[0]

    def url(self, page: str = "", /, **fields: Any) -> str:
        given = {name: value for name, value in fields.items() if value not in (None, "")}
        query = urlencode(given, doseq=True, errors="surrogateescape")
        return f"{self.base}{page}?{query}" if query else f"{self.base}{page}"

    def here(self, **changes: Any) -> str:
        page = self.http.scope["path"].rpartition(f"/apps/{self.app}/")[2]
        return self.url(quote(page), **self.fields | {"ticked": None} | changes)

    def action(self, page: str, /, **fields: Any) -> str:
        """The URL for a form, after which the browser comes back to this page."""
        return self.url(page, **{"back": self.here().removeprefix(self.base)} | fields)

    def asked_to_stop(self, jobs: Sequence[JobRow]) -> set[int]:
        return asked_to_stop(self.store, self.app, jobs)

    def token(self) -> str:
        """A new one for each form."""
        return new_token(self.now)

    def say(self, text: str, tone: str = "good") -> Response:
        """Ends an action with a notice."""
        self.readings.notices.say(text, tone, self.actor.token)
        return self.go_back()

    @property
    def back(self) -> str:
        """Whatever the field says, this is under the app's own URL."""
        page = quote(self.get("back"), safe="/?&=%+", errors="surrogateescape")
        return self.base if ".." in unquote(page.partition("?")[0]) else self.base + page

    def go_back(self) -> Response:
        self.readings.clear()
        return RedirectResponse(self.back, 303)

    def slice(self, rows: Sequence[T], size: int = 50) -> Slice[T]:
        start = min(whole(self.get("from")) or 0, max(len(rows) - 1, 0) // size * size)
        return Slice(rows[start : start + size], start, size, len(rows))

    def render(self, template: str, status: int = 200, /, **values: object) -> Response:
        failed = sum(job_count.count for job_count in self.store.job_counts(self.app, [State.FAILED]))
        notices = self.readings.notices.current()
        return render(
            template, status, request=self, root=self.root, failed=failed, notices=notices, **values
        )


def _fields(query: bytes) -> dict[str, list[str]]:
    """A key is any bytes, which surrogates carry through unharmed."""
    return parse_qs(query.decode(errors="surrogateescape"), errors="surrogateescape")
