"""The lag of a binding that is paused with no open source, as it is after a restart."""

import logging
import math
import threading
import time

from nexjob_core.brokers import SourceContext
from nexjob_core.fleet.processes import live_processes
from nexjob_core.intake.binding import Binding
from nexjob_core.store import Store
from nexjob_core.support.text import one_line

log = logging.getLogger("nexjob")

ASK_INTERVAL = 15.0


class PausedLag:
    """It asks on a thread of its own, so that a broker which is down delays no resume and no shutdown."""

    def __init__(self, store: Store, binding: Binding) -> None:
        self._store = store
        self._binding = binding
        self._lag: int | None = None
        self._ask_after = -math.inf

    def read(self, own_id: str) -> int | None:
        """The fleet's lag is the sum of its processes', so this is None if another reports the same lag."""
        if not self._binding.trigger.reads_a_share and self._is_reported_by_another(own_id):
            self._lag = None
        elif time.monotonic() >= self._ask_after:
            context, self._ask_after = self._binding.context(self._store), math.inf
            threading.Thread(
                target=self._ask, args=[context], name="nexjob: Asking for a lag", daemon=True
            ).start()
        return self._lag

    def _is_reported_by_another(self, own_id: str) -> bool:
        return any(
            state.name == self._binding.name and state.lag is not None and (state.is_open or id < own_id)
            for id, process in live_processes(self._store, self._binding.app).items()
            if id != own_id
            for state in process.bindings
        )

    def _ask(self, context: SourceContext) -> None:
        try:
            self._lag = self._binding.trigger.lag(context)
        except Exception as error:  # it may have been paused because its broker is down
            self._lag = None
            log.debug("The lag of %s is unknown: %s", self._binding.name, one_line(error))
        finally:
            self._ask_after = time.monotonic() + ASK_INTERVAL
