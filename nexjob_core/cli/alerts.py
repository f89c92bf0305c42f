"""Prints alerts, for `status` and `doctor`."""

import time

from nexjob_core.admin.health import Alert, Severity, foremost
from nexjob_core.cli.output import console, local_time, plain, styled
from nexjob_core.support.text import storable

MOST_OF_A_KIND = 10
LONGEST_CAUSE = 2000

_MARKS = {
    Severity.CRITICAL: ("PROBLEM", "red"),
    Severity.WARNING: ("warning", "yellow"),
    Severity.NOTICE: ("notice", "cyan"),
}


def print_marked(severity: Severity | None, text: str) -> None:
    """With no severity, it is a check that has passed."""
    mark, style = _MARKS[severity] if severity else ("ok", "green")
    console().print(styled(f"{mark:7}", style), plain(text), soft_wrap=True)


def print_alerts(alerts: list[Alert], prefix: str = "") -> None:
    shown, left_out = foremost(alerts, MOST_OF_A_KIND)
    for alert in shown:
        cause = storable(" ".join(alert.cause.split()), LONGEST_CAUSE)
        print_marked(alert.severity, f"{prefix}{alert.title}{': ' + cause if cause else '.'}")
        since = f"{'First seen at' if alert.first_seen else 'Since'} {local_time(alert.since or time.time())}"
        print(f"{'':8}{since}. {plain(alert.next_step)}")
    for kind, count in left_out.items():
        print(f"And {count:,} more of the kind {kind}. To list them all, run: nexjob status --json")
