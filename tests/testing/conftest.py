import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core import App
from nexjob_core.testing import Harness
from tests.servers.ports import LOOPBACK, free_port


@pytest.fixture
def app():
    """It has no store, and a connector at which nothing listens."""
    app = App("shop")
    app.connector("events", Kafka(f"{LOOPBACK}:{free_port()}"))
    return app


@pytest.fixture
def events(app):
    return app.connectors["events"]


@pytest.fixture
def harness(app):
    with Harness(app) as opened:
        yield opened


@pytest.fixture(params=["memory", "postgres", pytest.param("mysql", marks=pytest.mark.thorough)])
def kind(request):
    return "memory://" if request.param == "memory" else request.getfixturevalue(request.param).url
