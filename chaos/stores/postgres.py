import time
from contextlib import ExitStack

import psycopg

from chaos.evidence import Charges
from chaos.messages import MARK
from chaos.stores import Store, job, reply_with
from tests.servers.pgbouncer import PgBouncerServer
from tests.servers.postgres import PostgresServer, Standby

JOBS = """
    select body, name, state::text, worker, date_part('epoch', started_at), date_part('epoch', finished_at)
    from nexjob_store.jobs where binding is not null
"""
CHARGES = """
    select convert_from(body, 'utf8'), attempt, array(
        select report #>> '{error,type}' from nexjob_store.attempts
        where job_id = id and report -> 'error' <> 'null'
    )
    from nexjob_store.jobs where binding is not null and (attempt > 1 or state = 'failed')
"""
END_IDLE_TRANSACTION_CONNECTIONS = """
    select pg_terminate_backend(pid, 100) from pg_stat_activity
    where state = 'idle' and query like '%pg_advisory_unlock_all()' and pid <> pg_backend_pid()
"""


class Pooler(PgBouncerServer):
    def prepare(self):
        super().prepare()
        # By default it would refuse everyone for 15 s after each crash.
        with (self.folder / "pgbouncer.ini").open("a") as file:
            file.write("server_login_retry = 0.5\ndefault_pool_size = 60\n")


class Cluster(ExitStack):
    """A primary that can be replaced, behind a name that follows it."""

    def __init__(self):
        super().__init__()
        # A small log keeps each recovery short. A standby needs more of it than that while it starts.
        self.primary = PostgresServer(max_wal_size="256MB", wal_keep_size="256MB", max_connections=200)
        self.links = []
        self._former = None

    def __enter__(self):
        self.enter_context(self.primary)
        return self

    def log(self):
        return self.primary.log()

    def crash(self):
        self.primary.crash()

    def start(self):
        self.primary.start()

    def switch_over(self, seconds):
        """The name leads to the standby for `seconds` before it is promoted. The old primary stays up."""
        if self._former:
            self._former.close()
        standby = self.enter_context(Standby(self.primary))
        self.primary.refuse_writes()
        for link in self.links:
            link.redirect(standby.port)
        time.sleep(seconds)
        standby.take_over()
        self._former, self.primary = self.primary, standby

    def exhaust(self, seconds):
        """The connections that jobs' transactions use are ended first, so that the next must ask for one."""
        with self.primary.exhausted() as (connection, take_the_rest):
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                connection.execute(END_IDLE_TRANSACTION_CONNECTIONS)
                take_the_rest()
                time.sleep(0.1)


class Postgres(Store):
    add_to_ledger = "insert into ledger (number) values (%s)"

    replies = (
        ("an enqueue", "trigger", reply_with(b"ids\0")),
        ("a claim", "worker", reply_with(MARK.encode())),
        ("a result", "worker", reply_with(b"refused\0")),
        ("a job's commit", "worker", reply_with(b"COMMIT\0")),
    )

    def __init__(self, *, pgbouncer=False):
        self._cluster = Cluster()
        self.servers = {"PostgreSQL": self._cluster}
        self.url = self._cluster.primary.url
        if pgbouncer:  # it would have to be told of a switch-over, and it queues for connections itself
            self.servers["PgBouncer"] = pooler = Pooler(self.url)
            self.url = pooler.url
        else:
            self.outages = (
                ("switch over to a promoted replica", Cluster.switch_over),
                ("exhaust the store's connections", Cluster.exhaust),
            )

    def link(self):
        self._cluster.links.append(link := super().link())
        return link

    def prepare(self):
        with psycopg.connect(self._cluster.primary.url) as connection:
            connection.execute("create table ledger (place bigserial, number bigint not null)")

    def unfinished(self):
        return self._rows("select count(*) from nexjob_store.jobs where not finished")[0][0]

    def jobs(self):
        return [job(*row) for row in self._rows(JOBS)]

    def ledger(self):
        return [number for (number,) in self._rows("select number from ledger order by place")]

    def charges(self):
        return [Charges(*row) for row in self._rows(CHARGES)]

    def _rows(self, query):
        with psycopg.connect(self._cluster.primary.url) as connection:
            return connection.execute(query, binary=True).fetchall()
