"""`nexjob schedules`."""

from typing import Annotated

import typer

from nexjob_core.admin.operator import Operator
from nexjob_core.cli.target import load_app, split_target

commands = typer.Typer(
    no_args_is_help=True, help="Run, pause and resume schedules, in every process at once."
)

TargetAndSchedule = Annotated[
    list[str],
    typer.Argument(metavar="[TARGET] SCHEDULE", help="The app (or set NEXJOB_APP), then the schedule."),
]


@commands.command()
def run(arguments: TargetAndSchedule) -> None:
    """Enqueue a schedule's job now."""
    operator, name = _schedule(arguments, "run")
    id, _ = operator.run_schedule(name)
    print(f"Stored job {id}.")


@commands.command()
def pause(arguments: TargetAndSchedule) -> None:
    """Skip a schedule's occurrences."""
    operator, name = _schedule(arguments, "pause")
    print(operator.set_schedule_paused(name, True))


@commands.command()
def resume(arguments: TargetAndSchedule) -> None:
    """Go on from a paused schedule's next occurrence."""
    operator, name = _schedule(arguments, "resume")
    print(operator.set_schedule_paused(name, False))


def _schedule(arguments: list[str], verb: str) -> tuple[Operator, str]:
    target, (name,) = split_target(arguments, 1, f"schedules {verb} TARGET SCHEDULE")
    return load_app(target).operator(via="cli"), name
