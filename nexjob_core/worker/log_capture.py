"""Marks the records that are logged inside a job, and keeps the lines that the app's own set-up writes.

An app may hide secrets in a filter, a formatter or a handler. So a stored line is never formatted from the
record by us: it is the text of one of the handlers that took the record.
"""

import functools
import re
from contextvars import ContextVar
from logging import Handler, Logger, LogRecord
from logging.handlers import BufferingHandler, QueueHandler
from typing import Any

from msgspec import Struct

from nexjob_core.jobs.context import running_job
from nexjob_core.support.text import storable
from nexjob_core.telemetry.logs import JsonFormatter, TextFormatter, job_attributes

LONGEST_LINE = 4000

_TEXT = TextFormatter()
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_DEFERRING = (QueueHandler, BufferingHandler)


class _Taken(Struct, gc=False):
    """A handler that has taken the record which is being logged, with the record as it saw it."""

    handler: Handler
    record: LogRecord
    text: str | None
    """What `Handler.format` last made of it, which saves formatting it again."""


class _Logging(Struct):
    taken: list[_Taken]
    handlers: int = 0
    formatted: tuple[Handler, str] | None = None


_logging: ContextVar[_Logging | None] = ContextVar("nexjob_logging", default=None)


LogTail = list[str]
"""The last lines of an attempt, as text. A log record would keep its exception's locals alive."""


@functools.cache
def capture_job_logs() -> None:
    """It patches `logging`, since a handler on the root logger would disable the user's `basicConfig`."""
    call_handlers, handle, format = Logger.callHandlers, Handler.handle, Handler.format

    def call_and_keep(logger: Logger, record: LogRecord) -> None:
        if (job := running_job.get()) is None:
            return call_handlers(logger, record)
        attributes, fields = job_attributes(job.claim, job.traceparent), record.__dict__
        fields.update(attributes if fields.keys().isdisjoint(attributes) else attributes | fields)
        before = _logging.set(state := _Logging([]))
        try:
            call_handlers(logger, record)
        finally:
            _logging.reset(before)
        # A later handler, or its filter, may have scrubbed the record since an earlier one formatted it.
        for taken in state.taken if state.handlers > 1 else ():
            taken.text = None
        if job.keeps_logs and (line := _line(state.taken)) is not None:
            job.keep_log(storable(_COLOURS.sub("", line) if "\x1b" in line else line, LONGEST_LINE))
        return None

    def handle_and_note(handler: Handler, record: LogRecord) -> object:
        passed = handle(handler, record)
        if (state := _logging.get()) is not None:
            formatted, state.formatted = state.formatted, None
            state.handlers += 1
            kind: Any = type(handler)
            if passed and _is_transparent(kind, kind.emit):
                # A handler's own `format` may hide something in what the inherited one returns.
                is_final = (
                    formatted
                    and formatted[0] is handler
                    and getattr(handler.format, "__func__", None) is format_and_note
                )
                seen = passed if isinstance(passed, LogRecord) else record  # a filter may return a copy
                state.taken.append(_Taken(handler, seen, formatted[1] if formatted and is_final else None))
        return passed

    def format_and_note(handler: Handler, record: LogRecord) -> str:
        text = format(handler, record)
        if (state := _logging.get()) is not None:
            state.formatted = handler, text
        return text

    Logger.callHandlers = call_and_keep  # type: ignore[method-assign, assignment]
    Handler.handle = handle_and_note  # type: ignore[method-assign, assignment]
    Handler.format = format_and_note  # type: ignore[method-assign, assignment]


def _line(taken: list[_Taken]) -> str | None:
    """Of several handlers, one that has changed the message comes first, since it may have scrubbed it."""
    try:
        if len(taken) > 1:
            return _text(
                min(taken, key=lambda each: sum(part in _text(each) for part in _parts(each.record)))
            )
        return _text(taken[0]) if taken else None
    except Exception as error:
        return f"(this record could not be formatted: {type(error).__name__})"


@functools.lru_cache(maxsize=64)
def _is_transparent(kind: type, emit: object) -> bool:
    """Whether it is known to write just what its `format` gives. Any other `emit` may hide something."""
    if issubclass(kind, _DEFERRING):
        return False
    return emit.__module__.partition(".")[0] in ("logging", "nexjob_core", "_pytest")


def _text(taken: _Taken) -> str:
    """A job's page shows text, even if the commands log JSON."""
    if type(taken.handler.formatter) is JsonFormatter:
        return _TEXT.format(taken.record)
    return taken.handler.format(taken.record) if taken.text is None else taken.text


def _parts(record: LogRecord) -> list[str]:
    """What a formatter that hides nothing would write."""
    error = record.exc_info and record.exc_info[1]
    # structlog leaves its fields for the formatter to write.
    fields = map(str, record.msg.values()) if isinstance(record.msg, dict) else [record.getMessage()]
    return [*fields, *([str(error)] if error is not None else [])]
