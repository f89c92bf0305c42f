"""Whose turn it is, among many tenants."""

import random
from collections import Counter

import pytest

from nexjob_core.worker.turns import Turns


@pytest.mark.parametrize("seed", range(40))
def test_every_tenant_that_may_run_gets_its_turn_and_the_search_ends(seed):
    chance, turns, served = random.Random(seed), Turns(), Counter()
    names = sorted(f"{n:04}" for n in range(chance.choice([1, 3, 30, 2500])))
    allowed = set(chance.sample(names, chance.choice([1, len(names), (len(names) + 1) // 2])))
    left, room = dict.fromkeys(names, 3), chance.choice([1, 7, 200])
    if len(allowed) > 100:
        room = 200

    def read(after, limit, most):
        return [(it, min(left[it], most)) for it in names if left[it] and (after is None or it > after)][
            :limit
        ]

    for _ in range(400):
        chosen = turns.choose(read, lambda tenants: {each: each in allowed for each in tenants}, {}, room, 0)
        assert sum(chosen.values()) <= room
        for tenant, count in chosen.items():
            left[tenant] -= count
            served[tenant] += count
        assert max(served[it] for it in allowed) - min(served[it] for it in allowed) <= 1
        if chosen:
            turns.expect()
        elif not turns.has_more:
            break

    assert not turns.has_more
    assert served == dict.fromkeys(allowed, 3)
