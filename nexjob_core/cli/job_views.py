"""How jobs are shown."""

from datetime import UTC, datetime
from textwrap import indent
from typing import Any

import msgspec

from nexjob_core.admin.overview import progress_text
from nexjob_core.admin.tenants import tenant_label
from nexjob_core.cli.output import as_text, console, local_time, plain, print_table, state_text
from nexjob_core.jobs.context import Notes, read_notes
from nexjob_core.messages.envelope import message_envelope
from nexjob_core.store import Attempt, JobDetails, JobRow, State
from nexjob_core.support.text import key_text
from nexjob_core.telemetry.trace import trace_of

LONGEST_BODY = 4000
LONGEST_KEY = 200


def print_rows(jobs: list[JobRow], stopping: set[int]) -> None:
    has_tenants = any(job.tenant is not None for job in jobs)
    print_table(
        ["id", "job", "queue", *["tenant"] * has_tenants, "state", "attempts", "key", "stored"],
        (
            [
                str(job.id),
                job.name,
                job.queue,
                *[_tenant(job)] * has_tenants,
                state_text(job.state) + ", asked to stop" * (job.id in stopping),
                job.attempt,
                job.key and key_text(job.key[:LONGEST_KEY]) + "…" * (len(job.key) > LONGEST_KEY),
                local_time(job.created_at),
            ]
            for job in jobs
        ),
    )


def print_details(details: JobDetails, is_stopping: bool = False) -> None:
    job, body, notes = details.job, details.body, read_notes(details.progress)
    envelope, trace = message_envelope(details.envelope), trace_of(details.envelope)
    facts: list[tuple[str, object]] = [
        ("cancel", "it has been asked to stop, and may yet finish" if is_stopping else None),
        ("queue", job.queue),
        ("tenant", _tenant(job)),
        ("attempts", job.attempt),
        ("priority", job.priority or None),
        ("tags", ", ".join(job.tags) or None),
        ("key", None if job.key is None else key_text(job.key)),
        ("holds", "its key, until it is retried, cancelled or deleted" if job.holds_key else None),
        ("cause", job.cause),
        ("behind", details.head),
        ("emitted by", job.follows),
        ("waits for", ", ".join(map(str, details.parents[:20])) or None),
        ("progress", progress_text(notes)),
        (
            "checkpoint",
            None if notes.checkpoint == Notes().checkpoint else as_text(bytes(notes.checkpoint)[:400]),
        ),
        ("binding", job.binding),
        ("stored", local_time(job.created_at)),
        ("due", local_time(job.run_at) if job.state is State.SCHEDULED else None),
        ("started", local_time(job.started_at)),
        ("finished", local_time(job.finished_at)),
        ("worker", job.worker),
        ("trace", trace and trace.id),
    ]
    if envelope is not None:
        message = envelope.message(body, job.key)
        facts += [
            ("to", envelope.to),
            ("source", message.source or None),
            ("sent", message.timestamp),
            *envelope.facts.items(),
        ]
        facts += [("header", f"{name}: {value!r}") for name, value in message.headers]
    console().print(f"Job {job.id}, {job.name}:", state_text(job.state), style="bold")
    shown = [(name, value) for name, value in facts if value is not None]
    width = max(len(name) for name, _ in shown)
    _print_indented("\n".join(f"{name:{width}}  {value}" for name, value in shown))
    _print_heading("Arguments" if envelope is None else "Body")
    absent = "(dropped when the job succeeded)" if details.trimmed else "(null)"
    _print_indented(absent if body is None else as_text(body[:LONGEST_BODY]) or "(empty)")
    if body is not None and len(body) > LONGEST_BODY:
        _print_indented(f"… {len(body):,} bytes in all; --body writes them.")
    for attempt in details.attempts:
        _print_attempt(attempt)


def row_json(job: JobRow, is_stopping: bool) -> dict[str, Any]:
    fields = _with_times(msgspec.structs.asdict(job))
    return {**fields, "key": None if job.key is None else key_text(job.key), "stopping": is_stopping}


def details_json(details: JobDetails, is_stopping: bool = False) -> dict[str, Any]:
    """Bytes are shown as text, with escapes where they are not UTF-8."""
    fields = row_json(details.job, is_stopping)
    fields |= {"body": _readable(details.body), "trimmed": details.trimmed, "parents": details.parents}
    fields["progress"] = msgspec.structs.asdict(read_notes(details.progress))
    if trace := trace_of(details.envelope):
        fields["trace"] = trace.id
    if envelope := message_envelope(details.envelope):
        message = envelope.message(None, None)
        for name in ("source", "timestamp", "coordinates", "headers"):
            fields[name] = _readable(getattr(message, name))
        if envelope.properties:
            fields["properties"] = _readable(envelope.properties)
    fields["attempts"] = [_with_times(msgspec.structs.asdict(attempt)) for attempt in details.attempts]
    return fields


def _tenant(job: JobRow) -> str | None:
    return None if job.tenant is None else tenant_label(job.tenant)


def _print_attempt(attempt: Attempt) -> None:
    what = f"Attempt {attempt.number}, ended" if attempt.number else "Ended"
    _print_heading(f"{what} {local_time(attempt.finished_at)}")
    for line in attempt.logs:
        _print_indented(line)
    if error := attempt.error:
        _print_indented(error.traceback.rstrip() or f"{error.type}: {error.message}")
    if (result := attempt.result) is not None:
        _print_heading("Result")
        _print_indented(result[:LONGEST_BODY])
        if len(result) > LONGEST_BODY:
            _print_indented(f"… {len(result):,} characters in all; --json has them.")


def _print_heading(text: str) -> None:
    console().print(f"\n{text}", style="bold")


def _print_indented(text: str) -> None:
    print(indent(plain(text), "  "))


def _with_times(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: datetime.fromtimestamp(value, UTC) if name.endswith("_at") and value is not None else value
        for name, value in fields.items()
        if name not in ("claim_token", "order_hash")
    }


def _readable(value: object) -> object:
    match value:
        case bytes():
            return as_text(value)
        case str():
            return as_text(value.encode(errors="surrogatepass"))
        case list() | tuple():
            return [_readable(item) for item in value]
        case dict():
            return {_readable(name): _readable(item) for name, item in value.items()}
    return value
