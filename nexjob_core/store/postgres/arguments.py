"""Turns values into the forms in which the schema's functions take them."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from operator import attrgetter

import msgspec
from psycopg.postgres import types

from nexjob_core.store.postgres.cursors import START, Range
from nexjob_core.store.values import Grant, Progress

_BLOBS, _TEXTS = types["bytea"].oid, types["text"].oid
_length = struct.Struct("!i").pack
_NULL = _length(-1)
to_json = msgspec.json.Encoder().encode


def as_json(value: object) -> str:
    return to_json(value).decode()


def _hash_of(*parts: object) -> int:
    return int.from_bytes(blake2b(to_json(parts), digest_size=8).digest(), signed=True)


@lru_cache(maxsize=4096)
def job_type_id(app: str, queue: str, name: str) -> int:
    return _hash_of(app, queue, name)


@lru_cache(maxsize=4096)
def log_id(job_type: int, priority: int, binding: str | None, has_tenant: bool) -> int:
    return _hash_of(job_type, priority, binding, has_tenant)


def progress_columns(progress: Sequence[Progress]) -> list[object]:
    progress = sorted(progress, key=attrgetter("id"))
    return [
        literal([each.id for each in progress]),
        literal([each.claim_token for each in progress]),
        blobs([each.value for each in progress]),
    ]


def grants_argument(grants: Mapping[int, Grant], cursors: Mapping[Range, int]) -> str:
    """`grants` are by the id of the job type."""
    queues = _ranks(grant.queue for grant in grants.values())
    sources = _ranks(grant.source for grant in grants.values())
    return as_json(
        [
            {
                "job_type": job_type,
                "queue": queues[grant.queue],
                "source": sources[grant.source],
                "most": grant.limit,
                "per_key": grant.per_key,
                "after": cursors.get((job_type, None), START),
            }
            for job_type, grant in grants.items()
        ]
    )


def _ranks(names: Iterable[str]) -> dict[str, int]:
    return {name: rank for rank, name in enumerate(dict.fromkeys(names))}


def tenants_columns(job_type: int, limits: Mapping[str, int], cursors: Mapping[Range, int]) -> list[object]:
    """The fields of a `nexjob_store.tenant_grant`."""
    return [
        job_type,
        texts([tenant.encode() for tenant in limits]),
        literal(list(limits.values())),
        literal([cursors.get((job_type, tenant), START) for tenant in limits]),
    ]


def literal(items: Sequence[float | str | None]) -> str | None:
    """For numbers, nulls and plain words, JSON's list is PostgreSQL's array but for its brackets."""
    return None if _all_null(items) else f"{{{to_json(items)[1:-1].decode()}}}"


def masks(items: Iterable[int]) -> str:
    """An array of `bit(128)`."""
    return "{" + ",".join([f"x{mask:032x}" for mask in items]) + "}"


def blobs(items: Sequence[bytes | None]) -> bytes | None:
    return _array(_BLOBS, items)


def texts(items: Sequence[bytes | None]) -> bytes | None:
    return _array(_TEXTS, items)


def _array(item_type: int, items: Sequence[bytes | None]) -> bytes | None:
    """An array in binary form. psycopg's general list adapter is several times slower."""
    if _all_null(items):
        return None
    # Dimensions, may hold nulls, item type, size, lower bound; then each item after its length.
    parts = [struct.pack("!5i", 1, 1, item_type, len(items), 1)] * (1 + 2 * len(items))
    parts[1::2] = [_NULL if item is None else _length(len(item)) for item in items]
    parts[2::2] = [item or b"" for item in items]
    return b"".join(parts)


def _all_null(items: Sequence[object]) -> bool:
    return not items or (items[0] is None and items.count(None) == len(items))
