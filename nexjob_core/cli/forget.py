"""`nexjob forget`."""

from typing import Annotated

import typer

from nexjob_core.cli.target import load_app, split_target
from nexjob_core.errors import ConfigError
from nexjob_core.fleet.values import Kind

_KINDS = ", ".join(Kind)


def forget(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[TARGET] KIND NAME",
            help=f"The app (or set NEXJOB_APP), then one of {_KINDS}, then its name.",
        ),
    ],
) -> None:
    """Stop listing something that has been removed from the code. Jobs and stored positions are kept."""
    target, (kind, name) = split_target(arguments, 2, "forget TARGET KIND NAME")
    if kind not in tuple(Kind):
        raise ConfigError(f"KIND must be one of {_KINDS}, not {kind!r}.")
    print(load_app(target).operator(via="cli").forget(Kind(kind), name))
