"""PostgreSQL names the session whose snapshot holds vacuum back."""

from contextlib import closing

import psycopg

from nexjob_core.store import Put, open_store
from nexjob_core.store.snapshots import oldest_snapshot
from tests.servers.waiting import wait_until


def test_the_oldest_snapshot_is_named_and_its_cure_ends_it(postgres, postgres_url):
    with closing(open_store(postgres_url)) as store:
        store.migrate()
        with closing(psycopg.connect(postgres_url, application_name="report")) as reader:
            reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            reader.execute("select 1")
            for number in range(5):
                store.put([Put(f"key {number}", b"")])

            found = oldest_snapshot(store)

            assert (
                found.holder == f"session {reader.info.backend_pid} of the role {reader.info.user} (report)"
            )
            assert found.transactions >= 5
            assert found.since <= store.info().now
            postgres.execute(found.cure)
            wait_until(lambda: oldest_snapshot(store) is None)
