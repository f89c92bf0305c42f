"""The handler that writes a command's log to stderr."""

import logging
import os
import sys
import threading
from collections import deque
from contextlib import nullcontext, suppress
from typing import Any, TextIO, cast

FLOOD = 500
"""A flood is this many lines in one `PERIOD` of seconds, and ends with a period that has fewer."""
PERIOD = 0.1
MOST_GATHERED = 32
_WHOLE_WRITE = 4096
"""A pipe may mix a longer write with that of another process."""


class Console(logging.Handler):
    """It writes each line at once, except in a flood.

    A write gives up the GIL, and with several threads that costs more than all the rest of a quick job.
    """

    def __init__(self) -> None:
        super().__init__()
        self._start_afresh(may_gather=True)
        # A forked child must not write its parent's lines, and may exit without flushing its own.
        os.register_at_fork(after_in_child=lambda: self._start_afresh(may_gather=False))

    @property
    def stream(self) -> TextIO:
        """It is looked up each time, because a progress bar replaces it in order to stay below the log."""
        return sys.stderr

    def createLock(self) -> None:
        """Only `flush` needs a lock. With one around each line, the jobs' threads would queue for it."""
        self.lock = cast(Any, nullcontext())

    def acquire(self) -> None:
        pass

    release = acquire

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.append(self.format(record) + "\n")
            self._lines_in_period += 1
            if not self._is_gathering:
                self._write_lines()
                self._watch_for_flood(record.created)
            elif record.levelno >= logging.WARNING or len(self._lines) >= MOST_GATHERED:
                self._write_lines()
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        with suppress(OSError, ValueError):  # stderr has been closed
            self._write_lines()

    def _start_afresh(self, *, may_gather: bool) -> None:
        self._lines: deque[str] = deque()
        self._writing = threading.RLock()
        self._period = self._lines_in_period = 0
        self._may_gather, self._is_gathering = may_gather, False

    def _write_lines(self) -> None:
        with self._writing:
            text, size = "", 0
            for _ in range(len(self._lines)):
                if not self._lines:  # a signal's handler has logged meanwhile
                    break
                line = self._lines.popleft()
                most_bytes = len(line) if line.isascii() else 4 * len(line)
                if text and size + most_bytes > _WHOLE_WRITE:
                    self.stream.write(text)
                    text, size = "", 0
                text, size = text + line, size + most_bytes
            if text:
                self.stream.write(text)

    def _watch_for_flood(self, now: float) -> None:
        if (period := int(now / PERIOD)) != self._period:
            self._period, self._lines_in_period = period, 1
        if self._lines_in_period >= FLOOD and self._may_gather:
            self._gather()

    def _gather(self) -> None:
        self._is_gathering, self._lines_in_period = True, 0
        timer = threading.Timer(PERIOD, self._end_period)
        timer.daemon = True  # `logging` flushes its handlers at exit
        try:
            timer.start()
        except RuntimeError:  # the interpreter is exiting
            self._is_gathering = False

    def _end_period(self) -> None:
        if self._lines_in_period >= FLOOD:
            self._gather()
        else:
            self._is_gathering, self._lines_in_period = False, 0
        self.flush()
