import json
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import msgspec
import pymysql

from chaos.evidence import Charges
from chaos.messages import MARK
from chaos.stores import Store, job, reply_to, reply_with
from tests.servers.mysql import MySqlServer, connect

# A live row that has failed only stands for the key that the job holds.
UNFINISHED = """
    select (select count(*) from nexjob_live where state <> 'failed')
        + (select coalesce(sum(size), 0) from nexjob_segments)
"""
ROWS = """
    select id, name, state, worker, started_at, null, attempt from nexjob_live
    where binding is not null and state <> 'failed'
    union all
    select id, name, state, worker, started_at, finished_at, attempt from nexjob_history
    where binding is not null
"""
SUCCESSES = """
    select entries, name, worker, started_at, finished_at from nexjob_successes join nexjob_logs using (log)
    where binding is not null
"""
SEGMENTS = """
    select first_id, entries, name from nexjob_segments join nexjob_logs using (log) where binding is not null
"""


@contextmanager
def _changed(server, setting, value):
    with connect(server.url, use_unicode=False) as connection, connection.cursor() as cursor:
        cursor.execute(f"select @@{setting}")
        before = cursor.fetchone()
        cursor.execute(f"set global {setting} = %s", [value])
        yield cursor
        cursor.execute(f"set global {setting} = %s", before)


def _refuse_writes(server, seconds):
    with _changed(server, "read_only", 1):
        time.sleep(seconds)


def _stop_syncing(server, seconds):
    with _changed(server, "innodb_flush_log_at_trx_commit", 0):
        time.sleep(seconds)


def _exhaust(server, seconds):
    """Every other idle connection is ended too, so that processes must ask for new ones."""
    with _changed(server, "max_connections", 10) as cursor:
        cursor.execute("show processlist")
        for session in [row[:1] for row in cursor.fetchall() if (row[1], row[4]) == (b"chaos", b"Sleep")][
            ::2
        ]:
            with suppress(pymysql.OperationalError):  # it has ended by itself
                cursor.execute("kill %s", session)
        time.sleep(seconds)


def _text(row):
    return [each.decode() if isinstance(each, bytes) else each for each in row]


class MySql(Store):
    add_to_ledger = "insert into ledger (number) values (%s)"

    replies = (
        ("an enqueue", "trigger", reply_to(b"insert into nexjob_segments")),
        ("a claim", "worker", reply_with(MARK.encode())),
        ("a result", "worker", reply_to(b"insert into nexjob_totals")),
        ("a job's request for the locks", "worker", reply_to(b"release savepoint nexjob_job")),
    )
    outages = (
        ("make the store read-only", _refuse_writes),
        ("stop the store syncing its commits", _stop_syncing),
        ("exhaust the store's connections", _exhaust),
    )
    # A worker estimates the time of a log's results, from readings that took a transaction to arrive.
    clock_lag = 0.25

    def __init__(self):
        self._server = MySqlServer()
        self.servers = {"MySQL": self._server}

    def prepare(self):
        """The fleet has only the rights that the manual lists."""
        parts = urlsplit(self._server.create_database())
        self._own_url = parts.geturl()
        self.url = parts._replace(netloc=f"chaos:{parts.password}@{parts.hostname}:{parts.port}").geturl()
        self._rows(f"create user chaos identified by '{parts.password}'")
        self._rows(f"grant select, insert, update, delete, create on {parts.path[1:]}.* to chaos")
        self._rows("create table ledger (place bigint auto_increment primary key, number bigint not null)")

    def unfinished(self):
        return int(self._rows(UNFINISHED)[0][0])

    def jobs(self):
        found = [_text(row[:-1]) for row in self._rows(ROWS)]
        for entries, *facts in self._rows(SUCCESSES):
            name, *run = _text(facts)
            found += [(id, name, "succeeded", *run) for id in msgspec.msgpack.decode(entries)]
        for first_id, entries, name in self._rows(SEGMENTS):
            unstarted, started = msgspec.msgpack.decode(entries)
            left = [*started, *(id for id, is_left in enumerate(unstarted, first_id) if is_left)]
            found += [(id, name.decode(), "enqueued", None, None, None) for id in left]
        bodies = self._bodies()
        return [job(bodies[id], *facts) for id, *facts in found]

    def ledger(self):
        return [number for (number,) in self._rows("select number from ledger order by place")]

    def charges(self):
        errors, bodies = defaultdict(list), self._bodies()
        for id, report in self._rows("select job_id, report from nexjob_attempts order by position"):
            if error := json.loads(report).get("error"):
                errors[id].append(error["type"])
        return [
            Charges(bodies[id].decode(), attempt, errors[id])
            for id, _, state, *_, attempt in self._rows(ROWS)
            if attempt > 1 or state == b"failed"
        ]

    def _bodies(self):
        return dict(self._rows("select id, body from nexjob_inputs"))

    def _rows(self, query):
        with connect(self._own_url, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return cursor.fetchall()
