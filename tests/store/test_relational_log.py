"""What only the relational store's log has: one lock, which nothing may keep for long."""

import pytest

from nexjob_core.store import State
from nexjob_core.store.relational.log import spilling, stored
from nexjob_core.testing.store_contract.helpers import APP, claim, drain, row, transition
from tests.store.test_log import job


@pytest.fixture(params=["sqlite", "mysql"])
def backend(request):
    return request.getfixturevalue(f"{request.param}_backend")


@pytest.mark.parametrize("how", ["enqueue", "retry"])
def test_a_row_that_joins_a_long_backlog_spills_it_a_little_at_a_time(store, monkeypatch, how):
    (failed,) = store.enqueue([job(order_hash=0, stream=None)])
    transition(store, State.FAILED, *claim(store))
    backlog, spill, sizes = store.enqueue([job(order_hash=0)] * 10), spilling.spill, []
    monkeypatch.setattr(spilling, "AT_ONCE", 4)
    monkeypatch.setattr(spilling, "spill", lambda *args: sizes.append(len(args[1])) or spill(*args))

    last = store.retry(APP, [failed]) if how == "retry" else store.enqueue([job(order_hash=0, stream=None)])

    assert sizes == [4, 4, 2]
    assert (drain(store), store.verify()) == (backlog + last, [])


def test_telling_that_an_entry_waits_reads_its_shard_only_up_to_the_head(store, monkeypatch):
    *_, (last,) = (store.enqueue([job(order_hash=0)]) for _ in range(40))
    decode, read = stored._decode_entries, []
    monkeypatch.setattr(stored, "_decode_entries", lambda entries: read.append(1) or decode(entries))

    assert row(store, last).state is State.WAITING
    assert len(read) < 10
