"""Fills a store with a backlog and a history. Half of each is rows, and half has gone through the log.

The rows' history covers six days, and is copies of one slice that was made through the Store.
"""

import os
import random
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psycopg

from benchmarks.dashboard.stream import add_stream
from nexjob_core import App, Throttle
from nexjob_core.app.announcement import announcement
from nexjob_core.fleet.audit import AUDIT, AuditRecord, new_id
from nexjob_core.fleet.shared import BINDINGS
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.jobs.outbound import outbound_job
from nexjob_core.messages.envelope import Envelope, encode_envelope
from nexjob_core.store import FINAL, Error, Grant, NewJob, Report, State, Transition
from nexjob_core.store.hashes import order_hash_of
from nexjob_core.store.sql import named_blocks
from tests.servers import mysql

APP = "shop"
SLICE = 20_000
HISTORY_SECONDS = 6 * 86400
KEYS = 2000
CAUSES = 8
HOLDS = 20
KEYED_FAILURES = 10_000
AUDIT_RECORDS = 100_000
QUEUES = {
    "charge": "payments",
    "refund": "payments",
    "index": "search",
    "email": "mail",
    "audit": "shop.default",
}
LINES = [*QUEUES.items(), ("rare", "shop.default"), ("publish:events", "shop.outbound")]
COPYING = named_blocks(Path(__file__).with_name("copying.sql"))


class Known(NamedTuple):
    """A job from the middle of the history, an offset from near its start, and a job that has a result."""

    job: int
    offset: int
    answered: int


def fill(url, finished, live):
    began, app = time.monotonic(), App(APP, url)
    app.schedule(
        "0 3 * * *",
        app.job(name="charge", queue="payments", throttle=Throttle("psp", rate=100))(lambda: None).prepare(),
    )
    with closing(app):
        store, chance = app.store, random.Random(0)
        store.put(
            [
                *announcement(app.name, app.declarations, app.bindings).puts,
                BINDINGS.put(APP, "orders", BindingSettings("events", ("orders",), ("charge",))),
            ]
        )
        store.clock.advance(-HISTORY_SECONDS)
        _add_keyed_failures(store)
        first = store.enqueue([NewJob(APP, "shop.default", "rare", b"{}", tags=("rare",))] * 5)[-1] + 1
        store.enqueue([_job(n, ordered=False) for n in range(SLICE * 9 // 10)])
        while claims := _claim(store):
            store.transition([_ending(claim, chance) for claim in claims])
        last = store.enqueue([NewJob(APP, "shop.default", "rare", b"{}", delay=10 * HISTORY_SECONDS)])[0] - 1
        size = last - first + 1
        copies = max(-(-finished // 2 // size) - 1, 1)
        _copy(
            url, first=first, last=last, size=size + 1, copies=copies, step=(HISTORY_SECONDS - 7200) / copies
        )
        store.clock.advance(HISTORY_SECONDS)
        add_stream(store, APP, finished=finished // 2, live=live // 2)
        _add_backlog(store, live // 2, chance)
        answered = _add_result(store)
        _add_audit_trail(store)
        if url.startswith("postgres"):
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute("vacuum analyze")  # as autovacuum would have by now
                connection.execute("checkpoint")
        os.sync()  # or the first pages would share the machine with the writing of the copies
        counts = Counter()
        for job_count in store.job_counts(APP):
            counts["finished" if job_count.state in FINAL else "live"] += job_count.count
    print(
        f"{counts['finished']:,} finished and {counts['live']:,} live, in {time.monotonic() - began:.0f} s",
        file=sys.stderr,
    )
    return Known(job=first + (size + 1) * (copies // 2) + 7, offset=60, answered=answered)


def _job(n, *, ordered):
    name, key = list(QUEUES)[n % len(QUEUES)], b"customer-%d" % (n // len(QUEUES) % KEYS)
    job = NewJob(APP, QUEUES[name], name, b'{"order": %d, "note": "%s"}' % (n, b"x" * 100), key=key)
    job.order_hash = order_hash_of(name.encode(), key) if ordered else None
    job.tags = ("common",) if name == "email" else ()
    if name == "charge":
        offset, partition = divmod(n // len(QUEUES), 6)
        job.binding, job.broker_ref = "orders", offset + (10**9 if ordered else 0)
        job.envelope = encode_envelope(
            Envelope(
                "orders",
                "utf-8",
                time.time(),
                {"topic": "orders", "partition": partition, "offset": job.broker_ref},
            )
        )
    return job


def _claim(store):
    return store.claim(APP, "worker", [Grant(queue, name, 2000) for name, queue in LINES], 2000)


def _report(chance):
    cause = min(int(chance.expovariate(0.6)), CAUSES - 1)
    return Report(
        Error(f"Error{cause}", "it went wrong", "Traceback\n" * 20, f"cause-{cause}"), ("a log line",)
    )


def _ending(claim, chance):
    if chance.random() < 0.05:
        return Transition(claim.id, claim.claim_token, State.FAILED, 1, report=_report(chance))
    then = (outbound_job(APP, "events", "booked", b"{}", None, ()),) if claim.name == "charge" else ()
    return Transition(claim.id, claim.claim_token, State.SUCCEEDED, 1, follow_ups=then)


def _add_backlog(store, live, chance):
    """In key order. Some keys' first jobs are running, some are in back-off, and a few hold their key."""
    for start in range(0, live + HOLDS, 10_000):
        store.enqueue([_job(n, ordered=True) for n in range(start, min(start + 10_000, live + HOLDS))])
    claims = _claim(store)
    transitions = [
        Transition(c.id, c.claim_token, State.ENQUEUED, 1, delay=3600, report=_report(chance))
        for c in claims[200:]
    ]
    store.transition(
        transitions
        + [
            Transition(c.id, c.claim_token, State.FAILED, 1, report=_report(chance), hold=True)
            for c in claims[:HOLDS]
        ]
    )


def _add_keyed_failures(store):
    """The whole history comes after them, and a retry must make sure that none of it has overtaken them."""
    keys = [b"account-%d" % n for n in range(KEYED_FAILURES)]
    store.enqueue(
        [
            NewJob(APP, "search", "sync", b"{}", key=key, order_hash=order_hash_of(b"sync", key))
            for key in keys
        ]
    )
    report = Report(Error("Error0", "it went wrong", "", "cause-0"))
    while claims := store.claim(APP, "worker", [Grant("search", "sync", 2000)], 2000):
        store.transition([Transition(c.id, c.claim_token, State.FAILED, 1, report=report) for c in claims])


def _add_result(store):
    store.enqueue([NewJob(APP, "shop.default", "quote", b"{}")])
    (claim,) = store.claim(APP, "worker", [Grant("shop.default", "quote", 1)], 1)
    report = Report(result='{"cents": 1200}')
    store.transition([Transition(claim.id, claim.claim_token, State.SUCCEEDED, 1, report=report)])
    return claim.id


def _add_audit_trail(store):
    """Spread over 90 days."""
    puts, now = [], store.info().now
    for n in range(AUDIT_RECORDS):
        at = now - n * 90 * 86400 / AUDIT_RECORDS
        record = AuditRecord(
            new_id(at), at, "deploy", "cli", "ci@host", "jobs retry", {"id": str(n)}, "done", 1
        )
        puts.append(AUDIT.put(APP, record.id, record))
    for start in range(0, len(puts), 2000):
        store.put(puts[start : start + 2000])


def _copy(url, **numbers):
    if url.startswith("postgres"):
        with psycopg.connect(url) as connection:
            connection.execute(COPYING["postgres"].format(**numbers))
        return
    script = COPYING["relational"].format(**numbers, minute=int(time.time() // 60 * 60))
    if url.startswith("mysql"):
        with mysql.connect(url) as connection, connection.cursor() as cursor:
            for statement in (COPYING["before_mysql"] + script).split(";"):
                cursor.execute(statement)
    else:
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(COPYING["before_sqlite"] + script)
