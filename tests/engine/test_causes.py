"""Which errors count as one cause."""

import threading
from collections import Counter
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import httpx
import pytest
from botocore.exceptions import ClientError
from psycopg.errors import DeadlockDetected, UniqueViolation

from nexjob_core import Retry
from nexjob_core.admin import causes
from nexjob_core.worker.error_reports import describe
from tests.support import wait_for_counts


class Partner(BaseHTTPRequestHandler):
    """Answers with the status that the path begins with."""

    def do_GET(self):
        self.send_response(int(self.path.split("/")[1]))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def partner():
    with ThreadingHTTPServer(("127.0.0.1", 0), Partner) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cause_of(handler, *arguments):
    try:
        handler(*arguments)
    except Exception as error:
        return describe(error, handler).fingerprint
    raise AssertionError("It did not fail.")


@pytest.mark.one_store
def test_each_call_and_each_status_is_a_cause_and_an_id_in_the_message_is_not(app, partner):
    with closing(httpx.Client(base_url=partner, trust_env=False)) as client:

        @app.job(retry=Retry(attempts=1))
        def sync(id: int, of_login: int, of_upload: int):
            response = client.get(f"/{of_login}/{id}")
            response.raise_for_status()
            response = client.get(f"/{of_upload}/{id}")
            response.raise_for_status()

        for id, statuses in enumerate([(401, 200)] * 20 + [(200, 503)] * 10 + [(503, 200)] * 5):
            sync.enqueue(id, *statuses)
        with app.running(concurrency=2):
            wait_for_counts(app, failed=35)

    groups = causes.groups(app.store.job_counts("shop", by_cause=True))
    assert [group.failed for group in groups] == [20, 10, 5]
    first = sync.function.__code__.co_firstlineno
    assert [causes.example(app.store, "shop", group).place for group in groups] == [
        f"sync, test_causes.py line {first + offset}" for offset in (3, 5, 3)
    ]


def test_the_status_counts_through_an_error_that_wraps_it(partner):
    def fetch(status, id):
        try:
            urlopen(f"{partner}/{status}/{id}")
        except OSError as error:
            error.close()
            raise RuntimeError(f"Order {id} was not sent") from error

    found = Counter(cause_of(fetch, status, id) for id, status in enumerate([401, 401, 503]))
    assert list(found.values()) == [2, 1]


def throw(error):
    raise error


def aws(code):
    return ClientError({"Error": {"Code": code}}, "PutObject")


def wrapping(cause):
    error = RuntimeError()
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (aws("AccessDenied"), aws("SlowDown")),
        (OSError(28, "No space"), OSError(24, "Too many files")),
        (wrapping(UniqueViolation()), wrapping(DeadlockDetected())),
    ],
)
def test_a_code_tells_errors_of_one_type_and_line_apart(one, other):
    assert cause_of(throw, one) != cause_of(throw, other)


def test_a_code_that_the_message_lacks_is_shown():
    class Refused(Exception):
        status_code = 401

    titles = [causes.Example(1, describe(Refused(text))).title for text in ("No", "HTTP 401")]
    assert [title.rpartition(".")[2] for title in titles] == ["Refused (401)", "Refused"]


def test_an_attribute_that_only_looks_like_a_status_splits_nothing():
    class Refused(Exception):
        def __init__(self, status):
            self.status = status

    assert len({cause_of(throw, Refused(status)) for status in (123_456, 123_457, "order 1", "order 2")}) == 1


def test_an_app_that_is_installed_among_the_libraries_is_still_the_app():
    source = (
        "import json\ndef load(is_first):\n  if is_first:\n    json.loads('')\n  else:\n    json.loads('')"
    )
    names = {"__name__": "shop.jobs"}
    exec(compile(source, "/venv/lib/python3.11/site-packages/shop/jobs.py", "exec"), names)
    assert cause_of(names["load"], True) != cause_of(names["load"], False)
