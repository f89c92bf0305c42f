"""Finds the app that a command is about."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from nexjob_core.app import App
from nexjob_core.app.loader import import_app
from nexjob_core.bindings_file import BindingsFile
from nexjob_core.errors import ConfigError
from nexjob_core.intake.binding import Binding
from nexjob_core.support.text import did_you_mean

_HELP = "The app, as module:attribute, or a bindings file."

Target = Annotated[str | None, typer.Argument(envvar="NEXJOB_APP", show_default=False, help=_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load_apps(
    target: str | None, *, code: bool | None = False, brokers: bool = False, only: Collection[str] = ()
) -> list[App]:
    """The target's app, and then any others that its file binds for.

    `code` and `brokers` say what the command needs of a file: the jobs' module (None: if it names one), and
    every connector. With `only`, other bindings are left out.
    """
    if not target:
        raise ConfigError("No app is named. Give one, such as shop:app or nexjob.toml, or set NEXJOB_APP.")
    if target.lower().endswith(".toml"):
        file = BindingsFile(Path(target))
        apps = file.apps(code=file.names_a_module if code is None else code, brokers=brokers, only=only)
    else:
        apps = [import_app(target, Path.cwd())]
    if only:
        known = [name for app in apps for name in app.bindings]
        for name in set(only).difference(known):
            raise ConfigError(f"There is no binding {name!r}. {did_you_mean(name, known)}")
        for app in apps:
            app.bindings = {name: binding for name, binding in app.bindings.items() if name in only}
    for app in apps:
        app.program = (target.removesuffix(":app"), *sorted(only))
    return apps


def load_app(target: str | None) -> App:
    return load_apps(target)[0]


def load_binding(target: str | None, name: str) -> list[tuple[App, Binding]]:
    """The bindings of that name: one, unless a file binds the same source for several apps."""
    return [(app, app.bindings[name]) for app in load_apps(target, brokers=True, only=[name]) if app.bindings]


def split_target(arguments: list[str], wanted: int, usage: str) -> tuple[str | None, list[str]]:
    """Parts a command's arguments into the target, which NEXJOB_APP may supply, and `wanted` more."""
    if len(arguments) == wanted + 1:
        return arguments[0], arguments[1:]
    if len(arguments) == wanted and (target := os.environ.get("NEXJOB_APP")):
        return target, arguments
    raise ConfigError(f"Write: nexjob {usage}")
