"""The `nexjob` command.

Each command, or group of commands, is a module that this one registers. `target` finds the app that a command
is about. `serving` is the life of a process that runs triggers and workers. The commands that inspect or
change jobs only print what `nexjob_core.admin` returns.
"""

import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from nexjob_core.cli import bindings, dashboard, doctor, jobs, migrate, queues, schedules, send, serve, status
from nexjob_core.cli.audit import audit
from nexjob_core.cli.forget import forget
from nexjob_core.cli.output import plain
from nexjob_core.errors import NexJobError
from nexjob_core.support.plugins import load_plugin
from nexjob_core.support.text import one_line

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"nexjob {version('nexjob')}")
        raise typer.Exit


@cli.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Turn broker messages into durable jobs."""


def demo() -> None:
    """Send a few records through an embedded Kafka cluster, and watch them become jobs."""
    load_plugin("demo", "kafka")()


for command in (
    serve.run,
    serve.trigger,
    serve.worker,
    status.status,
    dashboard.dashboard,
    doctor.doctor,
    send.send,
    forget,
    audit,
    migrate.migrate,
    demo,
):
    cli.command()(command)
cli.add_typer(bindings.commands, name="bindings")
cli.add_typer(queues.commands, name="queues")
cli.add_typer(schedules.commands, name="schedules")
cli.add_typer(jobs.commands, name="jobs")


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is ours alone
        gc.freeze()  # or a short command would spend a quarter of its time collecting what it has imported
    try:
        # Left to itself, Typer draws a box around a mistake, folded over several lines.
        sys.exit(cli(arguments, prog_name="nexjob", standalone_mode=False))
    except typer.TyperException as error:
        if mistake := error.format_message():  # empty if no command was given, and the help has been shown
            print(f"nexjob: {plain(mistake)}", file=sys.stderr)
        sys.exit(error.exit_code)
    except typer.Abort:
        sys.exit("Aborted.")
    except NexJobError as error:
        sys.exit(f"nexjob: {plain(one_line(error))}")
