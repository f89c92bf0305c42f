"""A value arrives as it was given, or is refused."""

import dataclasses
import enum
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import Field, SecretStr

from nexjob_connectors.kafka import Kafka
from nexjob_core import App, BadArguments, BadMessage, Batch, Idempotency, Retry, current_job
from nexjob_core.testing import Harness
from nexjob_triggers.kafka import KafkaTrigger
from tests.support import counts, details, wait_for_counts

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
ZONES = list(map(ZoneInfo, ["America/New_York", "Europe/Dublin", "Australia/Lord_Howe", "Asia/Kathmandu"]))


class Colour(str, enum.Enum):  # noqa: UP042 (its str() is not its value)
    RED = "red"


@pydantic.dataclasses.dataclass
class Line:
    cents: Annotated[int, Field(gt=0)]
    note: str | None = Field(None, alias="lineNote")


@dataclasses.dataclass
class Basket:
    lines: list[Line]


class Login(pydantic.BaseModel):
    password: SecretStr


class Reading(pydantic.BaseModel):
    value: float | None
    at: datetime


class Point(msgspec.Struct):
    x: float
    label: bytes


@dataclasses.dataclass
class PageRequest:
    at: datetime
    weights: dict[str, float | None]


class Shop:
    """One job, which takes `annotation`, is bound to a topic and keeps what it is given."""

    def __init__(self, annotation):
        self.app, self.seen = App("shop"), []

        def job(value):
            self.seen.append(value)

        job.__annotations__ = {"value": annotation}
        self.job, self.events = self.app.job(job), self.app.connector("events", Kafka("localhost:9092"))
        self.topic = self.events.topic("out")

    def bound(self):
        self.app.bind(KafkaTrigger(self.events, "in"), self.job)
        return self


floats = st.floats()
moments = st.datetimes(
    datetime(2027, 1, 1), datetime(2028, 1, 1), timezones=st.none() | st.sampled_from(ZONES)
)
near_a_change = st.builds(
    lambda start, minutes, zone: (start + timedelta(minutes=minutes)).astimezone(zone),
    st.sampled_from([datetime(2027, 11, 7, 5, tzinfo=UTC), datetime(2027, 10, 31, tzinfo=UTC)]),
    st.integers(0, 120),
    st.sampled_from(ZONES[:2]),
)
moments |= near_a_change
LEAVES = [
    (int, st.integers()),
    (float, floats),
    (float | None, st.none() | floats),
    (str, st.text()),
    (bytes, st.binary()),
    (bool, st.booleans()),
    (Decimal, st.decimals(allow_nan=False)),
    (UUID, st.uuids()),
    (date, st.dates()),
    (time, st.times()),
    (timedelta, st.timedeltas()),
    (datetime, moments),
    (frozenset[datetime], st.frozensets(moments, max_size=1)),
    (Colour, st.sampled_from(Colour)),
    (Point, st.builds(Point, floats, st.binary())),
    (PageRequest, st.builds(PageRequest, moments, st.dictionaries(st.text(), st.none() | floats))),
    (Reading, st.builds(Reading, value=st.none() | floats, at=moments)),
    (Line, st.builds(lambda cents, note: Line(cents, lineNote=note), st.integers(1), st.none() | st.text())),
    (Login, st.builds(Login, password=st.text(min_size=1))),
]


def nested(kinds):
    return st.one_of(
        kinds.map(lambda kind: (list[kind[0]], st.lists(kind[1], max_size=3))),
        kinds.map(lambda kind: (dict[str, kind[0]], st.dictionaries(st.text(), kind[1], max_size=3))),
        kinds.map(lambda kind: (tuple[kind[0], int], st.tuples(kind[1], st.integers()))),
    )


annotated_values = st.recursive(st.sampled_from(LEAVES), nested, max_leaves=3).flatmap(
    lambda kind: st.tuples(st.just(kind[0]), kind[1])
)


def spelt(value):
    """Equal for equal values. Python's == is not, for a time in the hour when the clocks change."""
    if isinstance(value, dict):
        return {name: spelt(item) for name, item in value.items()}
    if isinstance(value, list | tuple | frozenset):
        return type(value), [spelt(item) for item in value]
    if isinstance(value, Point | PageRequest | Reading | Line | Login):
        return type(value), [spelt(getattr(value, name)) for name in type(value).__annotations__]
    return type(value), value.isoformat() if isinstance(value, datetime) else value


def json_cannot_hold(value):
    text = repr(spelt(value))
    return any(word in text for word in ("'float'>, nan", "'float'>, inf", "'float'>, -inf", "SecretStr'>"))


@SEEDED
@given(annotated_values)
def test_an_argument_arrives_equal_unless_json_cannot_hold_it(annotated):
    annotation, value = annotated
    shop = Shop(annotation)
    with Harness(shop.app) as harness:
        if json_cannot_hold(value):
            with pytest.raises(BadArguments):
                shop.job.enqueue(value)
        else:
            shop.job.enqueue(value)
            harness.drain()
            assert spelt(*shop.seen) == spelt(value)


@SEEDED
@given(annotated_values)
def test_a_published_value_reaches_the_next_job_equal_unless_json_cannot_hold_it(annotated):
    annotation, value = annotated
    shop = Shop(list[annotation]).bound()
    with Harness(shop.app) as harness:
        if json_cannot_hold(value):
            with pytest.raises(BadArguments):
                shop.app.publish(shop.topic, [value])
        else:
            shop.app.publish(shop.topic, [value])
            harness.send("in", harness.published()[0].body)
            harness.drain()
            assert spelt(*shop.seen) == spelt([value])


@SEEDED
@given(annotated_values)
def test_with_no_annotation_an_argument_arrives_equal_or_is_refused(annotated):
    shop, (_, value) = Shop(Any), annotated
    try:
        body = shop.job.prepare(value).job.body
    except BadArguments:
        return

    def with_lists(item):
        return list(map(with_lists, item)) if isinstance(item, list | tuple) else item

    received = shop.job.signature.decode(body)[0][0]
    assert json.dumps(received) == json.dumps(with_lists(value))


@pytest.mark.parametrize("zone", ZONES, ids=str)
def test_every_half_hour_of_a_year_is_accepted(zone):
    start = datetime(2027, 1, 1, tzinfo=UTC)
    year = [(start + timedelta(minutes=30 * n)).astimezone(zone) for n in range(365 * 48)]
    job = Shop(list[datetime]).job

    ((received,), _) = job.signature.decode(job.prepare(year).job.body)
    assert [each.isoformat() for each in received] == [each.isoformat() for each in year]


@pytest.mark.parametrize(
    ("annotation", "good", "received", "bad"),
    [
        (Line, {"cents": 5, "lineNote": "x"}, Line(5, lineNote="x"), {"cents": -5}),
        (
            Basket,
            {"lines": [{"cents": 5, "lineNote": "x"}]},
            Basket([Line(5, lineNote="x")]),
            {"lines": [{"cents": 0}]},
        ),
        (list[pydantic.PositiveInt], [1], [1], [-5]),
        (Login | Reading, {"password": "x"}, Login(password="x"), {}),
    ],
)
def test_a_message_is_validated_as_pydantic_would(annotation, good, received, bad):
    shop = Shop(annotation).bound()
    with Harness(shop.app) as harness:
        harness.send("in", good)
        harness.send("in", bad)
        harness.drain(tolerate=BadMessage)

    assert (shop.seen, len(harness.errors)) == ([received], 1)
    assert "-5" not in str(harness.errors[0])


def test_an_argument_meets_its_pydantic_constraints():
    changed = Line(5)
    changed.cents = -5
    for annotation, value in [(Line, changed), (pydantic.PositiveInt, -5)]:
        with pytest.raises(BadArguments, match="greater than 0"):
            Shop(annotation).job.prepare(value)

    digest = Shop(Annotated[bytes, Field(max_length=16)]).job
    assert digest.signature.decode(digest.prepare(b"x" * 16).job.body) == ((b"x" * 16,), {})
    with pytest.raises(BadArguments, match="at most 16 bytes"):
        digest.prepare(b"x" * 17)

    job, url = Shop(pydantic.HttpUrl).job, pydantic.HttpUrl("https://example.com/a")
    assert job.signature.decode(job.prepare(url).job.body) == ((url,), {})


@pytest.mark.parametrize(
    "parts",
    [
        {"key": SecretStr("k")},
        {"key": object()},
        {"headers": {"h": SecretStr("h")}},
        {"headers": {"h": float("nan")}},
        {"headers": {"h": object()}},
    ],
)
def test_a_key_or_a_header_that_would_change_is_refused(parts):
    shop = Shop(str)
    with pytest.raises(BadArguments):
        shop.app.publication(shop.topic, "body", **parts)


def test_a_key_and_a_header_go_as_their_values():
    shop = Shop(str)
    with Harness(shop.app) as harness:
        for key in (Colour.RED, bytearray(b"red")):
            shop.app.publish(shop.topic, "body", key=key, headers={"colour": Colour.RED})
        assert [(it.key, it.header("colour")) for it in harness.published()] == [(b"red", "red")] * 2


@pytest.mark.parametrize("value", [float("nan"), {1: "a"}, date(2027, 1, 1), b"bytes"], ids=repr)
def test_a_checkpoint_that_would_come_back_changed_is_refused(value):
    app = App("shop")
    job = app.job(name="job")(lambda: setattr(current_job(), "checkpoint", value))
    with Harness(app) as harness:
        job.enqueue()
        with pytest.raises(BadArguments, match="plain JSON value"):
            harness.drain()


@pytest.mark.every_store
@pytest.mark.parametrize("batch", [None, Batch()])
def test_a_follow_up_under_its_own_jobs_idempotency_key_is_refused(app, batch):
    def declare(name, **options):
        @app.job(name=name, batch=batch, retry=Retry(1), **options)
        def poll(keys: list[str]):
            if keys:
                poll.using(idempotency_key=keys[0]).enqueue_on_success([])

        return poll

    kept, freed = declare("kept"), declare("freed", idempotency=Idempotency(keep=0))
    with app.running():
        own = kept.using(idempotency_key="a").enqueue(["a"])
        assert own.wait() == "failed"
        kept.using(idempotency_key="b").enqueue(["c"])
        freed.using(idempotency_key="a").enqueue(["a"])
        wait_for_counts(app, failed=1, succeeded=4)
    assert "idempotency key of job" in details(app, own.id).attempts[0].error.message


@pytest.mark.one_store
def test_lines_are_sent_however_they_end_and_another_encoding_is_named(project, store_url):
    source = """
        from nexjob_connectors.kafka import Kafka
        from nexjob_triggers.kafka import KafkaTrigger
        app = App("shop")
        events = app.connector("events", Kafka("localhost:9092"))
        job = app.job(name="job")(lambda body: note(body))
        app.bind(KafkaTrigger(events, "narrow"), job)
        app.bind(KafkaTrigger(events, "wide"), job, encoding="utf-16")
    """
    app, file = project.write(source, store_url), project.folder / "lines"
    for encoding in ("utf-16", "utf-16-le"):
        file.write_bytes("a\r\nb\r\nc\r\n".encode(encoding))
        assert (
            "is not utf-8 text" in project.run("send", "shop:app", "narrow", file, "--lines", status=1).stderr
        )
    assert counts(app) == {}

    for binding, saved in [
        ("narrow", "\ufeffa\ré\r\nc".encode()),
        ("wide", "a\r\né\r\nc\r\n".encode("utf-16")),
    ]:
        file.write_bytes(saved)
        project.run("send", "shop:app", binding, file, "--lines")
        project.run("worker", "shop:app", "--drain", "--concurrency=1")
    assert project.notes() == ["a", "é", "c"] * 2


def test_what_a_model_keeps_out_of_its_json_is_no_obstacle():
    class Part(pydantic.BaseModel):
        note: str | None = None
        whole: Any = Field(None, exclude=True)
        _made: object = pydantic.PrivateAttr(default_factory=object)

    assert Shop(Part).job.prepare(Part()).job.body.endswith(b'{"note":null}}')
    looped = Part()
    looped.whole = [looped]
    events = (app := App("shop")).connector("events", Kafka("localhost:9092"))
    assert app.publication(events.topic("parts"), looped).job.body == b'{"note":null}'
