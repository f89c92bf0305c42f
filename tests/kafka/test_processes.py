"""Real `nexjob` processes between Apache Kafka and each store that has a server.

NEXJOB_TEST_RECORDS=150000 sets the size for every store. Give at least 6,000.
"""

import os
from collections import defaultdict
from functools import cache
from itertools import groupby
from operator import sub

import pytest

from tests.kafka.harness import members, producer, spread, transact
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

RECORDS = {"postgres": 12_000, "mysql": 6000, "redis": 6000, "mongodb": 6000}
KEYS = 1000

SHOP = """
from nexjob_connectors.kafka import Kafka
from nexjob_core.errors import Conflict
from nexjob_triggers.kafka import KafkaTrigger

app = App("shop", heartbeat_interval=0.5, heartbeat_timeout=4)
events = app.connector("events", Kafka({servers!r}, session_timeout_ms=3000, heartbeat_interval_ms=300))

@app.job(retry=Retry(backoff=0))
async def record(body: str):
    while "RATIONED" in os.environ and os.path.getsize("notes") >= os.path.getsize("ration"):
        await asyncio.sleep(0.02)
    note(body)

# A latecomer has more room, since one that starts over its backlog does not join the group.
most = {max_backlog} * (2 if "WAIT_FOR" in os.environ else 1)
app.bind(KafkaTrigger(events, {topic!r}, group={group!r}), record, max_backlog=most)

if "WAIT_FOR" in os.environ:
    wait_for_file(os.environ["WAIT_FOR"])

if "FREEZE" in os.environ:
    enqueue = app.store.enqueue

    def freeze_with_a_batch_in_hand(jobs, puts=()):
        if jobs and os.environ.pop("FREEZE", None):
            Path("frozen").touch()
            signal.raise_signal(signal.SIGSTOP)
        try:
            return enqueue(jobs, puts)
        except Conflict:
            Path("refused").touch()
            raise

    app.store.enqueue = freeze_with_a_batch_in_hand
"""


def write_shop(project, kafka, topic, store_url, group, max_backlog=1_000_000):
    source = SHOP.format(servers=kafka.servers, topic=topic, group=group, max_backlog=max_backlog)
    return project.write(source, store_url)


def by_key(bodies):
    found = defaultdict(list)
    for body in bodies:
        found[body.partition("|")[0]].append(body)
    return found


@pytest.fixture(scope="module")
def java_topic(kafka):
    """For a store: a topic that Kafka's own producer has filled, and its bodies."""
    filled = cache(lambda records: fill_with_java(kafka, records))
    return lambda store: filled(int(os.environ.get("NEXJOB_TEST_RECORDS", RECORDS[store])))


def fill_with_java(kafka, records):
    topic = kafka.create_topic(partitions=6)
    keys = [f"customer-{n % KEYS}" for n in range(records)]
    bodies = [f"{key}|{n}| \"é€😀\",\t<a b='{n * 7919:x}'/>\\n " for n, key in enumerate(keys)]
    kafka.produce_with_java(topic, zip(keys, bodies, strict=True))
    assert sum(kafka.end_offsets(topic).values()) == records
    return topic, bodies


@pytest.mark.parametrize(
    "store", ["postgres", "mysql", "redis", pytest.param("mongodb", marks=pytest.mark.thorough)]
)
def test_records_from_the_java_producer_each_run_once_intact_and_in_key_order(
    kafka, java_topic, store, project, request
):
    topic, bodies = java_topic(store)
    group = f"steady-{store}"
    app = write_shop(project, kafka, topic, request.getfixturevalue(f"{store}_url"), group)

    project.run("run", "shop:app", "--drain", "--concurrency", 200, timeout=170)

    assert counts(app) == {"succeeded": len(bodies)}
    assert by_key(project.notes()) == by_key(bodies)
    assert kafka.group_lag(group, topic) == 0


@pytest.fixture(params=RECORDS)
def own_store(request):
    """A store's name, its server, which the test may crash, and its URL."""
    server = request.getfixturevalue(f"own_{request.param}")
    needs_database = request.param in ("mysql", "mongodb")
    return request.param, server, server.create_database() if needs_database else server.url


@pytest.mark.timeout(400)
@pytest.mark.thorough
def test_no_record_is_lost_stored_twice_or_reordered_by_crashes(kafka, java_topic, own_store, project):
    store, server, url = own_store
    topic, bodies = java_topic(store)
    records, group = len(bodies), f"shaken-{store}"
    # A small backlog keeps intake in step with the workers, so that every fault meets both at work.
    app = write_shop(project, kafka, topic, url, group, max_backlog=records // 30)
    # Jobs wait once the notes are as long as this file, so no run can end while a fault is being made ready.
    ration, notes = project.folder / "ration", project.folder / "notes"
    all_notes = sum(len(body.encode()) + 1 for body in bodies)
    project.environment["RATIONED"] = "yes"
    ration.touch()
    notes.touch()
    starts = {"trigger": ["trigger", "shop:app"], "worker": ["worker", "shop:app", "--concurrency", 200]}
    running = {role: project.start(*command) for role, command in starts.items()}
    # Started now and let in later, or a slow start could miss the run.
    second = project.start(*starts["trigger"], WAIT_FOR="join")

    def stored_and_run():
        found = counts(app)
        return sum(found.values()), found.get("succeeded", 0)

    def after_more_work():
        """Waits until both intake and the workers have got on, and checks that neither has finished."""
        before = stored_and_run()
        os.truncate(ration, notes.stat().st_size + all_notes // 8)
        wait_until(
            lambda: min(map(sub, stored_and_run(), before)) >= records // 20,
            timeout=120,
            what="more jobs to be stored and run",
            interval=0.05,
        )
        assert sum(counts(app).values()) < records

    def kill(role):
        running[role].crash()
        running[role] = project.start(*starts[role])

    after_more_work()
    kill("worker")
    after_more_work()
    kill("trigger")
    after_more_work()
    project.touch("join")
    wait_until(lambda: list(members(kafka, group).values()) == [3, 3], what="the second trigger to join")
    after_more_work()
    assert second.stop() == 0
    after_more_work()
    server.crash()
    server.start()
    app.close()
    after_more_work()
    kill("trigger")
    kill("worker")
    os.truncate(ration, 10 * all_notes)

    wait_for_counts(app, timeout=240, succeeded=records)
    wait_until(lambda: kafka.group_lag(group, topic) == 0, what="the group's lag to reach zero")
    assert [process.stop() for process in running.values()] == [0, 0]
    assert counts(app) == {"succeeded": records}
    without_repeats = {
        key: [body for body, _ in groupby(ran)] for key, ran in by_key(project.notes()).items()
    }
    assert without_repeats == by_key(bodies)


def test_a_frozen_trigger_s_late_write_is_refused_while_another_goes_on(kafka, postgres_url, project):
    topic = kafka.create_topic()
    bodies = spread(kafka.servers, topic, "before", 50)
    app = write_shop(project, kafka, topic, postgres_url, group=topic)
    frozen = project.start("trigger", "shop:app", FREEZE="once")
    wait_until((project.folder / "frozen").exists)

    other = project.start("run", "shop:app")
    wait_for_counts(app, succeeded=200)
    frozen.thaw()
    wait_until((project.folder / "refused").exists)
    bodies += spread(kafka.servers, topic, "after", 50)
    wait_until(lambda: kafka.group_lag(topic, topic) == 0)
    wait_for_counts(app, succeeded=400)

    assert (frozen.stop(), other.stop()) == (0, 0)
    assert sorted(project.notes()) == sorted(bodies)


def test_drain_ends_though_an_aborted_transaction_comes_last(kafka, postgres_url, project):
    topic = kafka.create_topic(cleanup_policy="compact")
    sender = producer(kafka.servers, **{"transactional.id": topic})
    sender.init_transactions(60)
    transact(sender, topic, ["a:kept", "b:kept"], commit=True)
    transact(sender, topic, ["a:aborted", "c:aborted"], commit=False)
    write_shop(project, kafka, topic, postgres_url, group=topic)

    project.run("run", "shop:app", "--drain")

    assert sorted(project.notes()) == ["a:kept", "b:kept"]
    assert kafka.group_lag(topic, topic) == 0
