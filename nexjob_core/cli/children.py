"""The processes that `--processes` and `--reload` supervise."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from nexjob_core.admin.health import unheard
from nexjob_core.cli.health import Health, Reports
from nexjob_core.telemetry.totals import summed

log = logging.getLogger("nexjob")

RESTART_GAP = 1.0


class Child(subprocess.Popen[bytes]):
    """A `nexjob` command that serves until its input ends."""

    def __init__(self, arguments: list[str], environment: dict[str, str], pipes: Sequence[int] = ()) -> None:
        command = [sys.executable, "-P", "-m", "nexjob_core", arguments[0], "--supervised", *arguments[1:]]
        super().__init__(
            command,
            stdin=subprocess.PIPE,
            env=os.environ | environment,
            pass_fds=pipes,
            start_new_session=True,
        )

    def ask_to_stop(self) -> None:
        """Closes its input. A signal could follow a service manager's own, and a second skips the wait."""
        assert self.stdin is not None
        self.stdin.close()


def wait_for(children: Sequence[Child], hurry: threading.Event) -> bool:
    """Says whether all ended well."""
    while any(child.poll() is None for child in children):
        if hurry.is_set():
            for child in children:
                child.send_signal(signal.SIGTERM)
                child.send_signal(signal.SIGINT)
            break
        time.sleep(0.02)
    # One that a signal ended had not yet started to work.
    codes = [child.wait() for child in children]
    return all(code in (0, -signal.SIGTERM, -signal.SIGINT) for code in codes)


class Children:
    """Worker processes.

    With `silence`, each reports its health, and is unready after that long without a report.
    """

    def __init__(self, count: int, arguments: list[str], silence: float | None = None) -> None:
        self._count = count
        self._arguments = arguments
        self._silence = silence
        self._reports: dict[Child, Reports | None] = {}
        self._departed = Health()
        """The counters of the children that have died, so that no total goes down."""
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            for _ in range(self._count):
                self._spawn()

    def replace_dead(self) -> None:
        for child in list(self._reports):
            if child.poll() is not None and time.monotonic() - self._spawned_at >= RESTART_GAP:
                log.warning(
                    "The worker %d ended with status %d. Starting another.", child.pid, child.returncode
                )
                child.ask_to_stop()
                with self._lock:
                    if reports := self._reports.pop(child):
                        totals = summed([dict(self._departed.totals), dict(reports.latest.totals)])
                        self._departed = Health(totals=[*totals.items()])
                    self._spawn()

    def health(self) -> list[Health]:
        with self._lock:
            return [
                self._departed,
                *(self._judged(c, reports) for c, reports in self._reports.items() if reports),
            ]

    def ask_to_stop(self) -> None:
        for child in self._reports:
            child.ask_to_stop()

    def wait(self, hurry: threading.Event) -> bool:
        return wait_for(list(self._reports), hurry)

    def _judged(self, child: Child, reports: Reports) -> Health:
        assert self._silence is not None
        if child.poll() is None and time.monotonic() - reports.heard_at < self._silence:
            return reports.latest
        return Health([unheard(f"The worker {child.pid} has ended or is silent")], reports.latest.totals)

    def _spawn(self) -> None:
        self._spawned_at = time.monotonic()
        environment = {"NEXJOB_MONITOR": ""}  # only the parent serves the monitor's port
        if self._silence is None:
            self._reports[Child(["worker", *self._arguments], environment)] = None
            return
        ours, theirs = os.pipe()
        child = Child(["worker", f"--report-to={theirs}", *self._arguments], environment, [theirs])
        os.close(theirs)
        self._reports[child] = Reports(os.fdopen(ours, "rb"))
