"""Adds a job's identity to its log records, and formats records as text or JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from textwrap import indent
from typing import Any

from nexjob_core.store import Claim
from nexjob_core.support.text import without_control_codes

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_MILLISECONDS = [f",{each:03d}" for each in range(1000)]


def job_attributes(claim: Claim, traceparent: str | None) -> dict[str, object]:
    return {
        "NexJob.JobId": claim.id,
        "NexJob.JobType": claim.name,
        "NexJob.Queue": claim.queue,
        "NexJob.Attempt": claim.attempt,
        "NexJob.TraceParent": traceparent or "",
    }


class TextFormatter(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._second = (0, "")

    def format(self, record: logging.LogRecord) -> str:
        if record.exc_info or record.exc_text or record.stack_info:
            return super().format(record)
        record.message, record.asctime = record.getMessage(), self.formatTime(record)
        return self.formatMessage(record)

    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        """Writing the date takes longer than all the rest of a line, so it is done once a second."""
        if (second := self._second)[0] != int(record.created):
            second = self._second = int(record.created), super().formatTime(record, self.default_time_format)
        return second[1] + _MILLISECONDS[int(record.msecs)]

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{record.asctime} {record.levelname} {record.name}: {record.message}"

    def usesTime(self) -> bool:
        return True

    def formatException(self, ei: Any) -> str:
        """An error may quote a body, which must not pass for a line of the log or a terminal's code."""
        return indent(without_control_codes(super().formatException(ei)), "  ")


class JsonFormatter(logging.Formatter):
    """One object a line, with whatever `extra=` has added."""

    def format(self, record: logging.LogRecord) -> str:
        record.message = record.getMessage()
        fields: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.message,
            "pid": record.process,
        }
        if record.exc_text:  # a filter may have redacted it
            fields["exception"] = record.exc_text
        elif record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        if parent := vars(record).get("NexJob.TraceParent"):
            fields["trace_id"], fields["span_id"] = parent.split("-")[1:3]
        for name, value in vars(record).items():
            if name not in _STANDARD:
                fields.setdefault(str(name), _plain(value))
        return json.dumps(fields, default=str)


def log_as_json() -> None:
    """For the root logger's handlers that write to the console.

    structlog's formatter is kept, since its records are only half made until its processors have run.
    """
    logging.captureWarnings(True)
    for handler in logging.getLogger().handlers:
        is_structlogs = any(kind.__module__ == "structlog.stdlib" for kind in type(handler.formatter).__mro__)
        if getattr(handler, "stream", None) in (sys.stdout, sys.stderr) and not is_structlogs:
            handler.setFormatter(JsonFormatter())


def _plain(value: object) -> object:
    """What JSON cannot hold, such as NaN or a cycle, must not cost the whole line."""
    try:
        json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError):
        return repr(value)
    return value
