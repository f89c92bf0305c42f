"""The stories of the pages on operating an app."""

import logging
from unittest.mock import Mock

import sentry_sdk
import structlog

from nexjob_core import Retry
from tests.docs.stories import states, story


@story("operating")
def _(page, capsys):
    @page["app"].job(retry=Retry(attempts=1))
    def charge(order_id: int) -> None:
        raise ValueError("Declined.")

    charge.enqueue(17)
    page.harness.drain(tolerate=ValueError)
    assert states(page.run()) == ["enqueued"]
    printed = "1 {'order_id': 17} Declined.\nRetried 1, and skipped 0 that were overtaken.\n"
    assert capsys.readouterr().out == printed


@story("sentry-and-structlog")
def _(page, monkeypatch, request):
    # The real `init` patches the whole process. tests/telemetry runs it in processes of its own.
    monkeypatch.setattr(sentry_sdk, "init", init := Mock())
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    request.addfinalizer(lambda level=root.level: root.setLevel(level))
    request.addfinalizer(structlog.reset_defaults)

    harness = page.run()
    page["charge"].enqueue(17)
    harness.drain(tolerate=ConnectionError)

    [job] = page["app"].find(name="charge")
    [line] = job.attempts[0].logs
    assert "charging" in str(line)
    assert "order_id=17" in str(line)
    only_final = init.call_args.kwargs["before_send"]
    retried, final = ({"tags": {"nexjob.will_retry": each}} for each in ("true", "false"))
    assert [only_final(event, {}) for event in (retried, final, {})] == [None, final, {}]
