"""Finds jobs by what people type: a time, or a place at a broker."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import chain

from msgspec.structs import replace

from nexjob_core.errors import ConfigError
from nexjob_core.messages.envelope import Envelope, message_envelope
from nexjob_core.store import JobDetails, JobRow, Store, Where
from nexjob_core.store.hashes import broker_ref_of

A_TIME = "a time, such as 2025-03-01T09:00, or an age, such as 15m, 2h or 7d"
MOST_AT_ONE_OFFSET = 10_000
BODIES_AT_ONCE = 200
BYTES_AT_ONCE = 4 * 2**20

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def moment(text: str, what: str, now: float, zone: tzinfo | None = None) -> float:
    """An age is counted back from `now`. A time with no zone is in `zone`, or else local.

    It takes both as the dashboard shows them: `5 min ago`, and `2025-03-01 09:00:00 UTC`.
    """
    typed = " ".join(text.split())
    if age := re.fullmatch(r"(\d{1,5}) ?(s|m|min|h|d)(?: ago)?", typed):
        return max(now - int(age[1]) * _UNITS[age[2]], 0.0)
    try:
        parsed = datetime.fromisoformat(re.sub(r" ?UTC$", "+00:00", typed))
        return parsed.replace(tzinfo=parsed.tzinfo or zone).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(f"{what} takes {A_TIME}, not {text!r:.80}.") from None


def at_position(store: Store, where: Where, position: str) -> Where:
    """Narrows a selection to a message id, or to `[source:][partition:]offset`."""
    whole = replace(where, broker_ref=broker_ref_of(position))
    parts = re.fullmatch(r"(?:(.+?):)??(?:([0-9]+):)?([^:]+)", position)
    if not parts or not (parts[1] or parts[2]) or store.find(whole, limit=1):
        return whole
    source, partition, offset = parts.groups()
    jobs = store.find(replace(where, broker_ref=broker_ref_of(offset)), limit=MOST_AT_ONE_OFFSET)
    ids = [
        details.job.id
        for details, envelope in envelopes(store, where.app, jobs)
        if source in (None, envelope.source)
        and partition in (None, str(envelope.coordinates.get("partition")))
    ]
    return replace(where, ids=tuple(ids))


def position_of(envelope: Envelope) -> str:
    """A message's place, as far as `at_position` tells places apart."""
    parts = (envelope.source, envelope.coordinates.get("partition"), envelope.coordinates.get("offset"))
    return ":".join(str(part) for part in parts if part is not None)


def envelopes(store: Store, app: str, jobs: Sequence[JobRow]) -> Iterator[tuple[JobDetails, Envelope]]:
    for details in chain.from_iterable(with_bodies(store, app, jobs)):
        if envelope := message_envelope(details.envelope):
            yield details, envelope


def with_bodies(store: Store, app: str, jobs: Sequence[JobRow]) -> Iterator[list[JobDetails]]:
    """The jobs' details, a few at a time, so that their bodies are never all in memory."""
    ids = [job.id for job in jobs]
    sizes = store.body_sizes(ids) if ids else {}
    chunk, size = [], 0
    for id in ids:
        chunk.append(id)
        size += sizes.get(id, 0)
        if len(chunk) >= BODIES_AT_ONCE or size >= BYTES_AT_ONCE or id == ids[-1]:
            yield store.details(app, chunk)
            chunk, size = [], 0
