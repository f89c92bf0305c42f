"""Everything that can be measured, by name. Each takes the Track and gives its figures.

A `share` is of the race's records, and keeps a slow heat to about 15 seconds.
"""

import sys
from functools import partial

from benchmarks.contestants.awa import Awa
from benchmarks.contestants.celery import Celery
from benchmarks.contestants.copy_limit import CopyLimit
from benchmarks.contestants.dbos import Dbos
from benchmarks.contestants.dramatiq import Dramatiq
from benchmarks.contestants.hindered import KINDS, Blocked, UnderSnapshot
from benchmarks.contestants.nexjob import NexJob
from benchmarks.contestants.pgqueuer import PgQueuer
from benchmarks.contestants.pipelines import ToKafka, ToTable
from benchmarks.contestants.procrastinate import Procrastinate
from benchmarks.race import drain
from benchmarks.targets import BASELINE
from benchmarks.trials import enqueue
from benchmarks.trials.live import idle, latency

ORDERED = {"store": "postgres", "ordered": True, "handler": "loop"}
UNORDERED = ORDERED | {"ordered": False}
SMALL_CLAIMS = {"batch_size": 100, "index_plans": True}


def heat(contestant_class, options, measure=drain, **size):
    return partial(measure, contestant_class=contestant_class, options=options, **size)


def beside_baseline(trial):
    """Runs it between two heats of the baseline, so that a drift of the machine's speed cancels out."""

    def measure(track):
        before, figures, after = (each(track) for each in (RACE[BASELINE], trial, RACE[BASELINE]))
        return figures | {"of baseline": 2 * figures["jobs/s"] / (before["jobs/s"] + after["jobs/s"])}

    return measure


RACE = {
    "copy": heat(CopyLimit, {}),
    "awa": heat(Awa, {}, share=1 / 4),
    "dbos": heat(Dbos, {}, share=1 / 50),
    "procrastinate": heat(Procrastinate, {}, share=1 / 50),
    "pgqueuer-100": heat(PgQueuer, SMALL_CLAIMS, share=1 / 3),
    "pgqueuer-1000": heat(PgQueuer, {"batch_size": 1000, "index_plans": False}),
    "nexjob-ordered": heat(NexJob, ORDERED),
    "nexjob-ordered-threads": heat(NexJob, ORDERED | {"handler": "thread"}),
    "nexjob-unordered": heat(NexJob, UNORDERED),
    "nexjob-unordered-threads": heat(NexJob, UNORDERED | {"handler": "thread"}),
    "nexjob-ordered-1000": heat(NexJob, ORDERED | {"concurrency": 1000}),
    "nexjob-unordered-1000": heat(NexJob, UNORDERED | {"concurrency": 1000}),
    "nexjob-sqlite": heat(NexJob, ORDERED | {"store": "sqlite"}),
    "nexjob-to-kafka": heat(ToKafka, ORDERED | {"handler": "kafka"}, share=1 / 3),
    "nexjob-to-table": heat(ToTable, ORDERED | {"handler": "table"}),
}

STORES = {
    "nexjob-redis": heat(NexJob, ORDERED | {"store": "redis"}, share=1 / 3),
    "dramatiq": heat(Dramatiq, {"store": "redis"}, share=1 / 10),
    "celery": heat(Celery, {"store": "redis"}, share=1 / 50),
    "nexjob-mongodb": heat(NexJob, ORDERED | {"store": "mongodb"}, share=1 / 15),
}

SHORT_TRIALS = {
    "hot-key": heat(NexJob, ORDERED, share=1 / 50, keys=1),
    "20-keys": heat(NexJob, ORDERED, share=1 / 5, keys=20),
    "random-keys": heat(NexJob, ORDERED, at_random=True),
    "unique-keys": heat(NexJob, ORDERED, keys=sys.maxsize),
    "latency-nexjob": heat(NexJob, ORDERED, latency, share=1 / 30),
    "latency-pgqueuer": heat(PgQueuer, SMALL_CLAIMS | {"linger": 0.002}, latency, share=1 / 30),
    "enqueue-nexjob": enqueue.nexjob,
    "enqueue-pgqueuer": enqueue.pgqueuer,
    "enqueue-memory": enqueue.in_memory,
}

LONG_TRIALS = {
    "blocked": beside_baseline(heat(Blocked, ORDERED | {"in_front": KINDS})),
    "snapshot": beside_baseline(heat(UnderSnapshot, ORDERED)),
    "idle": partial(idle, options=ORDERED),
    "large-bodies": heat(NexJob, ORDERED, share=1 / 50, body_bytes=100_000),
    "tenfold": beside_baseline(heat(NexJob, ORDERED, share=10)),
}

ON_REQUEST = {
    f"blocked-{kind}": beside_baseline(heat(Blocked, ORDERED | {"in_front": [kind]})) for kind in KINDS
}

ENTRIES = RACE | STORES | SHORT_TRIALS | LONG_TRIALS | ON_REQUEST

GROUPS = {
    "race": [*RACE],
    "stores": [*STORES],
    "trials": [*SHORT_TRIALS, *LONG_TRIALS],
    "latency": ["latency-nexjob", "latency-pgqueuer"],
    "enqueue": ["enqueue-nexjob", "enqueue-pgqueuer", "enqueue-memory"],
}
