"""The one place where health is judged.

`evidence` reads what the store knows of an app, and `judgement` is a pure function from that to `alerts`.
`process` judges what one process knows of itself without a query, which is all that its probes may depend on.
The dashboard, `status`, `doctor` and the metrics only show the alerts. None of them has a rule of its own.
"""

from nexjob_core.admin.health.alerts import Alert, AlertKind, Onsets, Severity, foremost
from nexjob_core.admin.health.evidence import EXPLAINED, Reader
from nexjob_core.admin.health.judgement import check
from nexjob_core.admin.health.probes import StoreProbe, verdict
from nexjob_core.admin.health.process import Vitals, broken, judge_process, unheard, unreadable, unwritable

__all__ = [
    "EXPLAINED",
    "Alert",
    "AlertKind",
    "Onsets",
    "Reader",
    "Severity",
    "StoreProbe",
    "Vitals",
    "broken",
    "check",
    "foremost",
    "judge_process",
    "unheard",
    "unreadable",
    "unwritable",
    "verdict",
]
