"""Runs an app's middleware around one call of a handler."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, cast

from nexjob_core.errors import ConfigError, traceback_of
from nexjob_core.jobs.context import JobContext


class Middleware:
    """It drives the generators itself: `contextmanager` writes to the exception, which may be frozen."""

    def __init__(self) -> None:
        self._entered: list[Generator[Any, None, Any]] = []

    def enter(self, functions: Iterable[Callable[[JobContext], Iterator[None]]], job: JobContext) -> None:
        for function in functions:
            generator = cast(Generator[Any, None, Any], function(job))
            if next(generator, self) is self:
                raise ConfigError(f"The middleware {function.__name__} did not yield. It must yield once.")
            self._entered.append(generator)

    def enter_outermost(self, generator: Generator[None, None, None]) -> None:
        """Adds one while the handler is running. It is left after all the others."""
        next(generator)
        self._entered.insert(0, generator)

    def leave(self, error: BaseException | None) -> BaseException | None:
        """The error that is left once each middleware has seen it, and may have replaced or swallowed it."""
        try:
            while self._entered:
                error = _resume(self._entered.pop(), error)
            return error
        finally:
            del error  # its traceback may lead to this frame, and the cycle would keep the handler's locals


def _resume(generator: Generator[Any, None, Any], error: BaseException | None) -> BaseException | None:
    traceback = None if error is None else traceback_of(error)
    try:
        next(generator) if error is None else generator.throw(error)
        generator.close()
        return ConfigError("A middleware must yield only once.")
    except StopIteration:
        return None
    except BaseException as raised:
        # Python turns a StopIteration that leaves a generator into a RuntimeError.
        is_stop = issubclass(type(error), StopIteration) and type(raised) is RuntimeError
        if error is None or not (raised is error or (is_stop and raised.__cause__ is error)):
            return raised
        return BaseException.with_traceback(error, traceback)
    finally:
        del error, traceback
