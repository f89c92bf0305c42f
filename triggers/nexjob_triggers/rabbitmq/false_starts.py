"""Spaces out subscriptions that fail before they have handed over one message.

Each of them spends a delivery of all that the broker had sent. The intake loop waits when it is given the
same messages again and again, but these it never sees.
"""

import math
import time

from nexjob_core.errors import BrokerError
from nexjob_core.intake.redeliveries import WAITS


class FalseStarts:
    def __init__(self) -> None:
        self._in_a_row = 0
        self._until = -math.inf
        self._reason = ""

    def note(self, failure: str) -> None:
        wait = WAITS[min(self._in_a_row, len(WAITS) - 1)]
        self._in_a_row += 1
        self._until = time.monotonic() + wait
        self._reason = (
            f"{failure} The trigger keeps failing just after it subscribes. It waits {wait:.0f} s, "
            "because each try counts towards the messages' delivery limit."
        )

    def clear(self) -> None:
        self._in_a_row = 0

    def refuse_if_too_soon(self) -> None:
        if time.monotonic() < self._until:
            raise BrokerError(self._reason)
