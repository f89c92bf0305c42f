"""What an alert is."""

from collections import Counter
from collections.abc import Iterable
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace


class Severity(StrEnum):
    CRITICAL = "critical"
    """Work has stopped or been lost, or nothing shows that it has not."""
    WARNING = "warning"
    """It waits for a person, or will stop work later."""
    NOTICE = "notice"
    """It is likely to pass by itself."""


class AlertKind(StrEnum):
    """Causes come before their symptoms. Users' rules match on these values, so they must not change."""

    STORE_UNREADABLE = "store-unreadable"
    STORE_UNWRITABLE = "store-unwritable"
    NO_HEARTBEATS = "no-heartbeats"
    PROCESS_BROKEN = "process-broken"
    PROCESS_SILENT = "process-silent"
    PROCESS_STARTING = "process-starting"
    PROCESS_STOPPING = "process-stopping"
    GAP = "gap"
    BINDING_FAILING = "binding-failing"
    BINDING_STOPPED = "binding-stopped"
    BINDING_STARTING = "binding-starting"
    BINDING_PAUSED = "binding-paused"
    BINDING_BEHIND = "binding-behind"
    BINDING_REMARK = "binding-remark"
    DESTINATION_FAILING = "destination-failing"
    BREAKER_OPEN = "breaker-open"
    TENANTS_HELD = "tenants-held"
    JOBS_UNSERVED = "jobs-unserved"
    QUEUE_STALLED = "queue-stalled"
    QUEUE_PAUSED = "queue-paused"
    SCHEDULE_STOPPED = "schedule-stopped"
    SCHEDULE_PAUSED = "schedule-paused"
    KEYS_HELD = "keys-held"
    JOBS_FAILED = "jobs-failed"
    JOBS_RETRYING = "jobs-retrying"
    OLD_SNAPSHOT = "old-snapshot"


class Alert(Struct, frozen=True):
    kind: AlertKind
    severity: Severity
    subject: str
    """The name of a binding, queue, job or schedule, or empty. It becomes a label, so it is never an id."""
    title: str
    """It has only names and counts, so that a probe with no password may show it."""
    cause: str
    since: float | None
    """None if nothing tells, until `Onsets` has filled it in."""
    next_step: str
    about: dict[str, str] = {}
    """What else it takes to find or act on the thing, such as a failure's `cause`."""
    first_seen: bool = False
    """True if `since` is only when this process first saw it. It may have begun before."""


class Onsets:
    """Gives a time to each alert that has none: that at which one who keeps looking first saw it."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, ...], float] = {}

    def date(self, alerts: list[Alert], now: float) -> list[Alert]:
        """They must be all that there are, since it forgets the rest."""
        keys = [(each.kind, each.subject, *each.about.values()) for each in alerts]
        self._seen = seen = {key: self._seen.get(key, now) for key in keys}
        return [
            replace(alert, since=seen[key], first_seen=True) if alert.since is None else alert
            for key, alert in zip(keys, alerts, strict=True)
        ]


def gravest_first(alerts: Iterable[Alert]) -> list[Alert]:
    ranks = {each: rank for values in (Severity, AlertKind) for rank, each in enumerate(values)}
    return sorted(alerts, key=lambda alert: (ranks[alert.severity], ranks[alert.kind]))


def foremost(alerts: Iterable[Alert], most: int) -> tuple[list[Alert], Counter[AlertKind]]:
    """The first few of each kind, so that no flood of one kind hides another, and how many are left out."""
    seen, kept = Counter[AlertKind](), []
    for alert in alerts:
        seen[alert.kind] += 1
        if seen[alert.kind] <= most:
            kept.append(alert)
    return kept, seen - Counter(dict.fromkeys(seen, most))
