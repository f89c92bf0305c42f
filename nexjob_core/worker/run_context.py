"""The part of a run that needs no worker: its job, its trace, and what it means for the queue's breaker."""

from abc import abstractmethod
from contextlib import suppress
from contextvars import Context
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from nexjob_core.jobs.context import JobContext, current_trace
from nexjob_core.jobs.job import Job
from nexjob_core.messages.decoding import unwrapped
from nexjob_core.messages.envelope import Envelope, decode_envelope
from nexjob_core.store import Transition
from nexjob_core.telemetry import providers
from nexjob_core.telemetry.trace import Trace, trace_in

if TYPE_CHECKING:
    from sentry_sdk import Scope

    from nexjob_core.telemetry.spans import RunSpan, Tracer


class Stop(Enum):
    """Why a handler is told to stop."""

    REQUEUE = auto()
    """The worker is shutting down, or has lost the job."""
    TIMEOUT = auto()
    CANCEL = auto()


class RunContext(JobContext):
    job: Job[..., Any]
    stop: Stop | None = None
    canary = False
    dependency_failed: bool | None = None
    """For the queue's breaker. None if the attempt says nothing either way."""
    span: "RunSpan | None" = None
    sentry_scope: "Scope | None" = None
    _over = False
    """Whether its handler has returned."""
    _body: bytes | None = None
    _envelope: Envelope | None = None
    """Set once it has been decoded. Unwrapping changes it, since a wrapper may contain the headers."""

    @property
    @abstractmethod
    def workers_context(self) -> Context: ...

    @property
    def trace(self) -> Trace | None:
        return (self.span and self.span.trace) or self._origin()

    def begin_span(self, tracer: "Tracer") -> None:
        claim, client = self.claim, self.job.client
        self._body, envelope = claim.body, self.open_envelope()
        if envelope is not None and envelope.unwrap is not None:
            with suppress(Exception):  # `call` meets the error again, where the middleware sees it
                self._body, envelope.unwrap = unwrapped(claim.body, envelope, client.connectors), None
        self.span = tracer.begin(client.app, claim, self._origin())

    def end_span(self, transition: Transition) -> None:
        if (span := self.span) is not None:
            if transition.report is not None and transition.report.error is not None:
                span.fail(transition.report.error)
            span.end()

    def open_envelope(self) -> Envelope | None:
        self._envelope = None if self.claim.envelope is None else decode_envelope(self.claim.envelope)
        return self._envelope

    def _origin(self) -> Trace | None:
        envelope = self._envelope or self.open_envelope()
        return trace_in(envelope.headers) if envelope and envelope.headers else None

    def _onward_trace(self) -> Trace | None:
        """The trace for its follow-ups.

        A job of a batch has no span, so they stay in the trace that it came with.
        """
        if providers.tracer is None:
            return self.trace
        return (self._origin() if self.span is None else None) or current_trace() or self.trace
