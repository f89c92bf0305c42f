"""The ASGI app."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from nexjob_core.admin import health
from nexjob_core.app import App
from nexjob_core.dashboard import formats
from nexjob_core.dashboard.access import SAFETY_HEADERS, Access, Authorize, User
from nexjob_core.dashboard.once import once
from nexjob_core.dashboard.pages import ACTIONS, PAGES
from nexjob_core.dashboard.readings import Stores
from nexjob_core.dashboard.rendering import STATIC, problem
from nexjob_core.dashboard.request import NotFound, PageRequest, Refusal, app_url, root_of
from nexjob_core.errors import NexJobError
from nexjob_core.support.text import one_line

LARGEST_FORM = 64 * 1024
_USER = "nexjob.user"

Answer = Callable[[Request, bytes], Response]


class Dashboard:
    """An ASGI app that shows an App, or all the apps in the store at a URL. Mount it under any prefix.

    It needs a `password`, or `authorize`, a function of the request that returns True to let it in, or both.
    `hosts` are the names that it is reached by, besides localhost and bare addresses. `user` is a function of
    the request that gives the name to put in the audit trail.
    """

    def __init__(
        self,
        target: App | Sequence[App] | str,
        *,
        password: str | None = None,
        authorize: Authorize | None = None,
        read_only: bool = False,
        hosts: Sequence[str] = (),
        user: User | None = None,
    ) -> None:
        self._access = Access(password, authorize, read_only, hosts, user)
        self.stores = Stores(target)
        self._probe, self._outage = health.StoreProbe(self.stores.check), health.Onsets()
        routes = [
            Route("/healthz", _alive),
            Route("/readyz", self._ready),
            Route("/", self._guarded(self._from_store(self._home))),
            Route("/static/{file}", self._guarded(_static)),
        ]
        actions = {path: partial(once, act) for path, act in ACTIONS.items()}
        for method, pages in (("GET", PAGES), ("POST", actions)):
            routes += [
                Route(f"/apps/{{app}}/{path}", self._of_app(page), methods=[method])
                for path, page in pages.items()
            ]
        self._router = Router(
            [*routes, Route("/{rest:path}", self._guarded(_missing))], redirect_slashes=False
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    def close(self) -> None:
        """Closes the store, if it was given as a URL."""
        self.stores.close()

    def _ready(self, request: Request) -> Response:
        status, text = health.verdict(self._probe.alerts())
        return PlainTextResponse(text, status)

    def _home(self, request: Request, form: bytes) -> Response:
        for name in self.stores.names():
            return RedirectResponse(app_url(request, name))
        text = "An app appears here once one of its workers or triggers has run."
        return problem(root_of(request), "No app yet", text, 200)

    def _of_app(self, page: Callable[[PageRequest], Response]) -> Callable[[Request], Awaitable[Response]]:
        def answer(request: Request, form: bytes) -> Response:
            user = request.scope.get(_USER, "")
            return page(PageRequest(request, form, self.stores, self._access.read_only, user))

        return self._guarded(self._from_store(answer))

    def _from_store(self, answer: Answer) -> Answer:
        def or_the_alert(request: Request, form: bytes) -> Response:
            try:
                response = answer(request, form)
            except Refusal:
                raise
            except NexJobError as error:
                (alert,) = self._outage.date([health.unreadable(one_line(error))], time.time())
                since = formats.utc(alert.since or 0)
                text = f"{alert.cause.rstrip('.')}. First seen at {since}. {alert.next_step}"
                return problem(root_of(request), alert.title, text, 503)
            self._outage.date([], time.time())
            return response

        return or_the_alert

    def _guarded(self, answer: Answer) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            if not (response := await self._access.refusal(request)):
                if request.method == "POST":
                    request.scope[_USER] = await self._access.user_of(request)
                response = await _answered(answer, request)
                self._access.welcome(request, response)
            response.headers.update(SAFETY_HEADERS)
            response.headers.setdefault("cache-control", "no-store")
            return response

        return endpoint


async def _answered(answer: Answer, request: Request) -> Response:
    form = b""
    async for chunk in request.stream():
        if len(form := form + chunk) > LARGEST_FORM:
            return PlainTextResponse("The form is too large.", 413)
    try:
        return await run_in_threadpool(answer, request, form)
    except Refusal as error:
        return problem(root_of(request), error.title, one_line(error), error.status)


async def _alive(request: Request) -> Response:
    """It needs no thread, so it answers even when all of them wait for the store."""
    return PlainTextResponse("ok\n")


def _static(request: Request, form: bytes) -> Response:
    if not (found := STATIC.get(request.path_params["file"])):
        return _missing(request, form)
    content, kind = found
    return Response(
        content, media_type=kind, headers={"cache-control": "private, max-age=31536000, immutable"}
    )


def _missing(request: Request, form: bytes) -> Response:
    raise NotFound("There is no such page.")
