"""Where handlers run: `def` on a pool of threads, `async def` on one event loop."""

import asyncio
import inspect
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any

import uvloop

from nexjob_core.jobs.django_commits import django_is_testing
from nexjob_core.store import Transition
from nexjob_core.worker.child_processes import Processes
from nexjob_core.worker.handler_checks import leave_if_forked, refuse_generator, see_through
from nexjob_core.worker.run import Run

End = Callable[[Run, Transition], None]


class Coroutines:
    """Runs on the loop that it is given, or on one of its own."""

    def __init__(self, end: End, loop: asyncio.AbstractEventLoop | None) -> None:
        self._end = end
        self.loop = loop or uvloop.new_event_loop()
        self._thread: int | None = None
        self._incoming: deque[Run] = deque()
        self._is_called = False
        self._closed = None if loop else self.loop.create_future()
        if self._closed is not None:
            threading.Thread(
                target=self._serve, args=[self._closed], name="nexjob: loop", daemon=True
            ).start()

    def start(self, run: Run) -> None:
        if threading.get_ident() == self._thread:
            run.task = self.loop.create_task(self._run(run, None), context=Context())
            return
        self._incoming.append(run)
        if not self._is_called:
            self._is_called = True
            self.loop.call_soon_threadsafe(self._spawn)

    def finish(self, run: Run, begun: Awaitable[Any], context: Context) -> None:
        """Awaits what a handler that ran on a thread has returned."""
        self.loop.call_soon_threadsafe(self._adopt, run, begun, context)

    def cancel(self, run: Run) -> None:
        self.loop.call_soon_threadsafe(self._cancel, run)

    def report_if_dropped(self, run: Run) -> None:
        """Requeues a job whose task another handler cancelled before its first step."""
        if (task := run.task) is not None and task.cancelled() and not run.awaiting:
            run.task = None
            self._end(run, run.requeue())

    def close(self) -> None:
        if self._closed is not None:
            self.loop.call_soon_threadsafe(self._closed.set_result, None)

    def _spawn(self) -> None:
        self._thread, self._is_called = threading.get_ident(), False
        while self._incoming:
            self.start(self._incoming.popleft())

    def _adopt(self, run: Run, begun: Awaitable[Any], context: Context) -> None:
        run.task = self.loop.create_task(self._run(run, begun), context=context)

    async def _run(self, run: Run, begun: Awaitable[Any] | None) -> None:
        run.awaiting = True
        try:
            if run.stop is None or not run.cancelled:
                result = await (run.call() if begun is None else begun)
                if result is not None:
                    result = await see_through(run.name, result)
                if run.orm is not None and run.may_commit:
                    await run.orm.aflush()
                run.returned(result)
        except BaseException as error:
            transition = run.outcome(error)
        else:
            transition = run.outcome(None)
        run.task = None
        self._end(run, transition)

    def _cancel(self, run: Run) -> None:
        # A task that is cancelled before its first step would never report. So that step checks `stop`
        # itself.
        if run.task is not None and run.awaiting:
            run.saw_stop = True
            run.task.cancel()

    def _serve(self, closed: asyncio.Future[Any]) -> None:
        async def until_closed() -> None:
            await asyncio.shield(closed)

        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while not closed.done():
                # A handler can exit from a task that it has started, stop the loop, or cancel every task.
                with suppress(SystemExit, KeyboardInterrupt, RuntimeError, asyncio.CancelledError):
                    runner.run(until_closed())


class Threads:
    """Daemon threads, started as they are needed. ThreadPoolExecutor costs more than an empty job does."""

    def __init__(self, end: End, coroutines: Coroutines, processes: Processes) -> None:
        self._end = end
        self._coroutines = coroutines
        self._processes = processes
        self._queue: SimpleQueue[Run | None] = SimpleQueue()
        self._busy: set[Run] = set()
        self._committing: set[int] = set()
        """The threads whose handlers have returned, and that are not free until a transaction has ended."""
        self._handed_on: dict[int, Run | None] = {}
        """For each thread that is ending a run: the next that it is to take, once it has one."""
        self._threads = 0
        self._growing = threading.Lock()

    def start(self, run: Run) -> None:
        self._busy.add(run)
        # The thread that has just freed the slot goes on with it, which saves waking another.
        if self._handed_on.get(thread := threading.get_ident(), run) is None:
            self._handed_on[thread] = run
            self._committing.discard(thread)
        else:
            self._queue.put(run)
        if self._threads >= len(self._busy) + len(self._committing):
            return
        with self._growing:
            while self._threads < len(self._busy) + len(self._committing):
                threading.Thread(target=self._serve, name=f"nexjob: job {self._threads}", daemon=True).start()
                self._threads += 1

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)

    def _serve(self) -> None:
        try:
            self._take_runs(thread := threading.get_ident(), os.getpid())
        except Exception:
            self._committing.discard(thread)
            self._handed_on.pop(thread, None)
            with self._growing:  # so that the next run starts a thread in its place
                self._threads -= 1
            raise

    def _take_runs(self, thread: int, pid: int) -> None:
        while run := self._handed_on.pop(thread, None) or self._queue.get():
            context, run.thread = Context(), thread
            # Under Django's tests, a child would set Django up afresh, on the real database and store.
            if run.job.process and not django_is_testing():
                result: Transition | Awaitable[Any] = context.run(self._processes.run, run)
            else:
                result = context.run(_call, run, pid)
            if run.beginning is not None:
                self._committing.add(thread)
            self._busy.discard(run)
            if isinstance(result, Transition):
                self._handed_on[thread] = None
                self._end(run, result)
            else:
                run.thread = None
                self._coroutines.finish(run, result, context)
            if self._committing:
                self._committing.discard(thread)
            del run, result, context  # an idle thread must not keep a body alive


def _call(run: Run, pid: int) -> Transition | Awaitable[Any]:
    try:
        result = None if run.stop is not None and run.cancelled else run.call()
        if result is not None:
            if inspect.isawaitable(result):  # an `async def` behind a plain decorator has yet to do its work
                return result
            refuse_generator(run.name, result)
        run.returned(result)
    except BaseException as error:
        leave_if_forked(pid, error)
        return run.outcome(error)
    leave_if_forked(pid, None)
    return run.outcome(None)
