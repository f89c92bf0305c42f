"""The schema, as PostgreSQL's own programs and other people's sessions meet it."""

import pytest

from nexjob_core.testing.store_contract.helpers import APP, claim, finish, job

PSQL = ("psql", "--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1")


@pytest.mark.parametrize("in_a_transaction", [True, False])
def test_the_script_leaves_the_owners_tables_and_search_path_alone(own_postgres, connect, in_a_transaction):
    store = connect(own_postgres.url)
    script = store.migration_sql()
    if not in_a_transaction:
        script = script.removeprefix("begin;").removesuffix("commit;\n")
    before = "create schema shop; set search_path = shop; create table tokens as select 'theirs';"

    output = own_postgres.client(*PSQL, own_postgres.url, input=f"{before}{script} table tokens;")

    assert output.splitlines()[-1] == "theirs"
    store.migrate(apply=False)


def test_a_restored_dump_is_a_working_store_whose_view_needs_no_search_path(own_postgres, connect):
    store = connect(own_postgres.url)
    store.migrate()
    store.enqueue(
        [job(), job(name="logged", order_hash=1, stream=1), job(name="logged", order_hash=1, stream=1)]
    )

    copy = own_postgres.create_database()
    own_postgres.client(*PSQL, copy, input=own_postgres.client("pg_dump", own_postgres.url))

    restored = connect(copy)
    restored.migrate(apply=False)
    finish(restored, *claim(restored))
    states = own_postgres.client(*PSQL, copy, input="select state from nexjob_store.jobs order by 1")
    assert states.split() == ["waiting", "enqueued", "succeeded"]
    assert (len(restored.look(APP)), restored.verify()) == (1, [])
