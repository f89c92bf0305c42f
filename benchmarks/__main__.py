"""The race from a Kafka record to a finished job, and the trials. See docs/project/benchmarks.md."""

import argparse
import os
import platform
import sqlite3
import sys
import time
import traceback
from contextlib import ExitStack
from importlib.metadata import version

import psycopg

from benchmarks import report
from benchmarks.chart import bar_chart
from benchmarks.entries import AGAINST, ENTRIES, GROUPS, LONG_TRIALS, RACE, STORES
from benchmarks.race import PROJECT, Track
from benchmarks.topics import KEYS
from benchmarks.trials.live import LOG_LINE_PREFIX
from tests.servers.kafka import KafkaServer
from tests.servers.mysql import MySqlServer
from tests.servers.postgres import PostgresServer
from tests.servers.provision import Unavailable

RECORDS = 60_000
ROUNDS = 3
CHART = PROJECT / "docs/images/race.svg"
CHARTED = (report.HEADLINE, *report.PEERS)
PEER_PACKAGES = ["pgqueuer", "awa-pg", "dbos", "procrastinate", "dramatiq", "celery", "faststream"]
# With the tests' small heap, the broker's own pauses would set everyone's p99.
ROOMY_HEAP = ["-Xms2g", "-Xmx2g", "-Xmn1500m", "-XX:+AlwaysPreTouch"]
DEFAULT = ["race", "stores", "traffic", "trials"]


def parse_arguments():
    known = [*GROUPS, *ENTRIES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)} (default: {' '.join(DEFAULT)})"
    )
    parser.add_argument(
        "--records", type=int, default=RECORDS, help="the race's size, which scales the rest (%(default)s)"
    )
    parser.add_argument("--rounds", type=int, help=f"default: {ROUNDS}, but 1 for {', '.join(LONG_TRIALS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"Nothing is called {unknown[0]}. Choose from {', '.join(known)}.")
    if arguments.records < KEYS or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error(f"A race needs at least {KEYS} records and one round.")
    return arguments


def schedule(names, rounds):
    """Yields (round, name). Interleaved, so that a slow spell of the machine falls on everyone."""
    for number in range(1, (rounds or ROUNDS) + 1):
        for name in names:
            if rounds or name not in LONG_TRIALS or number == ROUNDS:
                yield number, name


def describe_setting(postgres):
    with psycopg.connect(postgres.url) as connection:
        [release] = connection.execute("show server_version").fetchone()
    return (
        f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, "
        f"PostgreSQL {release.split()[0]}, SQLite {sqlite3.sqlite_version}, "
        + ", ".join(f"{package} {version(package)}" for package in PEER_PACKAGES)
    )


def measure(track, heats):
    """Gives each name's figures, one dict a round, and the names that failed, which spoil no others."""
    results, failed = {}, []
    for number, name in heats:
        began = time.monotonic()
        try:
            figures = ENTRIES[name](track)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        results.setdefault(name, []).append(figures)
        print(
            f"round {number}  {name:<25}{time.monotonic() - began:4.0f} s  {report.line(figures)}", flush=True
        )
    return results, failed


def main():
    arguments, began = parse_arguments(), time.monotonic()
    chosen = arguments.names or DEFAULT
    names = dict.fromkeys(name for each in chosen for name in GROUPS.get(each, [each]))
    names |= dict.fromkeys(AGAINST[name] for name in names if name in AGAINST)
    with (
        PostgresServer(log_line_prefix=LOG_LINE_PREFIX) as postgres,
        KafkaServer(jvm_options=ROOMY_HEAP) as kafka,
        ExitStack() as stack,
    ):
        print(describe_setting(postgres), flush=True)
        track = Track(kafka, postgres, lambda: stack.enter_context(MySqlServer()), arguments.records)
        results, failed = measure(track, schedule(names, arguments.rounds))
    minutes = (time.monotonic() - began) / 60
    print(f"\n{report.markdown(results, RACE, STORES, AGAINST)}\n\nIt took {minutes:.1f} minutes.")
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")
    # The docs' chart is only ever of a whole race at full size.
    if results.keys() >= RACE.keys() and arguments.records == RECORDS:
        medians = report.medians(results)
        CHART.parent.mkdir(exist_ok=True)
        CHART.write_text(
            bar_chart({name: medians[name]["jobs/s"] for name in RACE if name.startswith(CHARTED)})
        )
        print(f"Drew {CHART.relative_to(PROJECT)}.")


if __name__ == "__main__":
    try:
        main()
    except Unavailable as reason:
        sys.exit(str(reason))
