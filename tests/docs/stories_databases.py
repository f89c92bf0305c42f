"""The stories of the pages on databases and on testing."""

from nexjob_core.testing import Harness
from tests.docs.stories import story


@story("testing")
def _(page, monkeypatch):
    page.store = None
    page.run()
    app = page["nexjob_app"].__wrapped__()
    with Harness(app) as harness:
        page["test_an_order_is_booked_and_charged"](harness)
    with Harness(app) as harness:
        page["test_a_charge_fails_after_ten_attempts"](harness, monkeypatch)
