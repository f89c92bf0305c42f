"""The health of a process, and the pipe by which a worker of `--processes` reports it to its supervisor."""

import threading
import time
from contextlib import suppress
from typing import BinaryIO

import msgspec

from nexjob_core.admin.health import Alert, broken, unheard
from nexjob_core.app.runtime import Runtime
from nexjob_core.telemetry import gauges, providers
from nexjob_core.telemetry.instruments import Series
from nexjob_core.telemetry.totals import Totals

REPORT_INTERVAL = 0.5


class Health(msgspec.Struct, frozen=True):
    alerts: list[Alert] = []
    """Only those about the process itself."""
    totals: list[tuple[Series, float]] = []
    gauges: list[tuple[Series, float]] = []


class HealthProbe:
    """Reads this process's health, without asking the store."""

    def __init__(self, runtimes: list[Runtime]) -> None:
        self._runtimes = runtimes
        self._dead: list[Alert] = []
        self._totals = Totals()
        providers.meters.append(self._totals)
        self._next_hook, threading.excepthook = threading.excepthook, self._note_death

    def take(self) -> Health:
        alerts = self._dead + [alert for runtime in self._runtimes for alert in runtime.alerts()]
        return Health(alerts, [*self._totals.read().items()], [*gauges.local().items()])

    def report_to(self, descriptor: int) -> None:
        def report() -> None:
            with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
                while True:
                    pipe.write(msgspec.json.encode(self.take()) + b"\n")
                    pipe.flush()
                    time.sleep(REPORT_INTERVAL)

        threading.Thread(target=report, daemon=True).start()

    def _note_death(self, death: threading.ExceptHookArgs) -> None:
        if death.thread is not None and death.thread.name.startswith("nexjob: "):
            title = f"The thread {death.thread.name!r} has died of {death.exc_type.__name__}"
            self._dead.append(broken(title, since=time.time()))
        self._next_hook(death)


class Reports:
    """The latest that a child has said through its pipe."""

    def __init__(self, pipe: BinaryIO) -> None:
        self.latest = Health([unheard("A worker process is starting")])
        self.heard_at = time.monotonic()
        threading.Thread(target=self._listen, args=[pipe], daemon=True).start()

    def _listen(self, pipe: BinaryIO) -> None:
        with pipe, suppress(msgspec.DecodeError):  # it was killed in the middle of a line
            for line in pipe:
                self.latest, self.heard_at = msgspec.json.decode(line, type=Health), time.monotonic()
