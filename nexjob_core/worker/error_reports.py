"""Turns an attempt's exception into text that any store can keep.

An exception is the handler's own object, and any of its methods and attributes may raise.
"""

import traceback
from hashlib import blake2b
from types import TracebackType
from typing import NamedTuple

from nexjob_core.errors import leaves, traceback_of
from nexjob_core.store import Error
from nexjob_core.support.text import storable
from nexjob_core.worker.fingerprints import identity, type_name

LONGEST_MESSAGE = 4000
LONGEST_TRACEBACK = 32_000


class Examined(NamedTuple):
    """Printing a stack costs more than all the rest of a failure, so one printing gives both of these."""

    cause: Error
    loggable: BaseException | None
    """The exception, unless a log handler could not print or encode its stack, and so would drop the line."""


def describe(error: BaseException, handler: object = None) -> Error:
    return examine(error, handler).cause


def examine(error: BaseException, handler: object = None) -> Examined:
    """A group of errors that all have one cause is described as the first of them."""
    package = str(getattr(handler, "__module__", "")).partition(".")[0]
    causes = {
        identity(leaf, _own_frames(error) if leaf is error else traceback_of(leaf), package): leaf
        for leaf in reversed(leaves(error))
    }
    shown = next(iter(causes.values())) if len(causes) == 1 else error
    message = _message(shown)
    if len(causes) > 1:
        message = "; ".join(f"{type_name(leaf)}: {_message(leaf)}" for _, leaf in sorted(causes.items()))
    text = _printed(error)
    is_loggable = text is not None and storable(text, len(text)) == text
    if text is None:
        frames = "".join(traceback.format_tb(_own_frames(error)))
        text = f"Traceback (most recent call last):\n{frames}{type_name(error)}: {_message(error)}\n"
    if len(causes) == 1 and (code := next(iter(causes))[1]) not in message:
        text += f"Code: {code}\n"  # nothing else would show why it is a cause of its own
    cause = Error(
        type=storable(type_name(shown).removeprefix("nexjob_core.errors."), 255),
        message=storable(message, LONGEST_MESSAGE),
        traceback=storable(text, LONGEST_TRACEBACK),
        fingerprint=blake2b("".join(sorted(each for each, _ in causes)).encode(), digest_size=6).hexdigest(),
    )
    return Examined(cause, error if is_loggable else None)


def _printed(error: BaseException) -> str | None:
    """As Python would print it, or None if Python cannot."""
    try:
        return "".join(traceback.format_exception(type(error), error, _own_frames(error)))
    except BaseException:
        return None


def _own_frames(error: BaseException) -> TracebackType | None:
    """The traceback without its first frame, which is the worker's call of the handler."""
    frames = traceback_of(error)
    return frames and frames.tb_next


def _message(error: BaseException) -> str:
    try:
        return str.__str__(str(error))
    except BaseException:
        return "<exception str() failed>"
