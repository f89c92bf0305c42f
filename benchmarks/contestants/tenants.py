"""NexJob with many tenants, of which one is far over its rate and one has a dead endpoint."""

import psycopg

from benchmarks.contestants.nexjob import NexJob
from benchmarks.handlers import WARM_UP, WARM_UP_ORDER
from nexjob_core.store import LIVE, Where

NOISY_JOBS = 1_000_000
DEAD_JOBS = 10_000


class WithBadNeighbours(NexJob):
    """Those two tenants' jobs are stored first, are of the same job type, and are left out of the rate."""

    def __init__(self, heat):
        super().__init__(heat)
        handle = self._app.jobs["handle"]
        body = WARM_UP_ORDER if heat.options["handler"] in ("logs", "waits") else WARM_UP
        for tenant, count in ("noisy", NOISY_JOBS), ("dead", DEAD_JOBS):
            self._app.enqueue_many([handle.using(tenant=tenant).prepare(body)] * count)
        # Otherwise the server would still be working off this one burst of writes while the heat is timed.
        with psycopg.connect(heat.database_url, autocommit=True) as connection:
            connection.execute("vacuum analyze")
            connection.execute("checkpoint")

    def has_finished(self, jobs):
        unfinished = Where(app=self._app.name, states=LIVE)
        return super().has_finished(jobs) and not self._app.store.find(
            unfinished, limit=1, after=self._warm_up_id - 1
        )
