"""Stores an app's calls and outbound messages, and looks up what became of them."""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter
from typing import Any

import msgspec

from nexjob_core.brokers import Connector, Destination
from nexjob_core.errors import BadArguments, ConfigError, NexJobError
from nexjob_core.jobs.calls import Call
from nexjob_core.jobs.context import current_trace, running_job
from nexjob_core.jobs.handle import JobFailed, JobHandle
from nexjob_core.jobs.outbound import outbound_job
from nexjob_core.jobs.outbox import astage, stage
from nexjob_core.jobs.results import ResultCodec
from nexjob_core.messages.encoding import Headers, Key, body_bytes, header_pairs, key_bytes
from nexjob_core.messages.properties import Properties, stored_properties
from nexjob_core.store import Duplicate, JobRow, Keep, NewJob, State, Store, Where
from nexjob_core.store.values import LARGEST_ID
from nexjob_core.support import validation
from nexjob_core.telemetry.counts import count_enqueued
from nexjob_core.telemetry.trace import traced

ENQUEUES_AT_ONCE = 8
"""Each enqueue takes a connection while it runs, and a web server may have hundreds of threads."""
CHUNK_JOBS = 5000
CHUNK_BYTES = 16 * 1024 * 1024


class Client:
    """An app's one way to enqueue. Each of its jobs has it."""

    def __init__(self, app: str, store: Store, connectors: Mapping[str, Connector]) -> None:
        self.app = app
        self.store = store
        self.connectors = connectors
        self.result_codecs: dict[str, ResultCodec | None] = {}
        """For each job that this process declares. It is None for one that keeps no result."""
        self.purged_on_success: set[str] = set()
        """The names of the jobs that leave nothing in the store once they have succeeded."""
        # By process id, because a forked child lacks the threads that had acquired its parent's.
        self._room = defaultdict[int, threading.Semaphore](lambda: threading.Semaphore(ENQUEUES_AT_ONCE))

    def enqueue(self, calls: Iterable[Call]) -> list[JobHandle]:
        """A call that has a `connection` goes to the outbox. The others are stored in chunks."""
        handles, trace = [], current_trace()
        for connection, group in groupby(map(_checked, calls), key=attrgetter("connection")):
            jobs = (traced(call.job, trace) for call in group)
            if connection is None:
                handles += [handle for chunk in _chunks(jobs) for handle in self._enqueue_chunk(chunk)]
                continue
            for job in jobs:
                stage(self.store, job, connection)
                handles.append(self.handle(None, job.name))
        return handles

    async def aenqueue(self, call: Call) -> JobHandle:
        if call.connection is None:
            return (await asyncio.to_thread(self.enqueue, [call]))[0]
        await astage(self.store, traced(call.job, current_trace()), call.connection)
        return self.handle(None, call.job.name)

    def publication(
        self,
        destination: Destination,
        body: Any,
        key: Key,
        headers: Headers,
        properties: Properties | None,
        connection: Any = None,
    ) -> Call:
        """An outbound message, as a call of its connector's sender."""
        connector, address = self.address_of(destination)
        stored_key, pairs = None if key is None else key_bytes(key), header_pairs(headers) if headers else ()
        stored = None if properties is None else stored_properties(properties)
        if stored and not destination.connector.has_properties:
            raise BadArguments(f"The messages of {destination.connector!r} have no properties. Use headers.")
        keep = Keep.ALL if (publisher := running_job.get()) is None else publisher.keep_on_success
        job = outbound_job(self.app, connector, address, body_bytes(body), stored_key, pairs, keep, stored)
        return Call(job, connection)

    def address_of(self, destination: Destination) -> tuple[str, str]:
        """The name of the destination's connector in this app, and the address there."""
        if not isinstance(destination, Destination):
            raise ConfigError(f"{destination!r:.80} is not a destination, such as events.topic('booked').")
        if self.connectors.get(destination.connector.name) is not destination.connector:
            raise ConfigError(
                f"{destination.connector!r} is not a connector of {self.app}. Declare it with app.connector."
            )
        return destination.connector.name, destination.address

    def handle(self, stored: int | Duplicate | None, name: str) -> JobHandle:
        if isinstance(stored, Duplicate):
            return JobHandle(self, stored.id, name, duplicate=True)
        return JobHandle(self, stored, name)

    def look_up(self, id: int) -> JobHandle:
        """The handle of a job that must be stored."""
        for job in self._rows(validation.whole(id, "A job's id", 1, LARGEST_ID)):
            return JobHandle(self, id, job.name)
        raise NexJobError(f"{self.app} has no job {id}. It may have been purged.")

    def state_of(self, id: int, name: str) -> State:
        for job in self._rows(id):
            return job.state
        if name in self.purged_on_success:
            return State.SUCCEEDED
        raise NexJobError(f"Job {id} is no longer stored.")

    def expect_result(self, name: str) -> None:
        if self.result_codecs.get(name, ...) is None:
            raise ConfigError(f"{name} keeps no result. Declare it with keep_result=True.")

    def result_of(self, id: int, name: str) -> Any:
        """Of a finished job. If this process does not declare the job, its result comes as plain JSON."""
        for details in self.store.details(self.app, [id]):
            state, last = details.job.state, details.attempts[-1] if details.attempts else None
            if state is not State.SUCCEEDED:
                raise JobFailed(details.job, last.error if last else None)
            if last and last.result is not None:
                codec = self.result_codecs.get(name)
                return codec.decode(last.result) if codec else msgspec.json.decode(last.result)
        raise NexJobError(
            f"Job {id} has no result. It ran without keep_result=True, or its retention is over."
        )

    def _rows(self, id: int) -> list[JobRow]:
        return self.store.find(Where(app=self.app, ids=(id,)), limit=1)

    def _enqueue_chunk(self, jobs: list[NewJob]) -> list[JobHandle]:
        with self._room[os.getpid()]:
            stored = self.store.enqueue(jobs)
        count_enqueued(jobs, stored)
        for app in {job.app for job in jobs}:
            self.store.notify(app)
        return [self.handle(id, job.name) for job, id in zip(jobs, stored, strict=True)]


def _checked(call: object) -> Call:
    if not isinstance(call, Call):
        raise BadArguments(f"enqueue_many takes what job.prepare(...) returns, not {call!r:.80}.")
    return call


def _chunks(jobs: Iterable[NewJob]) -> Iterator[list[NewJob]]:
    chunk: list[NewJob] = []
    size = 0
    for job in jobs:
        chunk.append(job)
        size += len(job.body or b"")
        if len(chunk) >= CHUNK_JOBS or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
