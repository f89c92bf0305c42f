"""Gives one identity to the errors that one fix would cure.

It is made of types, lines of code and status codes, and never of a message, which may hold an id.
"""

import linecache
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any

from nexjob_core.errors import causes
from nexjob_core.support.frames import is_library

_WORD = re.compile(r"[A-Za-z][A-Za-z0-9._]{0,59}")
_SQLSTATE = re.compile(r"[0-9A-Z]{5}")


def identity(error: BaseException, frames: TracebackType | None, package: str) -> tuple[str, str]:
    """Also returns its code, if it has one.

    `package` is the handler's. It is the app's own even if it is installed among the libraries.
    """
    stack = list(walk_tb(frames))
    own = [each for each in stack if _is_own(each[0], package)]
    places = [_place(*each) for each in dict.fromkeys(own[-1:] + stack[-1:])]
    root = causes(error)[-1]
    wrapped = () if root is error else (type_name(root),)
    code = _code(error) or (_code(root) if wrapped else "")
    return ascii((type_name(error), places, *wrapped)) + code, code


def type_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _is_own(frame: FrameType, package: str) -> bool:
    module = frame.f_globals.get("__name__")
    return (isinstance(module, str) and module.partition(".")[0] == package) or _is_own_file(
        frame.f_code.co_filename
    )


@lru_cache(maxsize=4096)
def _is_own_file(filename: str) -> bool:
    return not is_library(filename)


def _place(frame: FrameType, number: int | None) -> tuple[object, ...]:
    code = frame.f_code
    linecache.lazycache(code.co_filename, frame.f_globals)
    return code.co_name, *_line(code.co_filename, code.co_firstlineno, number or 0)


@lru_cache(maxsize=4096)
def _line(filename: str, first: int, number: int) -> tuple[object, ...]:
    """Its text, which survives edits elsewhere, and how many like it come before it in its function."""
    text = linecache.getline(filename, number).strip()
    twins = sum(linecache.getline(filename, earlier).strip() == text for earlier in range(first, number))
    return (text, twins) if twins else (text,)


def _http_status(value: object) -> object:
    return int(value) if isinstance(value, int) and 100 <= value < 600 else None


def _text(pattern: re.Pattern[str], value: object) -> object:
    return value if type(value) is str and pattern.fullmatch(value) else None


_READERS: tuple[Callable[[Any], object], ...] = (
    lambda error: _http_status(error.status_code),  # most SDKs, and Starlette
    lambda error: _http_status(error.response.status_code),  # httpx and requests
    lambda error: _http_status(error.status),  # aiohttp and urllib
    lambda error: _http_status(error.http_status),  # Stripe
    lambda error: _text(_WORD, error.response["Error"]["Code"]),  # botocore
    lambda error: _text(_SQLSTATE, error.sqlstate),
    lambda error: error.errno if type(error) is OSError and type(error.errno) is int else None,
)


def _code(error: BaseException) -> str:
    """It is one of a few values, so it cannot split one fault into thousands of causes."""
    for read in _READERS:
        with suppress(BaseException):  # any attribute of a handler's exception may raise
            if (code := read(error)) is not None:
                return str(code)
    return ""
