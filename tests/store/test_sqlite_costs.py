"""The hot calls do the same work however many other jobs there are, counted in SQLite's own instructions."""

import pytest

from tests.store.costs import CALLS, fill


def instructions(store, crowd, call):
    store.migrate()
    fill(store, crowd)
    with store._database.write() as transaction:
        connection = transaction.connection

    steps = []
    connection.set_progress_handler(lambda: steps.append(1), 1)
    call(store)
    return len(steps)


@pytest.mark.parametrize("name", CALLS)
def test_cost_does_not_grow_with_other_jobs(connect, name):
    few, many = (instructions(connect("memory://"), crowd, CALLS[name]) for crowd in (10, 1000))

    assert 0 < many < few + 100
