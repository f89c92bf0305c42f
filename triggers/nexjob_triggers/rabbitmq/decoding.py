"""Reads a delivery's AMQP 0-9-1 frames, whatever its sender put in them.

The client's own decoder ends the connection at a routing key, property or header name that is not UTF-8, or
at a timestamp in microseconds. Such a message would come back each time, and stop its queue for good.
"""

import struct
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from nexjob_core.brokers import Delivery
from nexjob_core.support.text import text_or_bytes

DEEPEST = 32
"""A list or table that is nested deeper is left as its bytes."""

_PROPERTIES = [
    (0x8000 >> place, name)
    for place, name in enumerate(
        (
            *("content_type", "content_encoding", "headers", "delivery_mode", "priority", "correlation_id"),
            *("reply_to", "expiration", "message_id", "timestamp", "type", "user_id", "app_id"),
        )
    )
]
_COMMON_NAMES = {
    "content_type": "content_type",
    "content_encoding": "content_encoding",
    "type": "subject",
    "correlation_id": "correlation_id",
    "reply_to": "reply_to",
    "message_id": "message_id",
}
"""The fields of Properties, by their names in AMQP."""
_NUMBERS = {
    ord(kind): struct.Struct(f">{code}") for kind, code in zip("tbBsuIilLfdT", "?bBhHiIqqfdQ", strict=True)
}


def read_delivery(queue: str, method: bytes, header: bytes, body: bytes) -> tuple[int, Delivery]:
    """The delivery tag and the message, from the payloads of its frames."""
    at = 5 + method[4]  # past the method's id and the consumer's tag
    tag, redelivered = struct.unpack_from(">Q?", method, at)
    exchange, at = _short(method, at + 9)
    routing_key, _ = _short(method, at)
    coordinates = {
        "exchange": text_or_bytes(exchange),
        "routing_key": text_or_bytes(routing_key),
        "redelivered": redelivered,
    }
    delivery = Delivery(queue, body, None, (), None, coordinates)
    try:
        _read_properties(header, delivery)
    except (struct.error, LookupError, ValueError):
        delivery.unreadable = "Its AMQP properties are malformed. Its body is kept. Fix the publisher."
    return tag, delivery


def _read_properties(header: bytes, delivery: Delivery) -> None:
    flags, at, coordinates = int.from_bytes(header[12:14]), 14, delivery.coordinates
    properties: dict[str, Any] = {}
    for flag, name in _PROPERTIES:
        if not flags & flag:
            continue
        if name == "headers":
            table, at = _long(header, at)
            delivery.headers = _table(table, 0)
        elif name in ("delivery_mode", "priority"):
            coordinates[name], at = header[at], at + 1
        elif name == "timestamp":
            coordinates[name], at = int.from_bytes(header[at : at + 8]), at + 8
            delivery.timestamp = float(coordinates[name])
        else:
            value, at = _short(header, at)
            coordinates[name] = text = text_or_bytes(value)
            if name == "expiration":
                properties["time_to_live"] = int(value) / 1000  # the broker takes only a whole number
            elif name in _COMMON_NAMES:
                properties[_COMMON_NAMES[name]] = text
    delivery.properties = properties or None


def _table(data: bytes, depth: int) -> list[tuple[str, Any]]:
    pairs, at = [], 0
    while at < len(data):
        name, at = _short(data, at)
        value, at = _value(data, at, depth)
        pairs.append((name.decode(errors="backslashreplace"), value))
    return pairs


def _array(data: bytes, depth: int) -> list[Any]:
    values, at = [], 0
    while at < len(data):
        value, at = _value(data, at, depth)
        values.append(value)
    return values


def _value(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    kind, at = data[at], at + 1
    if kind in b"SxAF":
        raw, at = _long(data, at)
        if kind in b"S":
            return text_or_bytes(raw), at
        if kind in b"x" or depth >= DEEPEST:
            return raw, at
        return _array(raw, depth + 1) if kind in b"A" else dict(_table(raw, depth + 1)), at
    if kind in b"V":
        return None, at
    if kind in b"D":
        places, digits = struct.unpack_from(">Bi", data, at)
        return Decimal(f"{digits}e-{places}"), at + 5
    (number,) = _NUMBERS[kind].unpack_from(data, at)
    return _time(number) if kind in b"T" else number, at + _NUMBERS[kind].size


def _time(seconds: int) -> datetime | int:
    try:
        return datetime.fromtimestamp(seconds, UTC)
    except (OverflowError, OSError, ValueError):
        return seconds


def _short(data: bytes, at: int) -> tuple[bytes, int]:
    end = at + 1 + data[at]
    return data[at + 1 : end], end


def _long(data: bytes, at: int) -> tuple[bytes, int]:
    end = at + 4 + int.from_bytes(data[at : at + 4])
    return data[at + 4 : end], end
