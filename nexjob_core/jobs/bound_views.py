"""Chooses how to decode a message, for a job whose bindings decode in different ways."""

import pickle
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from nexjob_core.brokers.source import Trigger
from nexjob_core.errors import BadMessage, ConfigError
from nexjob_core.messages.decoding import Decoder, View


class _Bound(NamedTuple):
    sources: re.Pattern[str]
    decode: Decoder | None
    view: View


class Exported(NamedTuple):
    """A binding, as a worker describes it to a child process."""

    name: str
    sources: str
    decode: bytes | None
    """Pickled, which names the function. None if it has no name to import, as a lambda has not."""


class BoundViews:
    """A stored job has its binding's name and its source. Either may have changed, so both are tried."""

    def __init__(self, view_for: Callable[[Decoder | None], View]) -> None:
        self._view_for = view_for
        self._bindings: dict[str, _Bound] = {}
        self.any_decodes = False

    def add(self, binding: str, trigger: Trigger, decode: Decoder | None) -> None:
        self._add(binding, trigger.pattern or "|".join(map(re.escape, trigger.sources)), decode)

    def export(self) -> list[Exported]:
        bindings = self._bindings.items() if self.any_decodes else ()
        return [Exported(name, each.sources.pattern, _pickled(each.decode)) for name, each in bindings]

    def adopt(self, exported: Iterable[Exported]) -> None:
        """In a child process: adds the bindings that no module declares, such as a bindings file's."""
        for name, sources, decode in exported:
            if name in self._bindings:
                continue
            if decode is None:
                raise ConfigError(
                    f"With process=True, the binding {name} must be declared when its module is imported, "
                    "or its decode must be a function at the top level of a module."
                )
            self._add(name, sources, pickle.loads(decode))

    def _add(self, binding: str, sources: str, decode: Decoder | None) -> None:
        self._bindings[binding] = _Bound(re.compile(sources), decode, self._view_for(decode))
        self.any_decodes |= decode is not None

    def find(self, binding: str | None, source: str) -> View | None:
        """None if no binding here has that name or reads that source."""
        named = None if binding is None else self._bindings.get(binding)
        if named is not None and named.sources.fullmatch(source):
            return named.view
        readers = {name: each for name, each in self._bindings.items() if each.sources.fullmatch(source)}
        if not readers:
            return None if named is None else named.view
        first, *others = readers.values()
        if any(other.decode != first.decode for other in others):
            raise BadMessage(
                f"This job's binding, {binding}, no longer exists, and {' and '.join(readers)} decode "
                f"{source} in different ways. Give the right one name={binding!r} until its jobs have run."
            )
        return first.view


def _pickled(decode: Decoder | None) -> bytes | None:
    try:
        return pickle.dumps(decode)
    except Exception:  # An object's own __reduce__ may raise anything.
        return None
