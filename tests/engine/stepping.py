"""Workers that have no threads: a test steps each dispatcher, ends each handler, and moves the clock."""

import asyncio
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from nexjob_core import App, Retry, current_job
from nexjob_core.fleet.values import WorkerState
from nexjob_core.messages.envelope import Envelope, encode_envelope
from nexjob_core.store import NewJob
from nexjob_core.store.log_protocol import has_log
from nexjob_core.worker.dispatcher import Dispatcher
from tests.engine.faults import Hooked

ENVELOPE = encode_envelope(Envelope("orders", "utf-8", None, {}))


@dataclass
class Heartbeat:
    id: str
    interval: float = 1.0
    fresh: bool = True


class Stepped:
    def __init__(self, fleet, name, concurrency):
        self.name = name
        self.loop = asyncio.new_event_loop()
        self.running = {}
        """The future that each running job waits for, by the job's id."""
        app = fleet.app
        offer = WorkerState(tuple(app.jobs), None, concurrency)
        self.dispatcher = Dispatcher(
            app.store,
            app.settings,
            app.declarations,
            Heartbeat(name),
            offer,
            self.loop,
            has_log=has_log(app.store),
        )
        self.dispatcher.in_flight.environment.resources = self

    def step(self, *, has_news=True):
        """Steps until the dispatcher would wait, and lets the handlers that can go on do so."""
        if has_news:
            self.dispatcher.expect()
        for _ in range(200):
            wait = self.dispatcher.step()
            self.run_handlers()
            if wait > 0:
                return
        raise AssertionError("The dispatcher never rests.")

    def end(self, *ids, error=None):
        for id in ids:
            future = self.running.pop(id)
            future.set_exception(error) if error else future.set_result(None)
        self.run_handlers()

    def run_handlers(self):
        while True:
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
            if not self.loop._ready:
                return

    def close(self):
        self.dispatcher.stop_claiming()
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.run_handlers()
        self.loop.close()


class Fleet:
    def __init__(self, url):
        self.store = Hooked(url)
        self.app = App("shop", self.store)
        self.now = 1000.0
        self.workers = []
        self.starts = defaultdict(list)
        """For each job: the worker and the attempt of each of its runs."""
        self.on_start = lambda worker, job: None

    def declare(self, name="book", retry=None, **options):
        async def handler(body: bytes):
            job = current_job()
            worker = job.resources
            self.starts[job.id].append((worker.name, job.attempt))
            self.on_start(worker, job)
            worker.running[job.id] = future = worker.loop.create_future()
            try:
                await future
            finally:
                if worker.running.get(job.id) is future:
                    del worker.running[job.id]

        return self.app.job(name=name, retry=retry or Retry(attempts=5, backoff=0.1), **options)(handler)

    def worker(self, concurrency=4):
        self.workers.append(Stepped(self, f"worker-{len(self.workers)}", concurrency))
        return self.workers[-1]

    def receive(self, *keys, name="book", queue="default", binding="orders", **fields):
        """Stores a message for each key, as intake would."""
        fields = {"binding": binding, "stream": 1, **fields}
        jobs = [
            NewJob("shop", f"shop.{queue}", name, b"{}", ENVELOPE, order_hash=key, **fields) for key in keys
        ]
        return self.app.store.enqueue(jobs)

    def pass_time(self, seconds):
        self.now += seconds
        self.store.clock.advance(seconds)

    def work(self, seconds, *workers, ending=()):
        """Steps the workers for so long. Those in `ending` end each job in the step after it has started."""
        for _ in range(round(seconds / 0.05)):
            self.pass_time(0.05)
            for worker in ending:
                worker.end(*worker.running)
            for worker in (*workers, *ending):
                worker.step()

    def warm_up(self, worker, name="book"):
        """Has the worker see that these jobs are quick, so that it goes on to claim ahead."""
        left = set(self.receive(*[None] * 300, name=name))
        while left:
            worker.step()
            left -= worker.running.keys()
            worker.end(*worker.running)
        self.pass_time(0.03)
        worker.step()


@pytest.fixture
def fleet(store_url, monkeypatch):
    made = Fleet(store_url)
    clock = SimpleNamespace(monotonic=lambda: made.now, sleep=lambda seconds: None)
    for name, module in sys.modules.copy().items():
        is_stepped = name.startswith(("nexjob_core.worker.", "nexjob_core.fleet.invitations"))
        if is_stepped and getattr(module, "time", None) is time:
            monkeypatch.setattr(module, "time", clock)
    yield made
    for worker in made.workers:
        worker.close()
    made.app.close()
