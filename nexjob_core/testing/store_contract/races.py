"""Real threads, each with a store object of its own. A deadlock would surface as StoreUnavailable."""

import random
import threading
from collections import Counter, defaultdict
from functools import partial

import pytest

from nexjob_core.errors import Conflict
from nexjob_core.store import ABSENT, LIVE, Duplicate, Grant, Put, State, Where
from nexjob_core.testing.store_contract.helpers import (
    APP,
    NAME,
    QUEUE,
    claim,
    finish,
    ids,
    job,
    move,
    rows,
    tally,
    to,
    together,
    token,
    values,
)

RACERS = 4


@pytest.fixture
def race(peer):
    """Runs `task(store, number)` in each racer at once."""
    stores = [peer() for _ in range(RACERS)]
    return lambda task: together(*[partial(task, own, number) for number, own in enumerate(stores)])


def shuffled(items, seed):
    return random.Random(seed).sample(items, len(items))


def test_no_job_is_claimed_twice(store, race):
    stored = store.enqueue([job(name=name) for name in "ab" * 300])

    def take_all(own, number):
        taken = []
        while claims := own.claim(APP, f"w{number}", [Grant(QUEUE, "a", 7), Grant(QUEUE, "b", 7)], 7):
            taken += ids(claims)
        return sorted(taken)

    taken = race(take_all)

    assert sorted(job_id for share in taken for job_id in share) == stored
    assert [ids(store.held(APP, f"w{number}")) for number in range(RACERS)] == taken


@pytest.mark.parametrize("lanes", [[None], [1, 2, 3]], ids=["unordered", "ordered"])
def test_of_racing_moves_exactly_one_is_made(store, race, lanes):
    def finish_all(claims, own, number):
        moves = [to(State.SUCCEEDED, held) for held in (claims[::-1] if number % 2 else claims)]
        return [one.id for one, made in zip(moves, own.move(moves), strict=True) if made]

    for _ in range(20):
        stored = store.enqueue([job(lane=lanes[number % len(lanes)]) for number in range(300)])
        made = race(partial(finish_all, claim(store, 300, per_key=300)))
        assert sorted(job_id for share in made for job_id in share) == stored

    assert tally(store) == {(QUEUE, NAME, State.SUCCEEDED): 6000}


def test_of_racing_revivals_exactly_one_is_made(store, race):
    stored = store.enqueue([job(lane=lane) for lane in [None, 1, 2] * 100])
    move(store, State.FAILED, *rows(store))

    revived = race(lambda own, number: own.revive(APP, shuffled(stored, number)))

    assert sorted(job_id for share in revived for job_id in share) == stored
    assert tally(store) == {(QUEUE, NAME, State.ENQUEUED): 102, (QUEUE, NAME, State.WAITING): 198}


def test_of_racing_jobs_with_one_token_exactly_one_is_stored(store, race):
    def offer(labels, own, number):
        labels = shuffled(labels, number)
        return dict(zip(labels, own.enqueue([job(token=token(label)) for label in labels]), strict=True))

    for start in range(0, 1000, 200):
        labels = range(start, start + 200)
        results = race(partial(offer, labels))
        for label in labels:
            (winner,) = [result[label] for result in results if isinstance(result[label], int)]
            assert Counter(result[label] for result in results) == {winner: 1, Duplicate(winner): RACERS - 1}

    assert store.count(Where(app=APP)) == 1000


def test_of_racing_swaps_exactly_one_wins_and_stores_its_job(store, race):
    keys = [f"position/{number}" for number in range(20)]

    def swap(expected, own, number):
        puts = [Put(key, b"%d" % number, expected.get(key, ABSENT)) for key in shuffled(keys, number)]
        try:
            own.enqueue([job(b"%d" % number)], puts)
        except Conflict:
            return None
        return b"%d" % number

    for _ in range(10):
        (winner,) = filter(None, race(partial(swap, {r.key: r.version for r in store.records("")})))
        assert values(store) == dict.fromkeys(keys, winner)
        assert [held.body for held in claim(store)] == [winner]


def test_a_tally_is_of_one_moment(store, peer):
    store.enqueue([job()] * 200)
    worker, done = peer(), threading.Event()

    def work():
        try:
            while claims := claim(worker, 2):
                finish(worker, *claims)
        finally:
            done.set()

    def watch():
        totals = set()
        while not (totals and done.wait(0.001)):
            totals.add(sum(tally(store).values()))
        return totals

    assert together(work, watch)[1] == {200}


class Traffic:
    """Feeders and workers on a few lanes that keep emptying, with retries and follow-ups that cross them."""

    lanes = (1, 2, 3, 4, 5)

    def __init__(self, per_key, rounds):
        self.rounds = rounds
        self.per_key = per_key
        self.fed = []
        self.finished = defaultdict(list)
        self.follow_ups = 0
        self.lock = threading.Lock()
        self.feeding = 2
        self.stopped = threading.Event()

    @staticmethod
    def job(feeder, lane):
        return job(feeder, lane=lane, key=b"%d" % lane)  # a row shows its key, but not its lane

    def feed(self, store, seed):
        chance = random.Random(seed)
        for _ in range(self.rounds):
            lanes = chance.choices(self.lanes, k=chance.choice([1, 3, 8]))
            stored = store.enqueue([self.job(b"%d" % seed, lane) for lane in lanes])
            self.fed += stored
            self.stopped.wait(chance.random() / 50)
        with self.lock:
            self.feeding -= 1

    def work(self, store, seed):
        chance = random.Random(seed)
        while not self.stopped.is_set():
            fed = not self.feeding
            self.check_heads(store)
            if claims := store.claim(APP, f"w{seed}", [Grant(QUEUE, NAME, 4, self.per_key)], 4):
                moves = self.outcomes(claims, chance)
                assert all(store.move(chance.sample(moves, len(moves))))
            elif fed and not store.tally(APP, LIVE):
                return
            else:
                self.stopped.wait(0.002)

    def outcomes(self, claims, chance):
        retried, moves = set(), []
        with self.lock:
            for held in claims:
                if held.lane in retried or chance.random() < 0.15:
                    retried.add(held.lane)
                    moves.append(to(State.ENQUEUED, held))
                    continue
                lanes = chance.sample(self.lanes, 2) if held.body and chance.random() < 0.3 else []
                moves.append(to(State.SUCCEEDED, held, then=tuple(self.job(None, lane) for lane in lanes)))
                self.follow_ups += len(lanes)
                self.finished[held.lane].append(held)
        return moves

    def check_heads(self, store):
        """Each lane that has a job has exactly one head, or one run in one worker's hands."""
        active = defaultdict(set)
        for found in rows(store, states=LIVE):
            heads = active[found.key]
            if found.state != State.WAITING:
                heads.add(found.fence if found.state == State.PROCESSING else -found.id)
        assert all(len(heads) == 1 for heads in active.values()), active

    def run(self, task, store, seed):
        try:
            task(store, seed)
        except BaseException:
            self.stopped.set()
            raise


@pytest.mark.parametrize("per_key", [1, 3])
def test_lanes_stay_in_order_and_none_sticks_under_crossing_traffic(backend, store, peer, per_key):
    traffic = Traffic(per_key, round(60 * backend.effort))
    tasks = [traffic.feed] * traffic.feeding + [traffic.work] * RACERS
    together(*[partial(traffic.run, task, peer(), seed) for seed, task in enumerate(tasks)])

    finished = [held.id for lane in traffic.finished.values() for held in lane]
    assert sorted(finished) == ids(rows(store))
    assert tally(store) == {(QUEUE, NAME, State.SUCCEEDED): len(traffic.fed) + traffic.follow_ups}
    for lane in traffic.finished.values():
        for feeder in (b"0", b"1"):
            order = [held.id for held in lane if held.body == feeder]
            assert order == sorted(order) != []
