"""What a job is given."""

from datetime import UTC, datetime

from nexjob_connectors.kafka import Kafka
from nexjob_core import App, State
from nexjob_core.intake.writer import BATCH_BYTES, BATCH_COUNT
from nexjob_core.store import Where
from nexjob_triggers.kafka import KafkaTrigger
from nexjob_triggers.kafka.source import FIRST_BATCH
from tests.kafka.harness import Gate, members, numbered, send, spread
from tests.kafka.raw_record import send_with_header_name
from tests.servers.waiting import wait_until


def test_a_text_job_gets_each_body_verbatim(kafka, store_url):
    topic = kafka.create_topic()
    bodies = ['"hello"', "cGFy", '<a b="1">\n <c/></a>', "a,b\r\n1,2\r\n", "", " padded ", "\ufeffé\0"]
    send(kafka.servers, topic, [body.encode() for body in bodies], key="one")
    app, received = App("shop", store=store_url), []

    @app.job
    def record(body: str):
        received.append(body)

    app.bind(KafkaTrigger(app.connector("events", Kafka(kafka.servers)), topic), record)
    with app.running():
        wait_until(lambda: len(received) >= len(bodies))
    default_group = f"shop.{app.store.info().id}"
    app.close()

    assert received == bodies
    assert kafka.group_lag(default_group, topic) == 0


def test_a_null_body_and_binary_headers_reach_the_job_unchanged(kafka, make_shop, store_url):
    topic = kafka.create_topic()
    headers = [("b", b"\xc3\x28"), ("a", None), ("b", b""), ("é", b"\0")]
    record = {"value": None, "key": b"\xff\0", "headers": headers, "timestamp": 1_700_000_000_123}
    send(kafka.servers, topic, [record, {"value": b"", "key": b""}, {"value": b"\x80"}], partition=2)
    shop = make_shop(topic, store=store_url)

    shop.drain()

    null, empty, keyless = sorted(shop.messages, key=lambda message: message.offset)
    assert (null.body, null.key, list(null.headers)) == (None, b"\xff\0", headers)
    assert null.timestamp == datetime(2023, 11, 14, 22, 13, 20, 123_000, UTC)
    assert (null.source, null.coordinates) == (topic, {"topic": topic, "partition": 2, "offset": 0})
    assert (empty.body, empty.key, list(empty.headers)) == (b"", b"", [])
    assert (keyless.body, keyless.key) == (b"\x80", None)


def test_two_records_with_one_key_and_body_are_two_jobs(kafka, make_shop):
    topic = kafka.create_topic()
    send(kafka.servers, topic, ["same", "same"], key="key")
    shop = make_shop(topic)

    shop.drain()

    assert shop.bodies == ["same", "same"]


def test_a_header_name_that_is_not_utf8_fails_only_its_own_job(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    # Enough records come first for the interpreter to have specialised the reading loop.
    before = send(kafka.servers, topic, numbered("before", 200), headers=[("fine", b"1")])
    send_with_header_name(kafka, topic, b"odd", name=b"\xc3\x28")
    send_with_header_name(kafka, topic, b"after", name=b"fine")
    shop = make_shop(topic)

    shop.drain()

    assert sorted(shop.bodies) == sorted([*before, "after"])
    [failed] = shop.app.store.find(Where(app="shop", states=(State.FAILED,)), limit=10)
    [details] = shop.app.store.details("shop", [failed.id])
    assert details.body == b"odd"
    assert "header names is not UTF-8" in details.attempts[0].error.message


def test_batches_are_bounded_in_count_and_bytes(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    large = 500_000
    small = numbered("small", BATCH_COUNT * 4)
    bodies = send(kafka.servers, topic, small + [c * large for c in "abcdefghijklmnopqrst"])
    shop, batches = make_shop(topic, client={"max_partition_fetch_bytes": 16 << 20}), []
    enqueue = shop.app.store.enqueue
    shop.app.store.enqueue = lambda jobs, puts=(): batches.append(jobs) or enqueue(jobs, puts)

    shop.drain()

    assert sorted(shop.bodies) == sorted(bodies)
    assert len(next(filter(None, batches))) <= FIRST_BATCH
    assert max(map(len, batches)) == BATCH_COUNT
    assert BATCH_BYTES <= max(sum(len(job.body) for job in jobs) for jobs in batches) < BATCH_BYTES + large


def test_one_trigger_reads_several_topics(kafka, make_shop, protocol):
    topics = [kafka.create_topic(), kafka.create_topic()]
    sent = [(topic, body) for topic in topics for body in spread(kafka.servers, topic, "r", 5)]
    shop = make_shop(topics, client=protocol)

    shop.drain()

    assert sorted((message.source, message.body.decode()) for message in shop.messages) == sorted(sent)
    assert [kafka.group_lag(shop.group, topic) for topic in topics] == [0, 0]


def test_two_bindings_can_share_a_group_and_a_static_member_id(kafka, make_shop):
    topics = [kafka.create_topic(), kafka.create_topic()]
    client = {"group_instance_id": "pod-0", "heartbeat_interval_ms": 200}
    shops = [make_shop(topic, client=client, group=topics[0]) for topic in topics]
    for shop, topic in zip(shops, topics, strict=True):
        send(kafka.servers, topic, [topic])
        shop.start()

    wait_until(lambda: list(members(kafka, topics[0]).values()) == [4, 4])

    wait_until(lambda: sorted(shops[0].bodies + shops[1].bodies) == sorted(topics))


def test_explicit_partitions_are_the_only_ones_read(kafka, make_shop, protocol):
    topic = kafka.create_topic()
    spread(kafka.servers, topic, "r", 2)
    shop = make_shop(topic, partitions=[1, 3], client=protocol)

    shop.drain()

    assert sorted(shop.bodies) == ["r-1-0", "r-1-1", "r-3-0", "r-3-1"]
    assert kafka.committed_offsets(shop.group, topic) == {1: 2, 3: 2}


def test_a_full_backlog_pauses_intake_and_shows_the_lag(kafka, make_shop):
    topic = kafka.create_topic(partitions=1)
    bodies = send(kafka.servers, topic, numbered("first", 100), key="key")
    shop = make_shop(topic, binding={"max_backlog": 30})
    shop.may_run.clear()

    with shop:
        wait_until(lambda: (shop.intake.state.phase, shop.intake.state.lag) == ("paused", 70))
        bodies += send(kafka.servers, topic, numbered("second", 20), key="key")
        wait_until(lambda: shop.intake.state.lag == 90, what="the lag to grow while paused")
        assert (shop.count(), shop.intake.state.caught_up) == (30, False)
        assert kafka.committed_offsets(shop.group, topic) == {0: 30}
        shop.may_run.set()
        shop.settle(len(bodies))

    assert shop.bodies == bodies


def test_a_long_pause_lets_go_of_the_buffer_and_loses_nothing(kafka, make_shop, monkeypatch):
    monkeypatch.setattr("nexjob_triggers.kafka.source.SHORT_PAUSE", 0)
    topic = kafka.create_topic(partitions=1)
    bodies = send(kafka.servers, topic, numbered("r", 1500))
    shop = make_shop(topic)
    gate = Gate(shop, outage=True)

    with shop:
        gate.reached()
        wait_until(lambda: shop.intake._source._reader is None, what="the reader to close")
        gate.open()
        shop.settle(len(bodies))

    assert sorted(shop.bodies) == sorted(bodies)
