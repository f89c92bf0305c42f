import gzip
import socket
import traceback
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal, NewType, Optional
from uuid import UUID

import pydantic
import pytest
from google.protobuf.descriptor_pb2 import UninterpretedOption
from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message as AnyProtobuf
from google.protobuf.timestamp_pb2 import Timestamp
from hypothesis import given, settings
from hypothesis import strategies as st

from nexjob_core import BadArguments, BadMessage, Message
from nexjob_core.messages.decoding import view_for
from nexjob_core.messages.encoding import body_bytes
from nexjob_core.messages.envelope import Envelope, decode_envelope, encode_envelope, tagged


@dataclass
class Order:
    id: int


class Customer(pydantic.BaseModel):
    name: str


class Paid(pydantic.BaseModel):
    type: Literal["paid"]
    at: datetime


class Refunded(pydantic.BaseModel):
    type: Literal["refunded"]
    cents: int


Event = Annotated[Paid | Refunded, pydantic.Field(discriminator="type")]
TaggedEvent = Annotated[
    Annotated[Paid, pydantic.Tag("paid")] | Annotated[Refunded, pydantic.Tag("refunded")],
    pydantic.Discriminator(lambda fields: fields.get("type")),
]
EVENTS = [Paid | Refunded, Event, TaggedEvent, Paid | Order | Refunded]


def view(annotation, body, encoding="utf-8", decode=None):
    return view_for(annotation, decode)(body, b"key", Envelope("orders", encoding, 0.0, {"offset": 7}))


@pytest.mark.parametrize("annotation", [str, Any, str | None, Annotated[str, "doc"], NewType("Xml", str)])
@pytest.mark.parametrize("text", ['"hello"', "cGFy", "\ufeff <a/> ", "a,b\r\n1,2\r\n", "", "\0"])
def test_text_is_verbatim(annotation, text):
    assert view(annotation, text.encode()) == text


@pytest.mark.parametrize(
    ("annotation", "body", "value"),
    [
        (bytes, b"\xc3\x28", b"\xc3\x28"),
        (Optional[bytes], None, None),  # noqa: UP045
        (bytearray, b'"cGFy"', bytearray(b'"cGFy"')),
        (Any, None, None),
        (Order | None, None, None),
        (Order, b'{"id": 1, "more": 2}', Order(1)),
        (Order, b'\xef\xbb\xbf{"id": 1}\r\n', Order(1)),
        (list[Order], b'[{"id": 1}]', [Order(1)]),
        (dict, b'{"a": [1]}', {"a": [1]}),
        (Customer, b'{"name": "Ada"}', Customer(name="Ada")),
        (Timestamp, b"\x08\x07", Timestamp(seconds=7)),
        (Timestamp | None, b"", Timestamp()),
        (Timestamp | None, None, None),
    ],
)
def test_the_annotation_picks_the_view(annotation, body, value):
    assert view(annotation, body) == value


def test_the_bindings_encoding_applies_to_text_and_json():
    assert view(str, "é".encode("latin-1"), "latin-1") == "é"
    assert view(dict, '{"é": 1}'.encode("utf-16"), "utf-16") == {"é": 1}


@pytest.mark.parametrize(
    ("annotation", "body", "cure"),
    [
        (str, b"\xc3\x28", "as bytes, or bind with the right encoding"),
        (str, None, "tombstones='skip'"),
        (Order, b'{"id": "x"}', r"fits Order: Expected `int`, got `str` - at `\$.id`"),
        (Order, b"<order/>", "annotate the parameter as str"),
        (Customer, b"{}", "name"),
        (list, b"[" * 100_000, "not JSON that fits"),
        (Paid | Refunded, b'{"type": "paid"}', "fits Paid or Refunded: Paid.at: Field required"),
        (Event, b'{"type": "lost"}', "'lost' found using 'type' does not match .* 'paid', 'refunded'"),
        (Event, b"[" * 100_000, "not JSON that fits"),
        (Event, None, "tombstones='skip'"),
        (TaggedEvent, b"{}", "Unable to extract tag"),
        (Timestamp, b'{"seconds": 7}', "not a google.protobuf.Timestamp"),
        (Timestamp, b"\x0b" * 100_000, "not a google.protobuf.Timestamp"),
        (Timestamp, b"\0\0\0\0\1\0\x08\x07", "schema_registry=True"),
        (Timestamp, None, "tombstones='skip'"),
        (Timestamp | Duration, b"\x08\x07", "does not name its type"),
        (UninterpretedOption.NamePart, b"\x0a\x01a", "requires is_extension"),
    ],
    ids=range(17),
)
def test_a_body_that_does_not_fit_names_the_cause_and_the_cure(annotation, body, cure):
    with pytest.raises(BadMessage, match=cure):
        view(annotation, body)


def test_a_models_complaint_does_not_quote_the_body():
    with pytest.raises(BadMessage, match="name: Field required") as refused:
        view(Customer, b'{"card": "4111"}')
    assert "4111" not in str(refused.value)


@pytest.mark.parametrize("union", EVENTS)
def test_a_union_of_models_gives_the_one_that_fits(union):
    paid, refunded = b'{"type": "paid", "at": "2030-01-31T00:00:00Z"}', b'{"type": "refunded", "cents": 5}'
    events = [Paid(type="paid", at=datetime(2030, 1, 31, tzinfo=UTC)), Refunded(type="refunded", cents=5)]

    assert [view(union, paid), view(union, refunded)] == events
    assert [view(union | None, body) for body in (paid, refunded, None)] == [*events, None]
    assert view(list[union], b"[%b, %b]" % (paid, refunded)) == events


@pytest.mark.parametrize(
    ("annotation", "decode", "body", "value"),
    [
        (complex, lambda body: complex(*body), b"\1\2", 1 + 2j),
        (complex | None, complex, None, None),
        (Any, gzip.decompress, gzip.compress(b"\xff", mtime=0), b"\xff"),
        (str, gzip.decompress, gzip.compress(b"text", mtime=0), "text"),
        (Order, gzip.decompress, gzip.compress(b'{"id": 1}', mtime=0), Order(1)),
        (Any, Timestamp, b"\x08\x07", Timestamp(seconds=7)),
        (Any, Timestamp.FromString, b"\x08\x07", Timestamp(seconds=7)),
    ],
    ids=range(7),
)
def test_decode_makes_the_value_and_bytes_that_it_returns_are_read_by_the_annotation(
    annotation, decode, body, value
):
    assert view(annotation, body, decode=decode) == value


def test_decode_leaves_a_message_as_it_was_sent():
    assert view(Message, b"7", decode=int).body == b"7"


def test_a_model_as_decode_does_not_quote_the_body():
    with pytest.raises(BadMessage, match="name: Field required") as refused:
        view(Customer, b'{"card": "4111"}', decode=Customer.model_validate_json)
    assert "input_value" not in "".join(traceback.format_exception(refused.value))


def test_a_protobuf_message_is_published_as_its_bytes_if_it_is_complete():
    assert [body_bytes(Timestamp(seconds=7)), body_bytes(Timestamp())] == [b"\x08\x07", b""]
    with pytest.raises(BadArguments, match="requires is_extension"):
        body_bytes(UninterpretedOption.NamePart(name_part="a"))


@pytest.mark.parametrize(
    "annotation",
    [socket.socket, list[socket.socket], str | bytes, Timestamp | Order, list[Timestamp], AnyProtobuf],
)
def test_a_type_that_no_body_could_fit_is_refused(annotation):
    with pytest.raises(TypeError):
        view_for(annotation)


def test_a_message_has_its_coordinates_as_attributes():
    message = view(Message, None)
    assert message == Message(None, b"key", (), "orders", datetime.fromtimestamp(0, UTC), {"offset": 7})
    assert message.offset == 7
    assert not hasattr(message, "ofset")


def test_header_gives_the_last_of_a_repeated_name():
    message = Message(b"", headers=[("a", b"1"), ("a", b"2")])
    assert (message.header("a"), message.header("b", "none")) == (b"2", "none")


def test_a_timestamp_that_no_calendar_holds_is_none():
    assert Envelope("s", "utf-8", 1.7e15, {}).message(b"", None).timestamp is None


any_text = st.text(st.characters(exclude_categories=()))
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**130), 2**130),
    st.floats(allow_nan=False),
    any_text,
    st.binary(),
    st.datetimes(timezones=st.sampled_from([None, UTC])).map(lambda moment: moment.replace(fold=0)),
    st.sampled_from([Decimal("1.10"), UUID(int=7)]),
)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(any_text, inner), max_leaves=5)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(any_text, values), max_size=4))
def test_headers_are_stored_with_their_order_repeats_and_types(headers):
    sealed = encode_envelope(
        Envelope("s", "utf-8", None, {}, [(tagged(name), tagged(value)) for name, value in headers])
    )
    assert repr(decode_envelope(sealed).message(None, None).headers) == repr(tuple(headers))
