"""Receives, stores and only then acknowledges: the loop behind every binding."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from nexjob_core.brokers.source import Delivery, Received, Source
from nexjob_core.errors import STORE_ERRORS, BrokerBusy, Conflict
from nexjob_core.fleet.gaps import adding_gaps
from nexjob_core.fleet.heartbeat import Heartbeat
from nexjob_core.fleet.invitations import Invited
from nexjob_core.fleet.values import BindingState, Phase
from nexjob_core.intake.binding import Binding
from nexjob_core.intake.flow_control import FlowControl
from nexjob_core.intake.handover import take_over
from nexjob_core.intake.job_maker import JobMaker, declared_settings
from nexjob_core.intake.paused_lag import PausedLag
from nexjob_core.intake.redeliveries import Redeliveries
from nexjob_core.intake.report import Reporter
from nexjob_core.intake.writer import BATCH_BYTES, BATCH_COUNT, Writer
from nexjob_core.jobs.job import Job
from nexjob_core.maintenance.dedupe_keys import prune_dedupe_keys, received_sources
from nexjob_core.store import Put, Store
from nexjob_core.support.loop import Loop

log = logging.getLogger("nexjob")

RECEIVE_TIMEOUT = 0.5
PACE = 2.5
"""Commits start this many times their own length apart, up to `LONGEST_PACE`, so that messages gather."""
LONGEST_PACE = 0.005
REVIEW_INTERVAL = 2.0
PRUNE_INTERVAL = 60.0


class Intake:
    def __init__(
        self, store: Store, binding: Binding, jobs: Mapping[str, Job[..., Any]], heartbeat: Heartbeat
    ) -> None:
        self._store = store
        self._jobs = jobs
        self._binding = binding
        self._heartbeat = heartbeat
        self._flow = FlowControl(store, binding, heartbeat)
        self._maker = JobMaker(binding, {})
        self._invited = Invited(store, binding.app)
        self._writer = Writer(store, binding)
        self._paused_lag = PausedLag(store, binding)
        self._redeliveries = Redeliveries()
        self._source: Source | None = None
        self._unstored: Received | None = None
        self._written = 0
        """How many of that batch's deliveries are stored already."""
        self._unacked: Received | None = None
        self._paused = False
        self._store_failed = False
        self._reviewed_at = self._pruned_at = self._rest_until = -math.inf
        self.report = Reporter(binding, heartbeat.loop.wake)
        self.loop = Loop(f"The binding {binding.name}", self._step, finish=self._finish)

    @property
    def state(self) -> BindingState:
        return self.report.timed_state()

    def _step(self) -> float:
        self.report.step_began = time.monotonic()
        try:
            try:
                return self._receive(self._source) if self._source else self._open()
            except STORE_ERRORS as error:
                return self._wait_for_store(error)
        except BrokerBusy as busy:
            return self.report.throttled(busy)
        except Exception as error:
            return self._source_failed(error)
        finally:
            self.report.step_began = None

    def _open(self) -> float:
        """A source starts taking messages as it opens, so it is opened only when they can be stored."""
        binding, flow, store = self._binding, self._flow, self._store
        if self._heartbeat.started_at is None or not self._heartbeat.fresh:
            self.report.starting("It waits for its process's heartbeat to reach the store.")
            return 0.05
        flow.find_sources()
        flow.refuse_rival(flow.found)
        waiting = take_over(store, binding, flow.found)
        flow.review()
        if reason := flow.why_closed() or waiting:
            self.report.note_lag(self._paused_lag.read(self._heartbeat.id), is_open=False)
            self.report.resting(Phase.PAUSED, reason, caught_up=flow.is_paused)
            return 1
        self.report.note_lag(None)
        self._paused_lag = PausedLag(store, binding)  # so that a later pause shows no figure of this one
        if owner := flow.acquire():
            reason = f"Only one process may consume it, and {owner} does."
            self.report.resting(Phase.STANDBY, reason, caught_up=flow.is_caught_up(owner))
            return REVIEW_INTERVAL
        self._writer.probe()
        self.report.starting(f"It is connecting to {binding.trigger.connector!r}.")
        self._maker.declare(declared_settings(self._store, binding, self._jobs))
        self._source = binding.trigger.open(binding.context(store))
        self._paused, self._store_failed, self._reviewed_at = False, False, -math.inf
        return 0

    def _receive(self, source: Source) -> float:
        flow = self._flow
        if self._unacked is not None:
            self._ack(source, self._unacked)
        if self._unstored is not None:
            self._commit(source, self._unstored)
        elif self._store_failed:
            self._writer.probe()
        self._store_failed = False
        if time.monotonic() - self._reviewed_at >= REVIEW_INTERVAL:
            if not flow.has_lease():
                log.warning(
                    "%s is no longer the only allowed consumer, and stops consuming.", self._binding.name
                )
                self._close()
                return 0
            self._review(source)
        reason = flow.why_closed()
        self._set_paused(source, reason is not None)
        if reason:
            self._commit(source, self._take(source, BATCH_COUNT, 0.2))
        else:
            self._commit(source, self._take(source, flow.backlog.room(self._store), RECEIVE_TIMEOUT))
        status = source.status()
        self.report.note_lag(flow.share_of(status.lag))
        if reason:
            self.report.resting(Phase.PAUSED, reason, caught_up=flow.is_paused or status.caught_up)
        else:
            self.report.receiving(status)
            if status.ready:
                self._prune_old_ids()
        return max(self._rest_until - time.monotonic(), 0)

    def _review(self, source: Source) -> None:
        """Reads what others may have changed: a pause, the jobs' settings, and the stored positions."""
        self._flow.review()
        if not self._binding.trigger.partitioned and self.state.lag is not None:
            self._flow.count_consumers()
        self._maker.declare(declared_settings(self._store, self._binding, self._jobs))
        if not self._binding.positions(self._store).are_stored(source.positions()):
            log.info("%s seeks to its stored position, because that was moved.", self._binding.name)
            source.rewind()
        self._reviewed_at = time.monotonic()

    def _prune_old_ids(self) -> None:
        if time.monotonic() - self._pruned_at >= PRUNE_INTERVAL:
            binding, settings = self._binding, self._binding.settings
            sources = {*settings.named_sources, *self._flow.found}
            if settings.pattern is not None:  # a source that has been deleted may have left keys
                sources.update(
                    filter(settings.reads, received_sources(self._store, binding.app, settings.connector))
                )
            unfinished = prune_dedupe_keys(self._store, binding.app, *map(binding.qualified, sources))
            self._pruned_at = -math.inf if unfinished else time.monotonic()

    def _take(self, source: Source, count: float, timeout: float) -> Received:
        batch = source.receive(int(max(min(count, self._writer.limit), 1)), BATCH_BYTES, timeout)
        if not batch.positions:  # a log counts no deliveries
            self._redeliveries.received(batch.deliveries)
        self._written = 0
        return batch

    def _commit(self, source: Source, batch: Received) -> bool:
        self._unstored, began = batch, time.monotonic()
        try:
            self._write(batch)
        except Conflict:
            # Another process has changed its position or taken its lease. The next review finds out which.
            log.info(
                "%s discards a batch, because this process no longer owns its source.", self._binding.name
            )
            self._unstored, self._reviewed_at = None, -math.inf
            source.rewind()
            return False
        self._unstored = None
        if batch.deliveries:
            self._rest_until = began + min((time.monotonic() - began) * PACE, LONGEST_PACE)
        if batch.deliveries or batch.positions or batch.receipt is not None:
            self._ack(source, batch)
        return True

    def _ack(self, source: Source, batch: Received) -> None:
        self._unacked = batch
        source.ack(batch)
        self._unacked = None

    def _write(self, batch: Received) -> None:
        binding, deliveries = self._binding, batch.deliveries
        if binding.trigger.pattern is not None:
            self._flow.admit(delivery.source for delivery in deliveries)
        while not batch.positions and len(deliveries) - self._written > self._writer.limit:
            self._write_next(deliveries[self._written : self._written + self._writer.limit], [])
        puts = list(map(binding.positions(self._store).swap, batch.positions))
        if batch.gaps:
            puts.append(adding_gaps(self._store, binding.app, binding.name, batch.gaps, batch.lost))
        self._write_next(deliveries[self._written :], puts)
        for gap in batch.gaps:
            log.error("%s: %s", binding.name, gap)

    def _write_next(self, deliveries: Sequence[Delivery], puts: list[Put]) -> None:
        jobs = self._maker.jobs(
            deliveries, self._invited.names() if self._binding.tenant and deliveries else ()
        )
        if remark := self._maker.take_remark():
            self.report.remark(remark)
        self._writer.write(deliveries, jobs, puts + self._flow.lease.checks if jobs or puts else [])
        self._written += len(deliveries)
        if jobs:
            self._store.notify(self._binding.app)
            self._flow.backlog.add(len(jobs))
            if self._binding.route:
                self.report.routed(job.name for job in jobs)
        if deliveries:
            skipped = self._binding.skipped(len(deliveries), len(jobs))
            self.report.took(len(deliveries) - skipped, skipped)

    def _source_failed(self, error: Exception) -> float:
        wait = self.report.source_failed(error)
        with suppress(Exception):  # the first error is the one to report
            self._finish() if self._unstored is None and self._unacked is None else self._close()
        if pause := self._redeliveries.wait_after_failure():
            self.report.spares_deliveries(pause)
        return max(wait, pause)

    def _wait_for_store(self, error: Exception) -> float:
        wait = self.report.store_failed(error)
        self._store_failed, self._reviewed_at = True, -math.inf
        if self._source is None:
            return wait
        self._set_paused(self._source, True)
        if (batch := self._unstored) and batch.positions and len(batch.deliveries) > self._writer.limit:
            # Its positions hold only for the whole, so it cannot be split. The log is read again instead.
            self._unstored = None
            self._source.rewind()
        if not self._source.keep_alive(self._unstored or Received(), wait):
            self._unstored = None
        return 0

    def _set_paused(self, source: Source, paused: bool) -> None:
        if paused != self._paused:
            source.pause() if paused else source.resume()
            self._paused = paused

    def _finish(self) -> None:
        """Stores the messages that have already arrived, so that the broker need not deliver them again."""
        try:
            if (source := self._source) is not None:
                self._set_paused(source, True)
                if self._unacked is not None:
                    self._ack(source, self._unacked)
                source.finish_receiving()
                batch = self._unstored or self._take(source, BATCH_COUNT, 0)
                while self._commit(source, batch) and (batch.deliveries or batch.positions):
                    batch = self._take(source, BATCH_COUNT, 0)
        finally:
            self._close()

    def _close(self) -> None:
        source, self._source, self._unstored, self._unacked = self._source, None, None, None
        self.report.note_lag(None)
        try:
            if source is not None:
                source.close()
        finally:
            with suppress(*STORE_ERRORS):  # the lease then ends with our heartbeat, or we take it again
                self._flow.lease.give_up(self._store)
