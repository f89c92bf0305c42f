import gc
import os
import signal
import threading
from zlib import crc32

import pytest

pytest.register_assert_rewrite("tests.triggers.contract")

pytest_plugins = [
    "tests.support",
    "tests.engine.stepping",
    "tests.servers.postgres",
    "tests.servers.pgbouncer",
    "tests.servers.mysql",
    "tests.servers.sqlserver",
    "tests.servers.redis",
    "tests.servers.mongodb",
    "tests.servers.kafka",
    "tests.servers.kafka_cluster",
    "tests.servers.servicebus",
    "tests.servers.rabbitmq",
    "tests.servers.salesforce",
    "tests.servers.pubsub",
    "tests.servers.sqs",
]


SQL_STORES = ["sqlite", "postgres"]
OTHER_STORES = ["redis", "mongodb"]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="Also run what is too slow for every change.")


def pytest_configure():
    # A shell's background jobs ignore SIGINT, and would pass that on to the processes that tests interrupt.
    if (
        signal.getsignal(signal.SIGINT) is signal.SIG_IGN
        and threading.current_thread() is threading.main_thread()
    ):
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all the tests and their modules


def pytest_generate_tests(metafunc):
    if "store_url" in metafunc.fixturenames:
        metafunc.parametrize("store_url", _stores_for(metafunc), indirect=True)


def _stores_for(test):
    if test.definition.get_closest_marker("one_store"):
        return ["sqlite"]
    if only := test.definition.get_closest_marker("stores"):
        return list(only.args)
    if named := os.environ.get("NEXJOB_TEST_STORES", "").split():
        return named
    stores = SQL_STORES + OTHER_STORES if test.definition.get_closest_marker("every_store") else SQL_STORES
    only_if_thorough = ["mongodb"]  # the slowest by far, so on every change it gets only its own tests
    if "project" in test.fixturenames:
        # Processes are slow to start, so such tests share the SQL stores out between them.
        only_if_thorough.append(SQL_STORES[crc32(test.definition.name.encode()) % 2])
    # MySQL shares SQLite's rules, and its schema is slow to make. So it gets only a few on every change.
    chosen = test.definition.get_closest_marker("mysql_too")
    if chosen or test.definition.get_closest_marker("every_store"):
        stores = [*stores, "mysql"]
        if not chosen or chosen.kwargs.get("if_thorough"):
            only_if_thorough.append("mysql")
    return [pytest.param(each, marks=[pytest.mark.thorough] * (each in only_if_thorough)) for each in stores]


@pytest.fixture
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/jobs.db"
    return request.getfixturevalue(f"{request.param}_url")
