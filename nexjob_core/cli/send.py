"""`nexjob send`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer

from nexjob_core.admin.recording import Recording
from nexjob_core.app import App
from nexjob_core.brokers import Delivery
from nexjob_core.cli.target import load_apps, load_binding, split_target
from nexjob_core.errors import ConfigError, NexJobError
from nexjob_core.intake.binding import Binding
from nexjob_core.intake.handover import take_over
from nexjob_core.intake.job_maker import JobMaker, declared_settings
from nexjob_core.intake.writer import BATCH_BYTES, BATCH_COUNT
from nexjob_core.messages.encoding import LARGEST_CALL
from nexjob_core.store import Duplicate
from nexjob_core.support.text import counted, parse_key


def send(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[TARGET] BINDING FILE",
            help="BINDING may be a topic that it reads. FILE may be - for standard input.",
        ),
    ],
    lines: Annotated[bool, typer.Option("--lines", help="Send each non-blank line as one message.")] = False,
    key: Annotated[str | None, typer.Option(help="The message's key.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(help="A header, as name=value. May be repeated.")
    ] = None,
) -> None:
    """Feed a file to a binding as if it were a message, with no broker."""
    target, (name, file) = split_target(arguments, 2, "send TARGET BINDING FILE")
    headers = list(map(_header, header or ()))
    key_bytes = None if key is None else parse_key(key)
    bindings = _readers(target, name) or load_binding(target, name)
    for app, binding in bindings:
        if reason := take_over(app.store, binding, [binding.source_for(name)]):
            raise ConfigError(f"{name} takes no message yet. {reason}")
    makers = [JobMaker(binding, declared_settings(app.store, binding, app.jobs)) for app, binding in bindings]
    ids: list[int] = []
    skipped = duplicates = 0
    with _telling_of(ids), ExitStack() as stack:
        records = [stack.enter_context(_recorded(app, binding, file)) for app, binding in bindings]
        for chunk in _chunks(_bodies(file, bindings[0][1].encoding if lines else None)):
            for (app, binding), maker, record in zip(bindings, makers, records, strict=True):
                trigger, source = binding.trigger, binding.source_for(name)
                # So that a handler that reads them runs, though no broker has numbered this message.
                coordinates: dict[str, int | None] = {"partition": 0} if trigger.partitioned else {}
                coordinates[trigger.ref_coordinate] = None
                deliveries = [
                    Delivery(source, body, key_bytes, headers, time.time(), coordinates, key_bytes)
                    for body in chunk
                ]
                stored = app.store.enqueue(maker.jobs(deliveries))
                ids += (new := [id for id in stored if isinstance(id, int)])
                skipped += binding.skipped(len(chunk), len(stored))
                duplicates += sum(isinstance(id, Duplicate) for id in stored) // binding.jobs_a_message
                app.store.notify(app.name)
                record.took(len(new))
    for maker in makers:
        if remark := maker.take_remark():
            print(remark, file=sys.stderr)
    print(f"Stored job {ids[0]}." if len(ids) == 1 else f"Stored {counted(len(ids), 'job')}.")
    if skipped or duplicates:
        print(f"Skipped {counted(skipped, 'message')}, and dropped {counted(duplicates, 'duplicate')}.")


@contextmanager
def _telling_of(ids: list[int]) -> Iterator[None]:
    """Adds to an error how many jobs were stored before it."""
    try:
        yield
    except NexJobError as error:
        raise (
            type(error)(f"{error} Stored before that: {counted(len(ids), 'job')}.") if ids else error
        ) from None


def _recorded(app: App, binding: Binding, file: str) -> AbstractContextManager[Recording]:
    """The key and the headers are parts of the message, so they stay out of the audit trail."""
    return app.operator(via="cli").recorded("send", {"binding": binding.name, "file": file}, takes_jobs=True)


def _readers(target: str | None, source: str) -> list[tuple[App, Binding]]:
    """The bindings that read a source, unless one is named after it."""
    every = [(app, binding) for app in load_apps(target) for binding in app.bindings.values()]
    if any(binding.name == source for _, binding in every):
        return []
    return [(app, binding) for app, binding in every if binding.settings.reads(source)]


def _header(text: str) -> tuple[str, bytes]:
    name, found, value = text.partition("=")
    if not found:
        raise ConfigError(f"--header takes name=value, not {text!r}.")
    return name, os.fsencode(value)


def _chunks(bodies: Iterator[bytes]) -> Iterator[list[bytes]]:
    chunk: list[bytes] = []
    size = 0
    for body in bodies:
        chunk.append(body)
        if len(chunk) >= BATCH_COUNT or (size := size + len(body)) >= BATCH_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _bodies(file: str, encoding: str | None) -> Iterator[bytes]:
    """The whole file, or with an encoding, each of its lines."""
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else Path(file).open("rb") as stream:
            if encoding is None:
                yield _bounded(stream.read(LARGEST_CALL + 1))
                return
            text = TextIOWrapper(stream, encoding)
            for line in iter(lambda: text.readline(LARGEST_CALL + 1), ""):
                if "\0" in line:  # it is valid UTF-8, but is what UTF-16 with no mark looks like
                    raise UnicodeError
                # The mark and the line ends belong to the file, and to none of its messages.
                if (line := line.removeprefix("\ufeff").removesuffix("\n")).strip():
                    yield _bounded(line.encode(encoding))
    except UnicodeError:
        raise ConfigError(
            f"{file} is not {encoding} text, which is the binding's encoding. Save it as {encoding}."
        ) from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None


def _bounded(body: bytes) -> bytes:
    if len(body) > LARGEST_CALL:
        raise ConfigError(f"A message cannot be over {LARGEST_CALL >> 20} MiB.")
    return body
