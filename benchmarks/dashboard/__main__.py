"""How long each page of the dashboard and each operating call takes, on a large store.

docs/project/benchmarks.md gives the method.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import httpx

from benchmarks.dashboard import calls
from benchmarks.dashboard.filling import APP, fill
from nexjob_core.fleet.audit import new_token
from tests.servers.mysql import MySqlServer
from tests.servers.ports import LOOPBACK, free_port, is_listening
from tests.servers.postgres import PostgresServer
from tests.servers.waiting import wait_until

STORES = ["postgres", "sqlite", "mysql"]
LIMIT_MS = 300


def pages(known):
    """Each page's path, and a text without which it has not done its work."""
    row, none = 'id="job-', "No job matches"
    return {
        "overview": ("", "failed, "),
        "overview, 6 hours": ("?window=6h", "6h ago"),
        "failures": ("failures", "Error0"),
        "blocked keys": ("blocked", row),
        "queues": ("queues", "payments"),
        "bindings": ("bindings", "orders"),
        "throttles": ("throttles", "psp"),
        "workers": ("workers", "Workers"),
        "schedules": ("schedules", "0 3 * * *"),
        "audit trail": ("audit", "bindings resume"),
        "audit trail, a deep page": ("audit?until=80d", "jobs retry"),
        "jobs": ("jobs", row),
        "jobs, a deep page": (f"jobs?below={known.job}", row),
        "jobs, succeeded": ("jobs?state=succeeded", row),
        "jobs, failed": ("jobs?state=failed", row),
        "jobs, waiting": ("jobs?state=waiting", row),
        "jobs, scheduled": ("jobs?state=scheduled", row),
        "jobs, a state that none is in": ("jobs?state=expired", none),
        "jobs, a common name": ("jobs?name=charge", row),
        "jobs, a rare name": ("jobs?name=rare", row),
        "jobs, a queue": ("jobs?queue=payments&state=failed", row),
        "jobs, a binding": ("jobs?binding=orders", row),
        "jobs, a stream": ("jobs?name=track", row),
        "jobs, a stream, enqueued": ("jobs?name=track&state=enqueued", row),
        "jobs, a stream's key": ("jobs?key=device-7", row),
        "jobs, a common tag": ("jobs?tag=common", row),
        "jobs, a common tag, failed": ("jobs?tag=common&state=failed", row),
        "jobs, a rare tag": ("jobs?tag=rare", row),
        "jobs, a key": ("jobs?key=customer-7", row),
        "jobs, a cause": ("jobs?cause=cause-0", row),
        "jobs, holding a key": ("jobs?holding=yes", row),
        "jobs, since": ("jobs?name=rare&since=1h", none),
        "jobs, until": ("jobs?until=3d", row),
        "jobs, between, failed": ("jobs?since=4d&until=2d&state=failed", row),
        "find an id": (f"search?find=%23{known.job}", "Origin"),
        "find a key": ("search?find=customer-7", row),
        "find an offset": (f"search?find={known.offset}", "At this position"),
        "find a position": ("search?find=orders:0:6", "Origin"),
        "find nothing": ("search?find=nothing", "No job has"),
        "a job": (f"jobs/{known.job}", "Origin"),
        "confirm, a cause": ("confirm?verb=delete&cause=cause-0", "for good?"),
        "confirm, a name": ("confirm?verb=retry&name=charge", "jobs?"),
        "confirm, a tag": ("confirm?verb=delete&tag=common", "for good?"),
        "confirm, a time": ("confirm?verb=delete&until=3d", "for good?"),
    }


@contextmanager
def dashboard(store_url):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "nexjob_core",
        "dashboard",
        store_url,
        "--host",
        LOOPBACK,
        "--port",
        str(port),
    ]
    origin = f"http://{LOOPBACK}:{port}"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:  # it logs each action
        try:
            wait_until(lambda: is_listening(port))
            with httpx.Client(
                base_url=f"{origin}/apps/{APP}/", headers={"origin": origin}, timeout=120, trust_env=False
            ) as client:
                yield client
        finally:
            process.terminate()


def worst_ms(client, path, expected, rounds):
    times = []
    for _ in range(1 + rounds):
        # Any action makes the dashboard drop all that it shares between requests.
        form = {"token": new_token(time.time())}
        assert client.post("bindings/resume?name=orders", data=form).status_code == 303
        began = time.perf_counter()
        response = client.get(path, follow_redirects=True)
        times.append(time.perf_counter() - began)
        assert expected in response.raise_for_status().text, f"{path} lacks {expected!r}"
    return 1000 * max(times[1:])  # the first compiles the page's template


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dashboard", description=__doc__)
    parser.add_argument(
        "--stores", nargs="+", choices=STORES, default=STORES[:2], help="default: %(default)s"
    )
    parser.add_argument("--finished", type=int, default=2_000_000, help="default: %(default)s")
    parser.add_argument("--live", type=int, default=200_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--only", choices=["pages", "calls"], help="default: both")
    arguments = parser.parse_args()
    of_pages, of_calls, slow = {}, {}, {}
    for store in arguments.stores:
        with empty_store(store) as url:
            known = fill(url, arguments.finished, arguments.live)
            if arguments.only != "calls":
                with dashboard(url) as client:
                    for name, (path, expected) in pages(known).items():
                        ms = worst_ms(client, path, expected, arguments.rounds)
                        of_pages.setdefault(name, []).append(f"{ms:,.0f}")
                        slow[name] = slow.get(name) or ms > LIMIT_MS
            if arguments.only != "pages":  # these come last, since they change the store
                for name, figure in calls.figures(url, known, arguments.rounds):
                    of_calls.setdefault(name, []).append(figure)
    print_table(f"Page, worst of {arguments.rounds}, ms", arguments.stores, of_pages)
    if any(slow.values()):
        print(f"Over {LIMIT_MS} ms: {'; '.join(filter(slow.get, slow))}.\n")
    print_table("Call, ms", arguments.stores, of_calls)


def print_table(heading, stores, figures):
    if figures:
        print(f"| {heading} | {' | '.join(stores)} |")
        print(f"|---|{'---:|' * len(stores)}")
        for name, cells in figures.items():
            print(f"| {name} | {' | '.join(cells)} |")
        print()


@contextmanager
def empty_store(kind):
    if kind == "postgres":
        with PostgresServer(max_wal_size="8GB") as postgres, postgres.database() as url:
            yield url
    elif kind == "mysql":
        with MySqlServer() as mysql, mysql.database() as url:
            yield url
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/jobs.db"


if __name__ == "__main__":
    main()
