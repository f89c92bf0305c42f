"""The handler that writes a command's log to stderr."""

import logging
import os
import sys
import threading
from collections import deque
from contextlib import nullcontext, suppress
from typing import Any, TextIO, cast

FLOOD = 50
"""After so many lines in a hundredth of a second, it gathers lines for `GATHERING` seconds."""
GATHERING = 0.05
MOST_GATHERED = 32
_WHOLE_WRITE = 4096
"""A pipe may mix a longer write with that of another process."""


class Console(logging.Handler):
    """It writes each line at once, except in a flood.

    A write gives up the GIL, and with several threads that costs more than all the rest of a quick job.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()
        self._lines: deque[str] = deque()
        self._writing = threading.RLock()
        self._tick = self._lines_in_tick = 0
        self._is_gathering = False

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
            line = self.format(record) + "\n"
            if record.process != self._pid:  # a forked child has a copy of our lines, and not our timer
                self.stream.write(line)
                return
            self._lines.append(line)
            if not self._is_gathering:
                self._write_lines()
                self._watch_for_flood(record.created)
            elif record.levelno >= logging.WARNING or len(self._lines) >= MOST_GATHERED:
                self._write_lines()
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        if os.getpid() == self._pid:
            with suppress(OSError, ValueError):  # stderr has been closed
                self._write_lines()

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
        if (tick := int(now * 100)) != self._tick:
            self._tick, self._lines_in_tick = tick, 0
        self._lines_in_tick += 1
        if self._lines_in_tick == FLOOD:
            self._is_gathering = True
            try:
                threading.Timer(GATHERING, self._stop_gathering).start()
            except RuntimeError:  # the interpreter is exiting
                self._is_gathering = False

    def _stop_gathering(self) -> None:
        self._is_gathering = False
        self.flush()
