"""Everything that can be measured, by name. Each takes the Track and gives its figures.

A `share` is of the race's records, and keeps a slow heat short.
"""

from functools import partial

from benchmarks.contestants.awa import Awa
from benchmarks.contestants.bare import Bare
from benchmarks.contestants.celery import Celery
from benchmarks.contestants.copy_limit import CopyLimit
from benchmarks.contestants.dbos import Dbos
from benchmarks.contestants.dramatiq import Dramatiq
from benchmarks.contestants.faststream import FastStream
from benchmarks.contestants.hindered import KINDS, Blocked, UnderSnapshot
from benchmarks.contestants.nexjob import NexJob
from benchmarks.contestants.pgqueuer import PgQueuer
from benchmarks.contestants.pipelines import Retried, ToKafka, ToTable, WithFollowUp
from benchmarks.contestants.procrastinate import Procrastinate
from benchmarks.contestants.tenants import WithBadNeighbours
from benchmarks.race import drain
from benchmarks.report import BASELINE
from benchmarks.trials import enqueue
from benchmarks.trials.live import idle, latency

SMALL_CLAIMS = {"batch_size": 100, "index_plans": True}
LARGE_CLAIMS = {"batch_size": 1000, "index_plans": False}
DEFAULTS = {"store": "postgres", "ordered": True, "handler": "logs"}


def heat(contestant_class, measure=drain, share=1, topic=None, **options):
    """`topic` has the arguments of `drain` that say what the records are like."""
    return partial(
        measure, contestant_class=contestant_class, options=DEFAULTS | options, share=share, **(topic or {})
    )


def beside_baseline(trial):
    """Runs it between two heats of the baseline, so that a drift of the machine's speed cancels out."""

    def measure(track):
        before, figures, after = (each(track) for each in (ENTRIES[BASELINE], trial, ENTRIES[BASELINE]))
        return figures | {"baseline jobs/s": (before["jobs/s"] + after["jobs/s"]) / 2}

    return measure


RACE = {
    "copy": heat(CopyLimit),
    "bare-loop": heat(Bare),
    "faststream": heat(FastStream, share=1 / 5),
    "awa": heat(Awa, share=1 / 4),
    "dbos": heat(Dbos, share=1 / 40),
    "procrastinate": heat(Procrastinate, share=1 / 40),
    "pgqueuer-100": heat(PgQueuer, share=1 / 2, **SMALL_CLAIMS),
    "pgqueuer-1000": heat(PgQueuer, **LARGE_CLAIMS),
    "nexjob": heat(NexJob),
    "nexjob-threads": heat(NexJob, handler="logs-def"),
    "nexjob-unordered": heat(NexJob, ordered=False),
    "nexjob-sqlite": heat(NexJob, share=1 / 2, store="sqlite"),
    "nexjob-mysql": heat(NexJob, store="mysql"),
}

STORES = {
    "nexjob-redis": heat(NexJob, share=1 / 4, store="redis"),
    "dramatiq": heat(Dramatiq, share=1 / 8, store="redis"),
    "celery": heat(Celery, share=1 / 40, store="redis"),
    "nexjob-mongodb": heat(NexJob, share=1 / 15, store="mongodb"),
}

empty = partial(heat, handler="empty")

YARDSTICKS = {
    "pgqueuer-empty": empty(PgQueuer, **LARGE_CLAIMS),
    "pgqueuer-distant": empty(PgQueuer, delay=0.001, **LARGE_CLAIMS),
    "pgqueuer-waiting": heat(PgQueuer, handler="waits", concurrency=200, **SMALL_CLAIMS),
    "bare-inserts": heat(Bare, share=1 / 15, handler="inserts"),
    "bare-processes": heat(Bare, share=1 / 2, handler="process"),
    "one-worker": heat(NexJob, share=1 / 25, handler="slow", concurrency=25),
}

# Each has the name of what it is measured against.
COMPARISONS = {
    "empty": ("pgqueuer-empty", empty(NexJob)),
    "unique-keys": ("pgqueuer-empty", empty(NexJob, topic={"keys": "unique"})),
    "zipf-keys": ("pgqueuer-empty", empty(NexJob, share=1 / 2, topic={"keys": "zipf"})),
    "one-key": ("pgqueuer-empty", empty(NexJob, share=1 / 15, topic={"keys": "one"})),
    "run-ahead": ("pgqueuer-empty", empty(NexJob, topic={"keys": "one"}, run_ahead=True)),
    "distant": ("pgqueuer-distant", empty(NexJob, delay=0.001)),
    "waiting": ("pgqueuer-waiting", heat(NexJob, handler="waits", concurrency=200)),
    "retried": ("empty", heat(Retried, handler="retried")),
    "throttled": ("empty", empty(NexJob, rate=1_000_000)),
    "traced": ("empty", empty(NexJob, traced=0.01)),
    "follow-up": ("empty", heat(WithFollowUp, handler="follow-up")),
    "publish": ("empty", heat(ToKafka, handler="publish")),
    "batch-to-table": ("empty", heat(ToTable, handler="copies")),
    "transaction": ("bare-inserts", heat(ToTable, share=1 / 15, handler="inserts")),
    "process": ("bare-processes", heat(NexJob, share=1 / 2, handler="process")),
    "four-workers": ("one-worker", heat(NexJob, share=1 / 6, handler="slow", concurrency=25, processes=4)),
}

# A heat ends with the busiest tenants waiting for their own rate, which would weigh on a short one.
MANY_KEYS = {"topic": {"keys": "many"}, "guarded": True, "share": 3}
FIVE_TENANTS = {"fields": ["tenant"], "expressions": {"tenant": "items[0].quantity"}}
WAITING = {"handler": "waits", "concurrency": 200}
PER_TENANT = {"fields": ["tenant"], "per_tenant": True}

TENANT_YARDSTICKS = {
    "no-tenants": empty(NexJob, **MANY_KEYS),
    "no-tenants-waiting": heat(NexJob, **MANY_KEYS, **WAITING),
    "no-tenants-logging": heat(NexJob, **MANY_KEYS),
}
TENANT_COMPARISONS = {
    "three-fields": ("no-tenants", empty(NexJob, fields=["ordered", "dedupe"], filters=True, **MANY_KEYS)),
    "tenant-field": ("no-tenants", empty(NexJob, fields=["ordered", "dedupe", "tenant"], **MANY_KEYS)),
    "tenants": ("no-tenants", empty(WithBadNeighbours, **MANY_KEYS, **PER_TENANT)),
    "tenants-logging": ("no-tenants-logging", heat(WithBadNeighbours, **MANY_KEYS, **PER_TENANT)),
    "tenant-alone": ("no-tenants-logging", heat(NexJob, fields=["tenant"], **MANY_KEYS)),
    "five-tenants": ("no-tenants-logging", heat(NexJob, **MANY_KEYS, **FIVE_TENANTS)),
    "tenants-waiting": ("no-tenants-waiting", heat(WithBadNeighbours, **MANY_KEYS, **WAITING, **PER_TENANT)),
}
TENANTS = TENANT_YARDSTICKS | {name: measure for name, (_, measure) in TENANT_COMPARISONS.items()}
TENANTS["latency-tenants"] = heat(
    WithBadNeighbours, latency, share=1 / 15, handler="timed", guarded=True, **PER_TENANT
)

AGAINST = {name: yardstick for name, (yardstick, _) in (COMPARISONS | TENANT_COMPARISONS).items()}
TRAFFIC = YARDSTICKS | {name: measure for name, (_, measure) in COMPARISONS.items()}

SHORT_TRIALS = {
    "latency-nexjob": heat(NexJob, latency, share=1 / 15, handler="timed"),
    "latency-pgqueuer": heat(PgQueuer, latency, share=1 / 15, handler="timed", linger=0.002, **SMALL_CLAIMS),
    "enqueue-nexjob": enqueue.nexjob,
    "enqueue-pgqueuer": enqueue.pgqueuer,
    "enqueue-memory": enqueue.in_memory,
}

LONG_TRIALS = {
    "blocked": beside_baseline(empty(Blocked, in_front=KINDS)),
    "snapshot": beside_baseline(empty(UnderSnapshot)),
    "idle": partial(idle, options=DEFAULTS | {"handler": "empty"}),
    "large-bodies": empty(NexJob, share=1 / 20, topic={"body_bytes": 100_000}),
    "tenfold": beside_baseline(empty(NexJob, share=10)),
}

ON_REQUEST = {f"blocked-{kind}": beside_baseline(empty(Blocked, in_front=[kind])) for kind in KINDS}

ENTRIES = RACE | STORES | TRAFFIC | SHORT_TRIALS | LONG_TRIALS | ON_REQUEST | TENANTS

GROUPS = {
    "race": [*RACE],
    "stores": [*STORES],
    "traffic": [*TRAFFIC],
    "trials": [*SHORT_TRIALS, *LONG_TRIALS],
    "tenants": [*TENANTS],
    "latency": ["latency-nexjob", "latency-pgqueuer"],
    "enqueue": ["enqueue-nexjob", "enqueue-pgqueuer", "enqueue-memory"],
}
