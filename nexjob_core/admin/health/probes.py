"""What `/healthz` and `/readyz` answer, in a worker, a trigger and the dashboard alike."""

from collections.abc import Callable
from http import HTTPStatus

from nexjob_core.admin.health.alerts import Alert
from nexjob_core.admin.health.process import unreadable
from nexjob_core.telemetry.cached_query import CachedQuery


class StoreProbe:
    """Tells within a second whether the store answers, even if a call to it hangs."""

    def __init__(self, ask: Callable[[], object]) -> None:
        self._query = CachedQuery(lambda: [ask()], rest=1, longest=3)

    def alerts(self) -> list[Alert]:
        return [] if self._query.get() else [unreadable()]


def verdict(alerts: list[Alert]) -> tuple[HTTPStatus, bytes]:
    """It leaves the causes out, since an error's text may say more than a probe's caller should know."""
    text = "".join(dict.fromkeys(f"{alert.kind}: {alert.title}.\n" for alert in alerts))
    return (HTTPStatus.SERVICE_UNAVAILABLE, text.encode()) if alerts else (HTTPStatus.OK, b"ok\n")
