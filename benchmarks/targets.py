"""What NexJob aims at. Each target reads the medians, and gives what was measured and whether it is met."""

from contextlib import suppress
from functools import partial

PEERS = ("pgqueuer-100", "pgqueuer-1000", "awa", "dbos", "procrastinate")
REDIS_PEERS = ("dramatiq", "celery")
BASELINE = "nexjob-ordered"
ROLES = {"worker": "worker", "intake": "trigger"}
MOST_MEGABYTES = 200
MOST_GROWTH = 1.1


def fastest_peer(medians):
    """The name of the fastest that ran, or None."""
    return max(medians.keys() & PEERS, key=lambda name: medians[name]["jobs/s"], default=None)


def _times_peer(name, factor, medians):
    peer = fastest_peer(medians)
    ratio = medians[name]["jobs/s"] / medians[peer]["jobs/s"]
    return f"{ratio:.2f} times `{peer}`", ratio >= factor


def _of_baseline(name, share, medians):
    ratio = medians[name]["of baseline"]
    return f"{ratio:.1%}", ratio >= share


def _peak_memory(name, medians):
    peaks = {label: medians[name][f"{role} MB"] for role, label in ROLES.items()}
    return ", ".join(f"{label} {peak:.0f} MB" for label, peak in peaks.items()), max(
        peaks.values()
    ) < MOST_MEGABYTES


def _flat_memory(medians):
    figures = medians["tenfold"]
    spans = {
        label: (figures[f"{role} early MB"], figures[f"{role} late MB"]) for role, label in ROLES.items()
    }
    text = ", ".join(f"{label} {early:.0f} to {late:.0f} MB" for label, (early, late) in spans.items())
    return text, all(late <= early * MOST_GROWTH for early, late in spans.values())


def _latency(figure, medians):
    ours, theirs = (medians[f"latency-{name}"][figure] for name in ("nexjob", "pgqueuer"))
    return f"{ours:.1f} ms against {theirs:.1f} ms", ours < theirs


def _latency_aim(medians):
    median, p99 = (medians["latency-nexjob"][figure] for figure in ("median ms", "p99 ms"))
    return f"{median:.1f} ms and {p99:.1f} ms", median <= 10 and p99 <= 50


def _one_enqueue(medians):
    ours, theirs = (medians[f"enqueue-{name}"]["one µs"] for name in ("nexjob", "pgqueuer"))
    return f"{ours:,.0f} µs against {theirs:,.0f} µs", ours <= theirs


def _bulk_enqueue(medians):
    ours, theirs = (medians[f"enqueue-{name}"]["bulk jobs/s"] for name in ("nexjob", "pgqueuer"))
    return f"{ours:,.0f} against {theirs:,.0f} a second", ours >= theirs


def _idle(figure, most, medians):
    values = {label: medians["idle"][f"{role} {figure}"] for role, label in ROLES.items()}
    return ", ".join(f"{label} {value:.2f}" for label, value in values.items()), max(values.values()) < most


def _against_peer(what, name, factor):
    return what, f"{factor} times the fastest peer", partial(_times_peer, name, factor)


def _against_baseline(what, name, share):
    return what, f"{share:.0%} of `{BASELINE}`", partial(_of_baseline, name, share)


TARGETS = [
    _against_peer("In key order, coroutines", "nexjob-ordered", 3),
    _against_peer("In key order, threads", "nexjob-ordered-threads", 3),
    _against_peer("Unordered, coroutines", "nexjob-unordered", 4.5),
    _against_peer("Unordered, threads", "nexjob-unordered-threads", 4.5),
    _against_peer("SQLite, in key order", "nexjob-sqlite", 1.5),
    _against_peer("One hot key", "hot-key", 0.25),
    _against_peer("20 keys", "20-keys", 1.5),
    _against_baseline("Ten times the records", "tenfold", 0.8),
    ("Its peak memory", f"under {MOST_MEGABYTES} MB a process", partial(_peak_memory, "tenfold")),
    ("Its memory, early to late", f"grows by at most {MOST_GROWTH - 1:.0%}", _flat_memory),
    _against_baseline("Parked, future, throttled and foreign jobs in front", "blocked", 0.8),
    _against_baseline("Parked jobs in front", "blocked-parked", 0.8),
    _against_baseline("Future jobs in front", "blocked-future", 0.8),
    _against_baseline("Throttled jobs in front", "blocked-throttled", 0.8),
    _against_baseline("Foreign jobs in front", "blocked-foreign", 0.8),
    _against_baseline("A snapshot held open", "snapshot", 0.6),
    ("100 kB bodies", f"under {MOST_MEGABYTES} MB a process", partial(_peak_memory, "large-bodies")),
    ("Produce to handler, median", "below pgqueuer's", partial(_latency, "median ms")),
    ("Produce to handler, p99", "below pgqueuer's", partial(_latency, "p99 ms")),
    ("Produce to handler, median and p99", "10 ms and 50 ms", _latency_aim),
    ("One enqueue", "no slower than pgqueuer", _one_enqueue),
    ("Bulk enqueue", "no slower than pgqueuer", _bulk_enqueue),
    ("Idle, % of a core", "under 1 each", partial(_idle, "% of a core", 1)),
    ("Idle, queries a second", "under 5 each", partial(_idle, "queries/s", 5)),
]


def verdicts(medians):
    """Yields (what, target, measured, met) for each target whose heats have all run."""
    for what, target, judge in TARGETS:
        with suppress(KeyError):
            yield what, target, *judge(medians)
