"""`nexjob bindings`."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from typing import Annotated

import typer
from msgspec.structs import replace

from nexjob_core.admin.operator import Operator
from nexjob_core.admin.search import moment
from nexjob_core.brokers import Place, SourceContext
from nexjob_core.cli.output import plain
from nexjob_core.cli.target import Target, load_apps, load_binding, split_target
from nexjob_core.errors import ConfigError
from nexjob_core.fleet.values import Kind
from nexjob_core.intake.binding import Binding
from nexjob_core.support.text import counted, did_you_mean

TOPICS_AT_ONCE = 8
TOPICS_NAMED = 10

commands = typer.Typer(
    no_args_is_help=True, help="Pause, resume, move and forget bindings, in every process at once."
)

TargetAndBinding = Annotated[
    list[str],
    typer.Argument(metavar="[TARGET] BINDING", help="The app (or set NEXJOB_APP), then the binding's name."),
]


@commands.command()
def pause(arguments: TargetAndBinding) -> None:
    """Stop taking messages. The broker keeps them, and jobs that are already stored go on."""
    _set_pause(arguments, "pause", True)


@commands.command()
def resume(arguments: TargetAndBinding) -> None:
    """Take messages again."""
    _set_pause(arguments, "resume", False)


@commands.command()
def seek(
    arguments: TargetAndBinding,
    to: Annotated[
        str,
        typer.Option(help="earliest, latest, a time, an age such as 2h, or offsets such as 0=1500,1=1320."),
    ],
    source: Annotated[str | None, typer.Option(help="Only this one of the binding's topics.")] = None,
) -> None:
    """Move a log's stored position. Messages that are read again make new jobs."""
    target, (name,) = split_target(arguments, 1, "bindings seek TARGET BINDING --to PLACE")
    place = _place(to)
    for app, binding in load_binding(target, name):
        context = binding.context(app.store)
        sources = _sources(binding, context, source, by_offset=isinstance(place, dict))
        with ThreadPoolExecutor(TOPICS_AT_ONCE) as threads:
            located = threads.map(partial(binding.trigger.locate, context, place=place), sources)
            positions = [position for of_one_source in located for position in of_one_source]
        # It overwrites whatever position is there by now, since a running trigger keeps changing it.
        puts = [replace(context.positions.swap(each), expected=None) for each in positions]
        chosen = {"binding": name, "to": place.isoformat() if isinstance(place, datetime) else to}
        chosen |= {} if source is None else {"source": source}
        with app.operator(via="cli").recorded("bindings seek", chosen) as record:
            app.store.put(puts)
            record.note = counted(len(positions), "position")
        print(f"Moved {counted(len(positions), 'position')} of {name}. Its triggers follow within seconds.")


@commands.command()
def forget(arguments: TargetAndBinding) -> None:
    """Stop listing a binding that has been removed. Its jobs and stored positions are kept."""
    name, operators = _named(arguments, "forget")
    print(*dict.fromkeys(operator.forget(Kind.BINDING, name) for operator in operators), sep="\n")


@commands.command()
def acknowledge(arguments: TargetAndBinding) -> None:
    """End the alert about a binding's gaps. The audit trail keeps what they were."""
    name, operators = _named(arguments, "acknowledge")
    print(*(plain(operator.acknowledge_gaps(name)) for operator in operators), sep="\n")


@commands.command()
def renew_id(target: Target = None) -> None:
    """Give a copy of a database an id of its own, so that it stays out of the original's Kafka group."""
    for app in load_apps(target):
        id = app.operator(via="cli").renew_id()
        print(f"The default group of {app.name} is now {app.name}.{id}. Restart its triggers.")


def _set_pause(arguments: list[str], verb: str, paused: bool) -> None:
    name, operators = _named(arguments, verb)
    print(*dict.fromkeys(operator.set_binding_paused(name, paused) for operator in operators), sep="\n")


def _named(arguments: list[str], verb: str) -> tuple[str, list[Operator]]:
    """The binding's name, and an operator for each of the target's apps that has it."""
    target, (name,) = split_target(arguments, 1, f"bindings {verb} TARGET BINDING")
    operators = [app.operator(via="cli") for app in load_apps(target)]
    known = {each: {*chain.from_iterable(each.names.bindings())} for each in operators}
    if not any(name in names for names in known.values()):
        raise ConfigError(f"There is no binding {name!r}. {did_you_mean(name, set().union(*known.values()))}")
    return name, [operator for operator, names in known.items() if name in names]


def _place(text: str) -> Place:
    if text == "earliest":
        return "earliest"
    if text == "latest":
        return "latest"
    if "=" in text:
        pairs = [pair.partition("=") for pair in text.split(",")]
        offsets = {part.strip(): offset.strip() for part, _, offset in pairs}
        if len(offsets) < len(pairs):
            raise ConfigError("--to names a partition twice. Give each one offset.")
        return offsets
    return datetime.fromtimestamp(
        moment(text, "Besides earliest, latest and offsets, --to", time.time()), UTC
    )


def _sources(binding: Binding, context: SourceContext, chosen: str | None, *, by_offset: bool) -> list[str]:
    sources = list(binding.trigger.find_sources(context))
    if not sources:
        raise ConfigError(f"No topic matches the pattern of {binding.name}, so there is nothing to move.")
    if chosen is not None and chosen not in sources:
        raise ConfigError(f"{binding.name} does not read {chosen!r}. {did_you_mean(chosen, sources)}")
    if chosen is None and by_offset and len(sources) > 1:
        named = ", ".join(sources[:TOPICS_NAMED])
        more = f" and {len(sources) - TOPICS_NAMED:,} more" if len(sources) > TOPICS_NAMED else ""
        raise ConfigError(f"Offsets belong to one topic. Say which with --source: {named}{more}.")
    return sources if chosen is None else [chosen]
