import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import msgspec
import pydantic
import pytest

from nexjob_core import BadArguments, ConfigError, State
from nexjob_core.messages.encoding import LARGEST_CALL
from tests.support import all_jobs, counts, details, wait_for_counts


@dataclass
class Line:
    sku: str
    price: Decimal


class Order(msgspec.Struct):
    lines: list[Line]


class Customer(pydantic.BaseModel, strict=True):
    name: str = pydantic.Field(alias="fullName")
    born: date


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass(eq=False)
class Loose:
    extra: dict


class Size(enum.Enum):
    LARGE = "L"


ADA = Customer(fullName="Ada", born=date(1815, 12, 10))


@pytest.fixture
def app(make_app):
    return make_app("memory://")


def annotated(app, annotation, seen):
    def job(value):
        seen.append(value)

    if annotation is not ...:
        job.__annotations__["value"] = annotation
    return app.job(job)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, 'nul \0 and "quotes" é'),
        (bytes, b"\xc3\x28"),
        (int, 2**70),
        (float | None, None),
        (datetime, datetime(2030, 1, 2, 3, 4, tzinfo=timezone(timedelta(hours=2)))),
        (UUID, UUID(int=7)),
        (Size, Size.LARGE),
        (set[int], {1, 2}),
        (dict[int, date], {1: date(2030, 1, 1)}),
        (Order, Order([Line("a", Decimal("1.10"))])),
        (Customer, ADA),
        (list[Customer], [ADA]),
        (..., {"a": [1, 2.5, None, True]}),
    ],
)
def test_an_argument_arrives_as_it_was_given(app, annotation, value):
    seen = []
    job = annotated(app, annotation, seen)
    with app.running():
        assert job.enqueue(value).wait() is State.SUCCEEDED
    assert seen == [value]
    assert type(seen[0]) is type(value)


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (int, "17", "Expected `int`, got `str`"),
        (Order, {"lines": 3}, "Expected `array`"),
        (str, object(), "object cannot be stored"),
        (str, "\ud800", "surrogate"),
        (float | None, float("nan"), "JSON has no nan"),
        (..., datetime.now(UTC), "datetime would arrive as str"),
        (..., Line("a", Decimal(1)), "Line would arrive as dict"),
        (dict, {"at": [b"x"]}, "bytes would arrive as str"),
        (Login, Login(password="x"), "SecretStr would become asterisks"),
        (Loose, Loose({"at": date(2030, 1, 1)}), "date would arrive as str"),
        (dict, {1: 2}, "int would arrive as str"),
    ],
)
def test_an_argument_that_would_not_arrive_whole_is_refused_at_the_call(app, annotation, value, cause):
    with pytest.raises(BadArguments, match=f"The argument value does not fit job: .*{cause}"):
        annotated(app, annotation, []).enqueue(value)
    assert counts(app) == {}


def test_a_call_must_fit_the_signature(app):
    charge = app.job(name="charge")(lambda order, cents: None)
    with pytest.raises(BadArguments, match=r"charge\(order, cents\): missing .* 'cents'"):
        charge.enqueue(17)
    with pytest.raises(BadArguments, match="'cent'"):
        charge.enqueue(17, 1, cent=1)


def test_a_call_over_the_limit_is_refused(app):
    with pytest.raises(BadArguments, match="over 128 MiB"):
        annotated(app, str, []).enqueue("x" * LARGEST_CALL)


def test_every_kind_of_parameter_is_stored_by_name(app):
    seen = []

    @app.job
    def job(a: int, /, b: int = 2, *rest: date, self: int = 4, **more: Size):
        seen.append((a, b, rest, self, more))

    with app.running():
        handle = job.enqueue(1, 5, date(2030, 1, 1), self=6, size=Size.LARGE)
        handle.wait()
        job.enqueue(1).wait()
    assert seen == [(1, 5, (date(2030, 1, 1),), 6, {"size": Size.LARGE}), (1, 2, (), 4, {})]
    assert details(app, handle.id).body == b'{"a":1,"b":5,"rest":["2030-01-01"],"self":6,"more":{"size":"L"}}'


def test_using_sets_options_and_leaves_the_job_as_it_was(app):
    job, noon = app.job(name="job")(lambda: None), datetime(2100, 1, 1, 12, tzinfo=UTC)
    job.using(queue="q", priority=3).using(run_at=noon, tags=["a", "b"], order_key=17).enqueue()
    job.enqueue()
    first, second = all_jobs(app)
    assert (first.queue, first.priority, first.run_at) == ("q", 3, noon.timestamp())
    assert (first.tags, first.key, first.state) == (("a", "b"), b"17", State.SCHEDULED)
    assert (second.queue, second.priority, second.tags, second.key) == ("shop.default", 0, (), None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dealy": 1}, "Did you mean 'delay'"),
        ({"delay": -1}, "delay must be"),
        ({"run_at": datetime(2030, 1, 1)}, "time zone"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"queue": "a\0"}, "printable"),
        ({"priority": 1.5}, "whole number"),
    ],
)
def test_a_bad_option_is_refused(app, options, cause):
    with pytest.raises(ConfigError, match=cause):
        app.job(name="job")(lambda: None).using(**options)


@pytest.mark.mysql_too
def test_enqueue_many_stores_a_long_stream_in_order(make_app, store_url):
    app = make_app(store_url)
    job = app.job(name="job")(lambda n: None)
    handles = app.enqueue_many(job.prepare(n) for n in range(12_000))
    wait_for_counts(app, enqueued=12_000)
    assert [handle.id for handle in handles] == [job.id for job in all_jobs(app)]
    assert details(app, handles[-1].id).body == b'{"n":11999}'
    with pytest.raises(BadArguments, match="prepare"):
        app.enqueue_many([job])


def test_waiting_for_a_job_that_nobody_runs_times_out(app):
    with pytest.raises(TimeoutError, match="still enqueued"):
        app.job(name="job")(lambda: None).enqueue().wait(0.01)
