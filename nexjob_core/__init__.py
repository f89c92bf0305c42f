"""Durable jobs from broker messages.

This module gathers the names that users import. The packages beside it are layers.
docs/project/architecture.md lists them, and each one's `__init__` says what it does.
"""

from nexjob_core.admin.found import FoundJobs, Outcome
from nexjob_core.admin.found_job import FoundAttempt, FoundJob
from nexjob_core.app import App
from nexjob_core.brokers import Destination
from nexjob_core.errors import (
    BadArguments,
    BadMessage,
    BrokerError,
    ConfigError,
    NexJobError,
    RetryLater,
    SchemaError,
    StoreUnavailable,
)
from nexjob_core.intake.field import Field
from nexjob_core.intake.route import SKIP, Route
from nexjob_core.jobs.calls import Call
from nexjob_core.jobs.context import BatchContext, JobContext, current_batch, current_job
from nexjob_core.jobs.dead_letter import DeadLetter
from nexjob_core.jobs.handle import JobFailed, JobHandle
from nexjob_core.jobs.job import Job
from nexjob_core.messages.message import Message
from nexjob_core.messages.properties import Properties
from nexjob_core.policies.batch import Batch
from nexjob_core.policies.breaker import Breaker
from nexjob_core.policies.http import retry_after, transient_http_error
from nexjob_core.policies.idempotency import Idempotency
from nexjob_core.policies.retention import Retention
from nexjob_core.policies.retry import Retry
from nexjob_core.policies.throttle import Throttle
from nexjob_core.store import State

__all__ = [
    "SKIP",
    "App",
    "BadArguments",
    "BadMessage",
    "Batch",
    "BatchContext",
    "Breaker",
    "BrokerError",
    "Call",
    "ConfigError",
    "DeadLetter",
    "Destination",
    "Field",
    "FoundAttempt",
    "FoundJob",
    "FoundJobs",
    "Idempotency",
    "Job",
    "JobContext",
    "JobFailed",
    "JobHandle",
    "Message",
    "NexJobError",
    "Outcome",
    "Properties",
    "Retention",
    "Retry",
    "RetryLater",
    "Route",
    "SchemaError",
    "State",
    "StoreUnavailable",
    "Throttle",
    "current_batch",
    "current_job",
    "retry_after",
    "transient_http_error",
]
