from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect, sync_playwright

from nexjob_core.dashboard import Dashboard
from tests.dashboard.helpers import PageClient
from tests.servers.provision import program
from tests.servers.server import supplied

OFF_THE_NETWORK = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Chromium(ExitStack):
    def __enter__(self):
        path = program("chromium", debian="chromium")
        launcher = self.enter_context(sync_playwright()).chromium
        self.browser = self.enter_context(
            closing(launcher.launch(executable_path=path, args=OFF_THE_NETWORK))
        )
        return self


# Not for the session: while Playwright runs, its thread can start no other event loop.
@pytest.fixture(scope="module")
def chromium():
    expect.set_options(timeout=60_000)
    yield from supplied(Chromium())


@pytest.fixture
def page(chromium):
    """It fails the test if a script breaks, the content policy is violated, or another host is asked."""
    complaints = []
    with closing(chromium.browser.new_context()) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on(
            "console", lambda message: "Content Security" in message.text and complaints.append(message.text)
        )
        page.on("request", lambda request: "//127.0.0.1:" in request.url or complaints.append(request.url))
        yield page
    assert complaints == []


@pytest.fixture
def shop(make_app, tmp_path):
    """An app on SQLite, for tests in which the store is not the point."""
    return make_app(f"sqlite:///{tmp_path}/jobs.db", heartbeat_interval=0.2)


@pytest.fixture
def client_of():
    """Makes a client that asks for the pages of `shop` as its own pages would."""
    with ExitStack() as stack:

        def make(target, **options):
            dashboard = stack.enter_context(closing(Dashboard(target, authorize=lambda _: True, **options)))
            return PageClient(dashboard)

        yield make
