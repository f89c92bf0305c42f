"""Makes a binding's jobs of its messages."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache
from hashlib import blake2b
from operator import attrgetter
from typing import Any, NamedTuple

from nexjob_core.brokers.source import Delivery
from nexjob_core.fleet.processes import job_settings
from nexjob_core.fleet.values import JobSettings
from nexjob_core.intake.binding import Binding
from nexjob_core.intake.field import Selector, described
from nexjob_core.intake.json_fields import Spelt, Value
from nexjob_core.intake.message_reader import MessageReader
from nexjob_core.intake.route import SKIP, Skip
from nexjob_core.jobs.job import Job
from nexjob_core.jobs.outbound import outbound_queue
from nexjob_core.maintenance.dedupe_keys import dedupe_scope
from nexjob_core.messages.envelope import Envelope, encode_envelope, tagged
from nexjob_core.store import DedupeKey, NewJob, Store
from nexjob_core.store.hashes import broker_ref_of, order_hash_of, scope_of
from nexjob_core.support import validation
from nexjob_core.support.text import storable, tenant_text

_IF_LACKING = {
    "ordered": "keep only the order of their broker's key",
    "dedupe": "make a job each time that they are sent",
    "tenant": "share one tenant",
}


class _Target(NamedTuple):
    name: str
    to: str | None
    queue: str
    priority: int
    order_scope: bytes
    stream: int | None
    dedupe_scope: str
    dedupe_salt: bytes
    event_salt: bytes
    aliases: tuple[str, ...]


def declared_settings(
    store: Store, binding: Binding, jobs: Mapping[str, Job[..., Any]]
) -> dict[str, JobSettings]:
    """The settings of a binding's jobs: from `jobs` if all are there, or else as workers declared them."""
    if jobs.keys() >= set(binding.jobs):
        return {name: jobs[name].settings for name in binding.jobs}
    return job_settings(store, binding.app)


class JobMaker:
    def __init__(self, binding: Binding, declared: Mapping[str, JobSettings]) -> None:
        self._binding = binding
        self._read = MessageReader(binding).read if any(binding.selectors) else None
        self._lacked: set[str] = set()
        self.declare(declared)

    def declare(self, declared: Mapping[str, JobSettings]) -> None:
        """Takes the jobs' present settings."""
        binding = self._binding
        self._targets: Callable[[str], list[_Target]] = cache(
            lambda source: [
                _target(binding, source, index, declared) for index in range(len(binding.targets))
            ]
        )

    def take_remark(self) -> str | None:
        """Says which headers and fields some messages have lacked since the last call."""
        lacked, self._lacked = self._lacked, set()
        sentences = [
            f"Some messages have no {described(getattr(self._binding, option))}, and {effect}."
            for option, effect in _IF_LACKING.items()
            if option in lacked
        ]
        return " ".join(sentences) or None

    def jobs(self, deliveries: Sequence[Delivery], invited: Container[str] = ()) -> list[NewJob]:
        """Raises StoreUnavailable while a server that is needed to read their fields is down.

        A job with a tenant may go to a log only if its name is `invited`.
        """
        binding, targets, lacked = self._binding, self._targets, self._lacked
        app, encoding, skip_null = binding.app, binding.encoding, binding.tombstones == "skip"
        trigger, read = binding.trigger, self._read
        unwrap = (trigger.unwrap, trigger.connector.name) if trigger.unwrap else None
        routes, orders, dedupes, has_tenants = map(bool, binding.selectors)
        brokers_key = _brokers_key_reader(binding.ordered)
        hash_of, tenant_of = cache(order_hash_of), cache(tenant_text)
        route_value = order_value = id_value = tenant_value = unfit = event_id = tenant = None
        jobs = []
        for delivery in deliveries:
            body, source, identity = delivery.body, delivery.source, delivery.identity
            if body is None and skip_null:
                continue
            chosen, key, unreadable = targets(source), brokers_key(delivery), delivery.unreadable
            if read is not None:
                (route_value, order_value, id_value, tenant_value), unfit = read(delivery)
                if unfit is not None and unreadable is None:
                    unreadable = unfit.reason
                if routes:
                    is_unsure = delivery.unreadable is not None or (unfit is not None and unfit.hides_route)
                    index = self._choice(route_value)
                    if index is SKIP and not is_unsure:
                        continue
                    if index is None and unreadable is None:
                        unreadable = self._no_route(route_value)
                    chosen = [chosen[index if isinstance(index, int) else 0]]
                if order_value is not None:
                    key = _as_bytes(order_value)
                elif orders and unreadable is None:
                    lacked.add("ordered")
                if dedupes:
                    # A message that fails here takes no id, so that it can be mended and sent again.
                    event_id = _event_id(id_value) if unreadable is None else None
                    if event_id is None and unreadable is None and body is not None:
                        lacked.add("dedupe")
                if has_tenants:
                    tenant = "" if tenant_value is None else tenant_of(tenant_value)
                    if tenant_value is None and unreadable is None and body is not None:
                        lacked.add("tenant")
            envelope = Envelope(source, encoding, delivery.timestamp, delivery.coordinates)
            if delivery.headers:
                envelope.headers = [(tagged(name), tagged(value)) for name, value in delivery.headers]
            if unreadable is not None:
                envelope.unreadable = storable(unreadable, 4000)
            envelope.unwrap, envelope.dead_letters = unwrap, binding.dead_letters
            envelope.properties = delivery.properties or None
            ref = delivery.coordinates.get(trigger.ref_coordinate)
            broker_ref = None if ref is None else broker_ref_of(ref)
            for (
                name,
                envelope.to,
                queue,
                priority,
                scope,
                stream,
                dedupe_in,
                salt,
                event_salt,
                aliases,
            ) in chosen:
                order_hash = None if key is None else hash_of(scope, key)
                job = NewJob(
                    app,
                    queue,
                    name,
                    body,
                    encode_envelope(envelope),
                    delivery.key,
                    order_hash,
                    binding.name,
                    priority,
                )
                job.broker_ref, job.stream, job.aliases = broker_ref, stream, aliases
                # A job has one dedupe key. A redelivery repeats the event's id, so that covers both.
                if event_id is not None:
                    job.dedupe_key = DedupeKey(
                        dedupe_in, blake2b(event_salt + event_id, digest_size=16).digest()
                    )
                elif identity is not None:
                    job.dedupe_key = DedupeKey(dedupe_in, blake2b(salt + identity, digest_size=16).digest())
                if tenant is not None and envelope.to is None:
                    job.tenant, job.stream = tenant, stream if name in invited else None
                jobs.append(job)
        return jobs

    def _choice(self, value: Value) -> int | Skip | None:
        route = self._binding.route
        assert route is not None
        return route.default if value is None else route.choices.get(_as_bytes(value), route.default)

    def _no_route(self, value: Value) -> str:
        assert self._binding.route is not None
        text = None if value is None else _as_bytes(value)[:100].decode(errors="backslashreplace")
        shown = "is missing" if text is None else f"is {text!r}"
        return f"No route takes this message: its {described(self._binding.route.by)} {shown}."


def _brokers_key_reader(ordered: bool | Selector) -> Callable[[Delivery], bytes | None]:
    if ordered == "partition":
        return lambda delivery: b"%d" % delivery.coordinates["partition"]
    return attrgetter("order_key") if ordered else lambda delivery: None


def _as_bytes(value: str | bytes | int) -> bytes:
    """7 and "7" are alike here, so that a key stays in order when producers write it in both ways."""
    return value if isinstance(value, bytes) else str(value).encode("utf-8", "replace")


def _event_id(value: Value) -> bytes | None:
    """Two ids that are taken for one lose a message. So 7 is not "7", and an empty or partial id is none."""
    if type(value) is str:
        value = value.encode("utf-8", "surrogatepass")
    if isinstance(value, bytes):
        return b'"' + value if value else None
    if value is None or (isinstance(value, Spelt) and not value.is_complete):
        return None
    return b"#" + _as_bytes(value)


def _target(binding: Binding, source: str, index: int, declared: Mapping[str, JobSettings]) -> _Target:
    (name, to, aliases), connector = binding.targets[index], binding.trigger.connector.name
    settings = declared.get(name) or JobSettings(validation.queue_name(binding.app, None), 0, 0)
    dedupe_in = dedupe_scope(binding.app, binding.qualified(source))
    # No one log could keep the jobs of an ordered route in order, since they share keys whatever their names.
    shares_keys = binding.ordered and binding.shares_keys and to is None
    # The index, not the name, so that a redelivery is still known after a job is renamed.
    place = str(0 if binding.route else index)
    return _Target(
        name,
        to,
        (binding.queue or settings.queue) if to is None else outbound_queue(binding.app),
        settings.priority,
        scope_of(binding.app, connector, source, *binding.key_scope(binding.targets[index])),
        None if shares_keys else order_hash_of(scope_of(connector), source.encode()),
        dedupe_in,
        scope_of(dedupe_in, place),
        scope_of(dedupe_in, repr(binding.dedupe), place),
        aliases,
    )
