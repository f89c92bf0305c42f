import json
import re
from contextlib import ExitStack, closing

import pytest
from typer.testing import CliRunner

from nexjob_core.cli import cli
from nexjob_core.dashboard import Dashboard
from tests.dashboard.helpers import PageClient


class Views:
    """What each of an operator's views says of an app. The commands run in this process, to save time."""

    def __init__(self, app, dashboard, patch):
        self.app, self._dashboard = app, dashboard
        self.client = PageClient(dashboard)
        patch.setattr("nexjob_core.cli.status.load_app", lambda target: app)
        for module in ("doctor", "bindings"):
            patch.setattr(f"nexjob_core.cli.{module}.load_apps", lambda target, **_: [app])

    def run(self, *words):
        return CliRunner().invoke(cli, words, env={"NEXJOB_APP": "shop"}, catch_exceptions=False)

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def alerts(self):
        return {alert["kind"]: alert for alert in self.status()["alerts"]}

    def page(self):
        self._dashboard.stores.readings("shop").clear()
        return self.client.get("")

    def kinds_on_page(self):
        return set(re.findall(r'data-kind="(.*?)"', self.page().raise_for_status().text))

    def are_well(self):
        return (
            self.run("status").stdout.endswith("Nothing needs attention.\n")
            and "Nothing needs attention." in self.page().text
            and self.run("doctor").stdout.endswith("All is well.\n")
        )


@pytest.fixture
def views_of(monkeypatch):
    with ExitStack() as stack:

        def make(app):
            dashboard = stack.enter_context(closing(Dashboard(app, authorize=lambda _: True)))
            return Views(app, dashboard, monkeypatch)

        yield make


@pytest.fixture
def views(app, views_of):
    return views_of(app)
