"""The start of a body, as formatted JSON, text or hex."""

import codecs
import re
from contextlib import suppress
from typing import NamedTuple

import msgspec

LONGEST_TEXT = 64 * 1024
LONGEST_JSON = 1024 * 1024
LONGEST_HEX = 4096

_BINARY = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")


class Body(NamedTuple):
    views: list[str]
    view: str
    text: str
    cut: bool


def body_view(body: bytes, encoding: str, wanted: str) -> Body:
    text, readable = _text(body, encoding)
    views = {
        "text": (text, len(body) > LONGEST_TEXT),
        "hex": (_hex(body[:LONGEST_HEX]), len(body) > LONGEST_HEX),
    }
    if len(body) <= LONGEST_JSON:
        with suppress(ValueError, LookupError, RecursionError, msgspec.DecodeError):
            formatted = msgspec.json.format(body.decode(encoding), indent=2)
            views = {"json": (formatted[:LONGEST_TEXT], len(formatted) > LONGEST_TEXT)} | views
    view = wanted if wanted in views else next(iter(views)) if readable else "hex"
    return Body(list(views), view, *views[view])


def suffix_of(body: bytes, encoding: str) -> str:
    """For the name of a download. None of these is a kind of file that a browser would run."""
    with suppress(ValueError, LookupError, RecursionError, msgspec.DecodeError):
        msgspec.json.decode(body.decode(encoding), type=msgspec.Raw)
        return "json"
    return "txt" if _text(body, encoding)[1] else "bin"


def _text(body: bytes, encoding: str) -> tuple[str, bool]:
    """The text, and whether the body really is text.

    A character that was cut in two does not count against it.
    """
    start = body[:LONGEST_TEXT]
    try:
        text, decoded = codecs.getincrementaldecoder(encoding)().decode(start, len(start) == len(body)), True
    except (ValueError, LookupError):
        text, decoded = start.decode(errors="backslashreplace"), False
    text, controls = _BINARY.subn(lambda found: ascii(found[0])[1:-1], text)
    return text, decoded and not controls


def _hex(data: bytes) -> str:
    rows = ((start, data[start : start + 16]) for start in range(0, len(data), 16))
    return "\n".join(
        f"{start:08x}  {row.hex(' '):47}  {''.join(chr(byte) if 32 <= byte < 127 else '.' for byte in row)}"
        for start, row in rows
    )
