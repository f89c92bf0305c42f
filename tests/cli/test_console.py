"""The handler that the commands log through."""

import io
import logging
import os
import sys
import threading

import pytest

from nexjob_core.cli import console
from tests.servers.waiting import wait_until


class Stderr(io.StringIO):
    def __init__(self):
        super().__init__()
        self.writes = []

    def write(self, text):
        self.writes.append(text)
        return super().write(text)


class Logged:
    """Every line has the same time unless it is given one, so a flood does not depend on the machine."""

    def __init__(self):
        self.stderr, self.handler = Stderr(), console.Console()

    def log(self, *lines, level=logging.INFO, at=1000.05):
        for line in lines:
            self.handler.handle(logging.makeLogRecord({"msg": line, "levelno": level, "created": at}))

    def flood(self):
        self.log(*["early"] * console.FLOOD)
        self.stderr.writes.clear()

    @property
    def lines(self):
        return "".join(self.stderr.writes).splitlines()


@pytest.fixture
def logged(monkeypatch):
    logged = Logged()
    monkeypatch.setattr(console.Console, "stream", property(lambda _: logged.stderr))
    return logged


@pytest.fixture
def stays_flooded(monkeypatch):
    monkeypatch.setattr(threading.Timer, "start", lambda _: None)


def test_below_a_flood_each_line_is_written_before_the_call_returns(logged):
    for number in range(2000):
        logged.log(f"line {number}", at=1000 + number / 4000)
        assert logged.stderr.writes[-1] == f"line {number}\n"


def test_in_a_flood_lines_are_written_together_and_few_ever_wait(logged, stays_flooded):
    logged.flood()
    lines = [f"line {number}" for number in range(100)]
    logged.log(*lines)
    assert len(logged.stderr.writes) == 3
    assert logged.lines == lines[: 3 * console.MOST_GATHERED]


def test_a_warning_does_not_wait_and_overtakes_nothing(logged, stays_flooded):
    logged.flood()
    logged.log("before")
    logged.log("trouble", level=logging.WARNING)
    assert logged.lines == ["before", "trouble"]


def test_the_end_of_a_flood_is_written_with_no_further_line(logged):
    logged.flood()
    logged.log("last")
    wait_until(lambda: logged.lines == ["last"], 10)
    logged.log("after")
    assert logged.lines == ["last", "after"]


def test_a_write_of_several_lines_is_one_that_a_pipe_keeps_whole(logged, stays_flooded):
    logged.flood()
    lines = ["a" * 900, "语" * 600, "b" * 9000, "c" * 900] * 8
    logged.log(*lines)
    assert logged.lines == lines
    assert all(len(text.encode()) <= 4096 or text.count("\n") == 1 for text in logged.stderr.writes)


def test_threads_lose_no_line_and_each_keeps_its_order(logged):
    sys.setswitchinterval(1e-5)
    try:
        threads = [
            threading.Thread(target=logged.log, args=[f"{name} {number}" for number in range(2000)])
            for name in "abcd"
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(0.005)
    logged.handler.flush()
    for name in "abcd":
        assert [each for each in logged.lines if each[0] == name] == [f"{name} {n}" for n in range(2000)]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_writes_its_lines_at_once_and_none_of_its_parents(logged, stays_flooded):
    logged.flood()
    logged.log("parent")
    if not (child := os.fork()):
        logged.log(*["child"] * (console.FLOOD + 5))
        os._exit(logged.lines != ["child"] * (console.FLOOD + 5))
    assert os.waitpid(child, 0)[1] == 0
