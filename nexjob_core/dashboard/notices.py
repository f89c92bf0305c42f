"""What has just been done from the dashboard, or is under way. Everyone who looks sees it."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from nexjob_core.admin.actions import REPLAY, Action, Agreed, Done
from nexjob_core.admin.found import FoundJobs, Outcome
from nexjob_core.admin.recording import Repeated
from nexjob_core.errors import NexJobError
from nexjob_core.fleet.audit import RECEIPTS, Receipt
from nexjob_core.store import Store
from nexjob_core.support.text import one_line, storable

log = logging.getLogger("nexjob")

MOST_UNDER_WAY = 4
MOST_SHOWN = 5
PATIENCE = 1.0
"""How long a page waits for an action, before it goes on to show its progress."""


@dataclass
class Notice:
    text: str
    token: str | None
    tone: str = "busy"
    until: float = math.inf

    def end(self, text: str, tone: str) -> None:
        self.text, self.tone, self.until = text, tone, time.monotonic() + (10 if tone == "good" else 60)


class Notices:
    """The notices of one app in this process. An action's receipt takes its outcome to the others."""

    def __init__(self, store: Store, app: str) -> None:
        self._store, self._app = store, app
        self._notices: list[Notice] = []
        self._lock = threading.Lock()

    def current(self) -> list[Notice]:
        return [notice for notice in self._notices if time.monotonic() < notice.until]

    def say(self, text: str, tone: str = "good", token: str | None = None) -> None:
        self._end(self._add(Notice(text, token)), text, tone)

    def repeat(self, token: str) -> None:
        """Shows what came of the action that used this token."""
        give_up = time.monotonic() + PATIENCE
        while True:
            entry = RECEIPTS.get(self._store, self._app, token)
            if (entry and entry.value.said) or time.monotonic() > give_up:
                break
            time.sleep(0.05)
        if any(notice.token == token for notice in self.current()):
            return
        unfinished = Receipt(
            "That action has already begun. The audit trail says how far it has got.", "warn"
        )
        receipt = entry.value if entry and entry.value.said else unfinished
        self._add(Notice("", token)).end(receipt.said, receipt.tone)

    def perform(
        self,
        action: Action,
        jobs: FoundJobs,
        agreed: Agreed | None,
        token: str | None,
        then: Callable[[], None],
    ) -> None:
        """Takes an action on a thread, since it may have a million jobs to go through."""
        if sum(notice.tone == "busy" for notice in self._notices) >= MOST_UNDER_WAY:
            self.say(
                f"Nothing was done, because {MOST_UNDER_WAY} actions are under way. Wait for one.", "warn"
            )
            return
        notice = self._add(Notice(f"Looking for jobs to {action.verb}…", token))

        said = action.sentence(0)

        def show(done: Done) -> None:
            nonlocal said
            said = action.sentence(done.taken, done.unblocked, done.stopping)
            notice.text = f"{said} so far…"

        def work() -> None:
            try:
                outcome = jobs.perform(action, agreed=agreed, on_progress=show)
            except Repeated:
                notice.until, notice.tone = 0, ""
                self.repeat(token or "")
                return
            except Exception as error:
                if not isinstance(error, NexJobError):
                    log.exception("An action of the dashboard failed.")
                ending, tone = f", then stopped: {one_line(error)}", "bad"
                log.warning("From the dashboard: %s", said + ending)
            else:
                ending, tone = _ending(action, agreed, outcome)
            then()
            self._end(notice, said + ending, tone)

        thread = threading.Thread(target=work, name=f"nexjob: {action.verb}", daemon=True)
        thread.start()
        thread.join(PATIENCE)

    def _end(self, notice: Notice, text: str, tone: str) -> None:
        if notice.token is not None:
            with suppress(NexJobError):  # a repeat is then sent to the audit trail
                self._store.put([RECEIPTS.put(self._app, notice.token, Receipt(storable(text, 2000), tone))])
        notice.end(text, tone)

    def _add(self, notice: Notice) -> Notice:
        with self._lock:
            busy = [each for each in self._notices if each.tone == "busy"]
            ended = [each for each in self.current() if each.tone != "busy"]
            self._notices = [*ended[1 - MOST_SHOWN :], *busy, notice]
        return notice


def _ending(action: Action, agreed: Agreed | None, done: Outcome) -> tuple[str, str]:
    """The rest of the sentence that says how many jobs were taken, and its tone."""
    reached = done.taken + done.stopping
    if done.skipped:
        return f", and left {done.skipped:,} alone: {action.why_spared}.", "warn"
    if agreed and reached < (agreed.jobs or 0) and (not done.refused or action is not REPLAY):
        return f" of the {agreed.jobs:,} counted. The rest have changed since.", "warn"
    if reached and not done.refused:
        return ".", "good"
    unchanged = " It leaves those that have changed since you looked." if agreed else ""
    return f": {action.verb} takes only {action.applies_to}.{unchanged}", "warn"
