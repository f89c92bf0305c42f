"""Alerts as the labels of a metric."""

from collections.abc import Callable, Collection

from nexjob_core.admin.health.alerts import Alert, Severity, foremost
from nexjob_core.admin.health.evidence import Reader
from nexjob_core.admin.health.judgement import check
from nexjob_core.admin.health.process import unreadable
from nexjob_core.store import JobCount
from nexjob_core.telemetry.gauges import Judged

MOST_OF_A_KIND = 20
"""A mistake can strand jobs of any number of names, and each would be a series."""


class AlertLabels:
    severities: Collection[str] = tuple(map(str, Severity))

    def __init__(self, reader: Reader, own: Callable[[], list[Alert]]) -> None:
        self._reader, self._own = reader, own

    def of_app(self, job_counts: list[JobCount]) -> list[Judged]:
        return _labels(check(self._reader, job_counts))

    def of_process(self, *, store_answers: bool) -> list[Judged]:
        return _labels(self._own() + ([] if store_answers else [unreadable()]))


def _labels(alerts: list[Alert]) -> list[Judged]:
    distinct = {(each.kind, each.severity, each.subject): each for each in alerts}
    kept, _ = foremost(distinct.values(), MOST_OF_A_KIND)
    return [Judged(str(each.kind), str(each.severity), each.subject) for each in kept]
