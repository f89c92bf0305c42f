"""The arguments and options with which the `jobs` commands select jobs."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, cast

import typer

from nexjob_core.admin.filters import Filters
from nexjob_core.admin.found import FoundJobs
from nexjob_core.admin.search import A_TIME
from nexjob_core.admin.tenants import parse_tenant
from nexjob_core.app import App
from nexjob_core.cli.target import load_app
from nexjob_core.errors import ConfigError
from nexjob_core.store import State
from nexjob_core.support.text import parse_key

TargetAndIds = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[TARGET] [ID]...", show_default=False, help="The app (or set NEXJOB_APP), then job ids."
    ),
]


def app_and_ids(arguments: list[str] | None) -> tuple[App, list[int]]:
    words = list(arguments or ())
    target = words.pop(0) if words and not words[0].isdecimal() else os.environ.get("NEXJOB_APP")
    for word in words:
        if not word.isdecimal() or len(word) > 18:
            raise ConfigError(
                f"{word!r} is not a job's id. Ids are numbers, as `nexjob jobs list` shows them."
            )
    return load_app(target), [int(word) for word in words]


def select(
    arguments: TargetAndIds = None,
    state: Annotated[list[State] | None, typer.Option(help="In this state. May be repeated.")] = None,
    name: Annotated[list[str] | None, typer.Option(help="Of this job. May be repeated.")] = None,
    queue: Annotated[list[str] | None, typer.Option(help="In this queue. May be repeated.")] = None,
    binding: Annotated[str | None, typer.Option(help="Made by this binding.")] = None,
    source: Annotated[str | None, typer.Option(help="From this topic, queue or channel.")] = None,
    key: Annotated[str | None, typer.Option(help="With this message key, as `list` prints it.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Of this tenant, written as `list` prints it.")] = None,
    tag: Annotated[str | None, typer.Option(help="With this tag.")] = None,
    cause: Annotated[str | None, typer.Option(help="With this cause, as `status` gives it.")] = None,
    position: Annotated[
        str | None,
        typer.Option(help="At this place at the broker: 1234, 2:1234, orders:2:1234 or a message id."),
    ] = None,
    follows: Annotated[int | None, typer.Option(help="Created by the job with this id.")] = None,
    holding: Annotated[bool, typer.Option("--holding", help="Failed, and blocking their order key.")] = False,
    since: Annotated[str | None, typer.Option(help=f"Stored since {A_TIME}.")] = None,
    until: Annotated[str | None, typer.Option(help="Stored before a time or an age.")] = None,
    finished_since: Annotated[str | None, typer.Option(help="Finished since a time or an age.")] = None,
) -> FoundJobs:
    app, ids = app_and_ids(arguments)
    given = {
        "id": ids or None,
        "state": state or None,
        "name": name or None,
        "queue": queue or None,
        "binding": binding,
        "source": source,
        "key": None if key is None else parse_key(key),
        "tenant": None if tenant is None else parse_tenant(tenant),
        "tag": tag,
        "cause": cause,
        "position": position,
        "follows": follows,
        "holding": holding or None,
        "since": since,
        "until": until,
        "finished_since": finished_since,
    }
    filters = cast(Filters, {name: value for name, value in given.items() if value is not None})
    return app.operator(via="cli").find(filters, lambda name: f"--{name.replace('_', '-')}")


def selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the parameters of `select`, and passes it what they choose as its first argument."""
    shared = inspect.signature(select).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def with_selection(**given: Any) -> None:
        command(select(**{name: given.pop(name) for name in shared}), **given)

    with_selection.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    return with_selection
