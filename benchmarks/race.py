"""Runs heats: every contestant is started, timed and checked in the same way."""

import os
import secrets
import signal
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from benchmarks import databases, topics
from benchmarks.contestant import Heat
from benchmarks.distance import distant
from benchmarks.meters import Meter, Sampler
from tests.servers.waiting import wait_until

# The times come from the database, so looking seldom costs no accuracy.
POLL_INTERVAL = 0.25
HEAT_TIMEOUT = 600
PROJECT = Path(__file__).parents[1]


class Track:
    """The servers, and the topics that have been filled. `records` is the size that all others follow."""

    def __init__(self, kafka, postgres, start_mysql, records):
        self.kafka = kafka
        self.postgres = postgres
        self.mysql = cache(start_mysql)
        self.records = records
        self.full_topic = cache(partial(topics.fill, kafka))

    def share(self, fraction):
        return max(round(self.records * fraction), 10)

    @contextmanager
    def heat(self, contestant_class, options, topic, records):
        """Gives a Run whose worker is up, so that its start is not timed."""
        with ExitStack() as stack:
            database = stack.enter_context(databases.empty(options.get("store"), self.postgres, self.mysql))
            url = database.url
            if "delay" in options:
                url = stack.enter_context(distant(url, options["delay"]))
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="nexjob-heat-"))
            group = f"heat-{secrets.token_hex(6)}"
            heat = Heat(self.kafka.servers, topic, group, url, folder, records, options)
            contestant = stack.enter_context(closing(contestant_class(heat)))
            run = Run(self.kafka, database, heat, contestant, stack)
            if contestant.worker_command:
                contestant.enqueue_warm_up()
                run.start("worker", contestant.worker_command)
                run.wait_for("the warm-up job", lambda: contestant.has_finished(1))
            yield run


class Run:
    """A heat under way."""

    def __init__(self, kafka, database, heat, contestant, stack):
        self.database = database
        self.heat = heat
        self.processes = {}
        self._kafka = kafka
        self._contestant = contestant
        self._stack = stack

    def start(self, role, command):
        self.processes[role] = self._stack.enter_context(_process(role, command, self.heat))

    def start_intake(self):
        self.start("intake", self._contestant.intake_command)

    def wait_for(self, what, predicate):
        def reached():
            for process in self.processes.values():
                if process.poll() is not None:
                    raise RuntimeError(f"{process.args} exited with {process.returncode}.")
            return predicate()

        wait_until(reached, HEAT_TIMEOUT, what, POLL_INTERVAL)

    def wait_for_jobs(self, records):
        def finished():
            return self._contestant.has_finished(1 + records)

        def acknowledged():
            return sum(self._kafka.committed_offsets(self.heat.group, self.heat.topic).values()) == records

        # Kafka is costly to ask, so it comes second. Jobs may have been stored while it answered.
        self.wait_for(f"{records} jobs to finish", lambda: finished() and acknowledged() and finished())

    def checked_result(self):
        result = self._contestant.result()
        if not result.stored == result.finished_once == self.heat.records:
            raise RuntimeError(f"Each of {self.heat.records} records should have finished once: {result}")
        return result


def drain(track, contestant_class, options, share=1, keys="random", body_bytes=topics.BODY_BYTES):
    """Works through a full topic, and gives the rate and what each job cost."""
    records = track.share(share)
    topic = track.full_topic(records, keys, body_bytes)
    with track.heat(contestant_class, options, topic, records) as run:
        meter = Meter(run.database, track.kafka)
        run.start_intake()
        samplers = {role: Sampler(process.pid) for role, process in run.processes.items()}
        run.wait_for_jobs(records)
        figures = meter.per_job(records)
        result = run.checked_result()
        began, ended = result.began, result.ended
        quarter = (ended - began) / 4
        figures |= {"records": records, "jobs/s": records / (ended - began)}
        for role, sampler in samplers.items():
            figures[f"{role} µs"] = sampler.cpu_seconds(began) / records * 1e6
            figures[f"{role} MB"] = sampler.peak_megabytes(began, ended)
            figures[f"{role} early MB"] = sampler.peak_megabytes(began, began + quarter)
            figures[f"{role} late MB"] = sampler.peak_megabytes(ended - quarter, ended)
    if result.result_writes is not None:
        figures["result writes"] = result.result_writes
    return figures


@contextmanager
def _process(role, command, heat):
    log_file = Path(heat.folder) / f"{role}.log"
    with log_file.open("wb") as log:
        environment = os.environ | heat.to_environment()
        process = subprocess.Popen(
            command, cwd=PROJECT, env=environment, stdout=log, stderr=log, process_group=0
        )
    try:
        yield process
    except (Exception, KeyboardInterrupt) as error:
        error.add_note(f"The {role} process wrote:\n{log_file.read_text(errors='replace')[-4000:]}")
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its children too
        process.wait()
