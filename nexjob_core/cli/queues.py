"""`nexjob queues`."""

from typing import Annotated

import typer

from nexjob_core.admin.operator import Operator
from nexjob_core.admin.tenants import parse_tenant
from nexjob_core.cli.target import load_app, split_target

commands = typer.Typer(no_args_is_help=True, help="Pause and resume queues, in every process at once.")

TargetAndQueue = Annotated[
    list[str], typer.Argument(metavar="[TARGET] QUEUE", help="The app (or set NEXJOB_APP), then the queue.")
]


@commands.command()
def pause(arguments: TargetAndQueue) -> None:
    """Start no more of a queue's jobs. Those that are running finish."""
    operator, name = _queue(arguments, "pause")
    print(operator.set_queue_paused(name, True))


@commands.command()
def resume(arguments: TargetAndQueue) -> None:
    """Start a paused queue's jobs again."""
    operator, name = _queue(arguments, "resume")
    print(operator.set_queue_paused(name, False))


@commands.command()
def reset(
    arguments: TargetAndQueue,
    tenant: Annotated[
        str | None, typer.Option(help="Only for this tenant, written as `status` prints it.")
    ] = None,
) -> None:
    """Close a queue's circuit breaker now, for all its tenants or for one."""
    operator, name = _queue(arguments, "reset")
    print(operator.reset_breaker(name, None if tenant is None else parse_tenant(tenant)))


def _queue(arguments: list[str], verb: str) -> tuple[Operator, str]:
    target, (name,) = split_target(arguments, 1, f"queues {verb} TARGET QUEUE")
    return load_app(target).operator(via="cli"), name
