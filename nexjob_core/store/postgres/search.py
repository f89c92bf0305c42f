"""A selection of jobs as a query and its arguments, and the rows that come back as values."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from nexjob_core.store.hashes import key_hash
from nexjob_core.store.sql import begins_at_inputs
from nexjob_core.store.values import FINAL, Attempt, JobDetails, JobRow, State, Where


def query(verb: str, where: Where, newest_first: bool = False) -> str:
    origin = "inputs" if _needs_inputs(where) else "types"
    if verb == "find" and where.tag is not None and not _needs_inputs(replace(where, tag=None)):
        origin = "tag"
    return f"{verb}_from_{origin}{' desc' if newest_first else ''}"


def arguments(where: Where, **page: int | None) -> dict[str, object]:
    fields, wanted = msgspec.structs.asdict(where).items(), State if where.states is None else where.states
    states = [state for state in wanted if where.finished_since is None or state in FINAL]
    may_be_entry = where.cause is None and not where.holds_key
    may_be_unstarted = may_be_entry and not where.attempted
    return {
        **{name: list(map(str, value)) if isinstance(value, tuple) else value for name, value in fields},
        "key_hash": key_hash(where.key),
        # Says which tables can match, so that the planner leaves the other out.
        "finished": list({state in FINAL for state in states}),
        # Which of the log's entries can match.
        "started": may_be_entry and where.attempted is not False and State.PROCESSING in states,
        "enqueued": may_be_unstarted and State.ENQUEUED in states,
        "waiting": may_be_unstarted and State.WAITING in states,
        "above": None,
        "below": None,
        **page,
    }


def _needs_inputs(where: Where) -> bool:
    """Only the inputs' index has the jobs of a tenant that have succeeded."""
    may_have_succeeded = where.states is None or State.SUCCEEDED in where.states
    return begins_at_inputs(where) or (where.tenant is not None and may_have_succeeded)


def job_row(row: Sequence[Any]) -> JobRow:
    id, claim_token, queue, name, state, attempt, priority, binding, key, tags, *rest = row
    return JobRow(
        id, claim_token, queue, name, State(state), attempt, priority, binding, key, tuple(tags or ()), *rest
    )


def job_details(row: Sequence[Any]) -> JobDetails:
    *job, body, envelope, reports, progress, trimmed, parents, head, broker_ref = row
    attempts = msgspec.json.decode(reports, type=tuple[Attempt, ...])
    return JobDetails(
        job_row(job), body, envelope, attempts, progress, trimmed, tuple(parents), head, broker_ref
    )
