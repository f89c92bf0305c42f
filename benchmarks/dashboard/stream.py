"""Puts a binding's messages through a store's log, in batches as large as a trigger's and a worker's."""

import random

from nexjob_core.store import NewJob, Origin, Report, State, Transition
from nexjob_core.store.hashes import order_hash_of
from nexjob_core.store.log_protocol import SHARDS
from nexjob_core.worker.window import Window

KEYS = [b"device-%d" % number for number in range(1000)]
RECEIVED_AT_ONCE = 2500
STARTED_AT_ONCE = 400
REPORT = Report(logs=("a log line",))


def add_stream(store, app, *, finished, live):
    chance, hashes = random.Random(0), {key: order_hash_of(b"track", key) for key in KEYS}
    for first in range(0, finished + live, RECEIVED_AT_ONCE):
        jobs = [
            NewJob(app, "shop.default", "track", b"x" * 100, None, key, hashes[key], "devices", stream=1)
            for key in chance.choices(KEYS, k=RECEIVED_AT_ONCE)
        ]
        for offset, job in enumerate(jobs, 2 * 10**9 + first):
            job.broker_ref = offset
        store.enqueue(jobs)
        if first < finished:
            _run_all(store, app)


def _run_all(store, app):
    (log,) = [supply.log for supply in store.look(app) if supply.name == "track"]
    window, results = Window(), []
    window.add(store.lease(log, "worker", dict.fromkeys(range(SHARDS)), 10**5, take_over=False), 0)
    while (entries := window.take(STARTED_AT_ONCE, 1)) or results:
        started_at = store.record(results, entries, [], [], {}).started_at
        window.settle()
        results = [
            Transition(id, each.claim_token, State.SUCCEEDED, 1, report=REPORT, origin=origin)
            for id, _, each in entries
            for origin in [Origin(log, each.first_id, started_at)]
        ]
        for result in results:
            window.succeed(result.id)
