"""Makes the job that carries an outbound message. Its connector's sender runs it."""

import time
from collections.abc import Iterable
from typing import Any

from nexjob_core.fleet.values import SENDER_PREFIX
from nexjob_core.messages.envelope import Envelope, encode_envelope, tagged
from nexjob_core.messages.properties import StoredProperties
from nexjob_core.store import Keep, NewJob
from nexjob_core.store.hashes import order_hash_of, scope_of


def outbound_queue(app: str) -> str:
    return f"{app}.outbound"


def sender_name(connector: str) -> str:
    return SENDER_PREFIX + connector


def is_outbound(job: NewJob) -> bool:
    return job.name.startswith(sender_name(""))


def outbound_job(
    app: str,
    connector: str,
    address: str,
    body: bytes | None,
    key: bytes | None,
    headers: Iterable[tuple[str, Any]],
    keep: Keep = Keep.ALL,
    properties: StoredProperties | None = None,
) -> NewJob:
    """`keep` is what is kept of the publishing job after success.

    No more than that is kept of the message.
    """
    envelope = Envelope(
        "", "utf-8", time.time(), {}, [(tagged(n), tagged(v)) for n, v in headers], to=address
    )
    envelope.keep = None if keep is Keep.ALL else keep
    envelope.properties = properties or None
    order_hash = None if key is None else order_hash_of(scope_of(app, "publish", connector, address), key)
    return NewJob(
        app, outbound_queue(app), sender_name(connector), body, encode_envelope(envelope), key, order_hash
    )
