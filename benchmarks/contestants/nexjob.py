"""NexJob, run as users run it: `nexjob trigger` and `nexjob worker`."""

import math
import sys
from pathlib import Path

import psycopg

from benchmarks.contestant import Contestant, Result
from benchmarks.contestants.nexjob_jobs import make_app
from benchmarks.handlers import WARM_UP, WARM_UP_ORDER
from nexjob_core.store.values import FINAL, State, Where

COMMAND = str(Path(sys.executable).with_name("nexjob"))
TARGET = "benchmarks.contestants.nexjob_app:app"
PAGE = 10_000

# What the warm-up job published or followed up has no key. Each row carries the id of the transaction that
# wrote it, so the writes are counted by PostgreSQL, not by NexJob.
RESULT = """
    select count(*), count(*) filter (where state = 'succeeded' and attempt = 1),
        date_part('epoch', min(created_at)), date_part('epoch', max(finished_at)),
        (select count(*) from (select distinct xmin from nexjob_store.history where id > %(warm_up)s) writes)
    from nexjob_store.jobs
    where id > %(warm_up)s and key is not null
"""


class NexJob(Contestant):
    intake_command = (COMMAND, "trigger", TARGET)

    def __init__(self, heat):
        self._heat = heat
        self._app = make_app(heat)
        flags = [f"--{it}={heat.options[it]}" for it in ("concurrency", "processes") if it in heat.options]
        self.worker_command = (COMMAND, "worker", TARGET, *flags)

    def enqueue_warm_up(self):
        kind = self._heat.options["handler"]
        body = WARM_UP_ORDER if kind in ("logs", "logs-def", "waits") else WARM_UP
        tenant = "warm-up" if "tenant" in self._heat.options.get("fields", ()) else None
        self._warm_up_id = (
            self._app.jobs["handle"].using(tenant=tenant).enqueue([body] if kind == "copies" else body).id
        )

    def has_finished(self, jobs):
        job_counts = self._app.store.job_counts(self._app.name, FINAL)
        return sum(job_count.count for job_count in job_counts if job_count.name != "throttled") >= jobs

    def result(self):
        if self._heat.options["store"] == "postgres":
            with psycopg.connect(
                self._heat.database_url, options="-c jit=off -c work_mem=64MB -c enable_nestloop=off"
            ) as connection:
                return Result(*connection.execute(RESULT, {"warm_up": self._warm_up_id}).fetchone())
        stored, finished_once, began, ended = 0, 0, math.inf, 0
        for job in self._jobs_after_warm_up():
            stored += 1
            finished_once += job.state is State.SUCCEEDED and job.attempt == 1
            began, ended = min(began, job.created_at), max(ended, job.finished_at or 0)
        return Result(stored, finished_once, began, ended)

    def close(self):
        self._app.close()

    def _jobs_after_warm_up(self):
        after = self._warm_up_id
        while page := self._app.store.find(Where(app=self._app.name), limit=PAGE, after=after):
            yield from page
            after = page[-1].id
