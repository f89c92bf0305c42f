"""Protobuf messages as bodies. Nothing here imports Protobuf: the user's own classes already have."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from nexjob_core.errors import BadMessage
from nexjob_core.messages.envelope import Envelope

# Protobuf's bytes do not name their type, and often parse as another. An unwrapper that knows what a body is
# says so in these coordinates.
SCHEMA_TYPE = "schema_type"
PROTOBUF_TYPE = "protobuf_type"


def is_protobuf_class(kind: Any) -> bool:
    module = sys.modules.get("google.protobuf.message")
    return (
        module is not None
        and isinstance(kind, type)
        and issubclass(kind, module.Message)
        and kind is not module.Message
    )


def serialized(message: Any) -> bytes:
    """Raises ValueError if it lacks a required field."""
    if not message.IsInitialized():
        raise ValueError(_lacks(message))
    body: bytes = message.SerializeToString()
    return body


def protobuf_reader(classes: Sequence[Any]) -> Callable[[bytes, Envelope], Any]:
    """Parses a body as the class that its schema names, or as the only class if it has no schema."""
    by_name = {kind.DESCRIPTOR.full_name: kind for kind in classes}
    only = classes[0] if len(by_name) == 1 else None
    wanted = " or ".join(by_name)

    def class_of(coordinates: dict[str, Any]) -> Any:
        if (name := coordinates.get(PROTOBUF_TYPE)) in by_name:
            return by_name[name]
        if name is not None:
            raise BadMessage(
                f"The body is a {name}, not a {wanted}. Add its class to the parameter's annotation."
            )
        if SCHEMA_TYPE in coordinates:
            raise BadMessage(
                f"The body's schema is {coordinates[SCHEMA_TYPE]}, so it is not a {wanted}. "
                "Annotate the parameter as a model or a dict."
            )
        if only is None:
            raise BadMessage(
                f"The body does not name its type, so it may be a {wanted}. Use Schema Registry, "
                "or route each type to a job of its own."
            )
        return only

    def read(body: bytes, envelope: Envelope) -> Any:
        kind = class_of(envelope.coordinates)
        try:
            message = kind.FromString(body)
        except Exception as error:  # Each of Protobuf's implementations has its own errors.
            # No field has the number 0, so no message starts as Schema Registry's prefixes do.
            is_framed = body[:1] in (b"\0", b"\1") and PROTOBUF_TYPE not in envelope.coordinates
            cure = " If its producer uses Schema Registry, give the trigger schema_registry=True."
            raise BadMessage(
                f"The body is not a {kind.DESCRIPTOR.full_name}: {error}.{cure if is_framed else ''}"
            ) from None
        if not message.IsInitialized():
            raise BadMessage(f"The body is incomplete: {_lacks(message)}.")
        return message

    return read


def _lacks(message: Any) -> str:
    return f"{message.DESCRIPTOR.full_name} requires {', '.join(message.FindInitializationErrors())}"
