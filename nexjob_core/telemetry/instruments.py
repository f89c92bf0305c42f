"""The names of what is measured."""

from typing import NamedTuple

SCOPE = "NexJob"

Labels = tuple[tuple[str, str], ...]


class Series(NamedTuple):
    name: str
    labels: Labels
    bucket: int | None = None
    """Of a histogram: an index into BOUNDS, or one past it. The series with None holds the sum."""


Readings = dict[Series, float]

ENQUEUED = "nexjob.jobs.enqueued"
SUCCEEDED = "nexjob.jobs.succeeded"
FAILED = "nexjob.jobs.failed"
DEAD_LETTERED = "nexjob.jobs.dead_lettered"
EXPIRED = "nexjob.jobs.expired"
MESSAGES = "nexjob.binding.messages"
DUPLICATES = "nexjob.binding.duplicates"
SKIPPED = "nexjob.binding.skipped"
COUNTERS = {
    ENQUEUED: "Jobs stored",
    SUCCEEDED: "Jobs that succeeded",
    FAILED: "Attempts that failed",
    DEAD_LETTERED: "Jobs that failed for good",
    EXPIRED: "Jobs that did not start by their deadline",
    MESSAGES: "Messages taken from the broker",
    DUPLICATES: "Messages that were redelivered or sent again, and so made no job",
    SKIPPED: "Messages that the binding was told to make no job of",
}

DURATION = "nexjob.job.duration"
WAIT = "nexjob.job.wait"
HISTOGRAMS = {DURATION: "How long an attempt ran", WAIT: "How long a job was due before it was claimed"}
BOUNDS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1e3, 2.5e3, 5e3, 10e3, 30e3, 60e3, 300e3, 900e3, 3600e3)
"""In milliseconds, as the histograms are."""

DEPTH = "nexjob.queue.depth"
CIRCUIT = "nexjob.circuit.state"
ACTIVE = "nexjob.workers.active"
TOTAL = "nexjob.workers.total"
LAG = "nexjob.binding.lag"
PHASE = "nexjob.binding.state"
ALERT = "nexjob.alert"
ALERTS = "nexjob.alerts"
FLEET_GAUGES = {
    DEPTH: "Unfinished jobs in the whole fleet",
    CIRCUIT: "1 for a breaker's present state",
    ALERT: "1 for each thing that needs attention",
    ALERTS: "How many things need attention",
}
LOCAL_GAUGES = {
    ACTIVE: "Busy slots",
    TOTAL: "Slots",
    LAG: "Messages still at the broker",
    PHASE: "1 for a binding's present state",
}
