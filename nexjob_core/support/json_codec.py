"""JSON to and from annotated types: whatever msgspec knows, and Pydantic's types.

Nothing here imports Pydantic unless the user's own types come from it.
"""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple, cast, get_args, get_origin, get_type_hints
from uuid import UUID

import msgspec

Decode = Callable[[Any], Any]
"""Takes JSON. Raises msgspec.DecodeError, whose text does not quote it."""

_SCALARS = (bytes, bytearray, datetime, date, time, timedelta, Decimal, UUID)


class Codec(NamedTuple):
    """How the values of one annotation are stored and read back."""

    encode: Callable[[Any], bytes]
    decode: Decode


def to_json(value: Any) -> bytes:
    """Raises ValueError for what JSON would silently lose: NaN, infinity and Pydantic's secrets."""
    stored = _encode(value)
    if b"null" in stored or b"*****" in stored:  # which is what those become
        for part in _values_in(value):
            if isinstance(part, float) and not math.isfinite(part):
                raise ValueError(f"JSON has no {part}")
            if _is_secret(part) and b"*****" in stored:
                raise ValueError(
                    f"a {type(part).__name__} would become asterisks; to send it, use its get_secret_value()"
                )
    return stored


def message_json(value: Any) -> bytes:
    """As `to_json`, for another program, which knows a Pydantic dataclass's fields by their aliases."""
    stored = to_json(value)
    if "pydantic.dataclasses" in sys.modules and any(
        _is_pydantic_dataclass(type(v)) for v in _values_in(value)
    ):
        return _encode(_by_alias(value))
    return stored


def message_decoder(annotation: Any) -> Decode:
    """Raises TypeError if the type cannot come from JSON."""
    if not _needs_pydantic(annotation):
        try:
            return _msgspec_decoder(annotation)
        except TypeError:
            if not _mentions_pydantic(annotation):
                raise
    return _pydantic_decoder(_adapter(annotation))


def argument_codec(annotation: Any) -> Codec:
    """Raises TypeError if the type cannot come from JSON.

    The stored form is msgspec's for every type that it can read. Pydantic then only checks its constraints.
    """
    try:
        decode = _msgspec_decoder(annotation)
    except TypeError:
        if not _mentions_pydantic(annotation):
            raise
        adapter = _adapter(annotation)
        return Codec(
            lambda value: adapter.dump_json(value, round_trip=True, by_alias=True, warnings=False),
            _pydantic_decoder(adapter),
        )
    if not _needs_pydantic(annotation):
        return Codec(to_json, decode)
    validate = _adapter(annotation).validate_python

    def decode_and_validate(stored: Any) -> Any:
        # Pydantic does not check an instance, and in JSON it would measure bytes by their base64. So it is
        # given dicts.
        fields = msgspec.to_builtins(value := decode(stored), builtin_types=_SCALARS, enc_hook=dict)
        try:
            validate(fields, strict=False, by_name=True)
        except ValueError as error:
            raise msgspec.ValidationError(_without_input(error)) from None
        return value

    return Codec(to_json, decode_and_validate)


def pydantic_complaint(error: Exception) -> str | None:
    """What is wrong, without the input, if it is one of Pydantic's validation errors."""
    module = sys.modules.get("pydantic_core")
    return _without_input(error) if module and isinstance(error, module.ValidationError) else None


def check_unchanged(sent: Any, received: Any) -> None:
    """Raises TypeError if JSON has changed the value, as it does a date that has no annotation."""
    if sent == received or _are_one_moment(sent, received):
        return
    alike = type(sent) is type(received) or any(
        isinstance(sent, kind) and isinstance(received, kind)
        for kind in (dict, list | tuple, set | frozenset)
    )
    if not alike:
        raise TypeError(
            f"a value of type {type(sent).__name__} would arrive as {type(received).__name__}; "
            "annotate it with the type that it has"
        )
    before, after = _parts(sent), _parts(received)
    if before is None or after is None or len(before) != len(after):
        raise TypeError(f"a value of type {type(sent).__name__} would not come back from JSON as it is")
    for pair in zip(before, after, strict=True):
        check_unchanged(*pair)


def _are_one_moment(sent: Any, received: Any) -> bool:
    """In the hour when clocks change, Python's == says that equal times in different zones differ."""
    if not isinstance(sent, datetime | time) or type(sent) is not type(received):
        return False
    return sent.isoformat() == received.isoformat()


def _parts(value: Any) -> Sequence[Any] | None:
    """The values inside a container or a model, or None for any other value."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=_encode)
    kind = type(value)
    if _is_model(kind):
        return [*(getattr(value, name) for name in kind.model_fields), value.__pydantic_extra__]
    names = _field_names(kind)
    return None if names is None else [getattr(value, name) for name in names]


def _field_names(kind: Any) -> Iterable[str] | None:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    return cast(Iterable[str] | None, getattr(kind, "__struct_fields__", None))


def _values_in(value: Any) -> Iterator[Any]:
    """The value and all inside it, each once. A model's excluded field may lead back to the model."""
    unseen, seen = [value], {}
    while unseen:
        yield (value := unseen.pop())
        if type(value) not in (str, int, float) and id(value) not in seen:
            seen[id(value)] = value
            unseen += _parts(value) or ()


def _types_in(annotation: Any) -> Iterator[Any]:
    """The annotation, and each type and constraint within it. A Pydantic model looks after its own."""
    unseen, classes = [annotation], set[type]()
    while unseen:
        yield (part := unseen.pop())
        unseen += get_args(part)
        kind = get_origin(part) or part
        if isinstance(kind, type):
            if kind not in classes and not _is_model(kind):
                classes.add(kind)
                with suppress(NameError):  # msgspec or Pydantic then names what is missing
                    unseen += get_type_hints(kind, include_extras=True).values()
        elif hasattr(kind, "__supertype__"):  # a NewType
            unseen.append(kind.__supertype__)
        elif hasattr(kind, "__value__") and kind not in classes:  # a `type` statement
            classes.add(kind)
            unseen.append(kind.__value__)


def _is_model(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")


def _is_pydantic_dataclass(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_validator__") and not _is_model(kind)


def _is_secret(value: Any) -> bool:
    return hasattr(value, "get_secret_value")


def _needs_pydantic(annotation: Any) -> bool:
    """Whether it has aliases or constraints that msgspec would pass over."""
    return "pydantic" in sys.modules and any(
        _is_pydantic_dataclass(part) or type(part).__module__.startswith(("pydantic", "annotated_types"))
        for part in _types_in(annotation)
        if not _is_model(part)
    )


def _mentions_pydantic(annotation: Any) -> bool:
    return _needs_pydantic(annotation) or any(
        hasattr(part, "__get_pydantic_core_schema__") for part in _types_in(annotation)
    )


def _adapter(annotation: Any) -> Any:
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return TypeAdapter(annotation)
    except PydanticUserError:
        raise TypeError("it mixes Pydantic's types with a type that Pydantic cannot read") from None


def _pydantic_decoder(adapter: Any) -> Decode:
    def decode(stored: Any) -> Any:
        try:
            return adapter.validate_json(stored if isinstance(stored, str) else bytes(stored))
        except ValueError as error:
            raise msgspec.ValidationError(_without_input(error)) from None

    return decode


def _msgspec_decoder(annotation: Any) -> Decode:
    msgspec.json.schema(annotation, schema_hook=_vet)  # it visits every type inside
    return msgspec.json.Decoder(annotation, dec_hook=_load).decode


def _vet(kind: type) -> dict[str, Any]:
    if kind is not object and not _is_model(kind):
        raise TypeError(f"{kind.__name__} cannot be read from JSON")
    return {"type": "object"}


def _load(kind: Any, value: Any) -> Any:
    try:
        return value if kind is object else kind.model_validate_json(_encode(value))
    except ValueError as error:
        raise ValueError(_without_input(error)) from None


def _without_input(error: Any) -> str:
    """A validation error as text. Pydantic's own text quotes the input, which must not reach the log."""
    return "; ".join(
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}".removeprefix(": ")
        for each in error.errors(include_input=False)
    )


def _by_alias(value: Any) -> Any:
    if _is_pydantic_dataclass(type(value)):
        return _dump(value)
    if isinstance(value, dict):
        return {name: _by_alias(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_by_alias, value))
    if dataclasses.is_dataclass(value):
        return {field.name: _by_alias(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def _dump(value: Any) -> Any:
    if _is_model(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    if not hasattr(value, "__pydantic_validator__") and not hasattr(value, "__get_pydantic_core_schema__"):
        raise TypeError(f"a value of type {type(value).__name__} cannot be stored as JSON")
    return msgspec.Raw(_adapter_of_class(type(value)).dump_json(value, by_alias=True, round_trip=True))


_adapter_of_class: Callable[[type], Any] = cache(_adapter)
_encode = msgspec.json.Encoder(enc_hook=_dump).encode
