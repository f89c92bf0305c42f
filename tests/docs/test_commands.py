"""Holds the manual's command lines, and its reference of commands, to the real ones. It runs none."""

import re
import shlex
import tomllib
from itertools import dropwhile, takewhile

import pytest
from typer.main import get_command

from nexjob_core.cli import cli
from tests.docs.pages import MANUAL, ROOT

TOP = get_command(cli)
REFERENCE = MANUAL["commands"]
ABOUT_OTHER_PROGRAMS = {"benchmarks", "chaos", "deploying", "tuning"}


def _commands(group, path=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, (*path, name))
        else:
            yield " ".join((*path, name)), command


def _options(command):
    return [each for each in command.params if each.param_type_name == "option" and not each.hidden]


COMMANDS = dict(_commands(TOP))
FLAGS = {"--help"} | {flag for it in (TOP, *COMMANDS.values()) for each in _options(it) for flag in each.opts}


def _resolve(words):
    """The command or group that the words begin with, and the rest."""
    command = TOP
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        assert words[0] in command.commands, f"There is no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def _invocations(script):
    """The arguments of each `nexjob` in a script, whether it follows variables or a pipe."""
    for line in script.replace("\\\n", " ").splitlines():
        for part in re.split(r" \| | && |; ", line.partition(" #")[0]) if "nexjob " in line else ():
            words = list(dropwhile(lambda word: re.match(r"\w+=", word), shlex.split(part)))
            if words[:1] == ["nexjob"]:
                yield list(takewhile(lambda word: word not in ("<", ">", "&"), words[1:]))


def _code(page):
    return [*page.blocks("sh"), *page.spans]


LINES = [
    pytest.param(words, id=f"{name}: {' '.join(words)}")
    for name, page in MANUAL.items()
    for block in page.blocks("sh")
    for words in _invocations(block.text)
]


@pytest.mark.parametrize("words", LINES)
def test_a_command_line_parses(words):
    command, rest = _resolve(words)

    given = command.make_context("nexjob", rest).params

    assert command in COMMANDS.values()
    for each in command.params:
        # These take their words as one list, and count them only when they run.
        if each.nargs == -1 and not each.metavar.endswith("..."):
            assert len(given[each.name]) == len(each.metavar.split()), each.metavar


@pytest.mark.parametrize("name", MANUAL)
def test_the_commands_and_flags_in_the_text_exist(name):
    for span in MANUAL[name].spans:
        flags = set(re.findall(r"(?<!\S)--[\w-]+", span.text))
        if re.match(r"nexjob [a-z-]", span.text):
            command, _ = _resolve(list(takewhile(str.islower, span.text.split()[1:])))
            assert flags <= {"--help", *(flag for each in _options(command) for flag in each.opts)}, (
                span.place
            )
        elif span.text.startswith("--") and name not in ABOUT_OTHER_PROGRAMS:
            assert flags <= FLAGS, span.place


def test_the_reference_has_every_command_with_its_arguments_and_no_other():
    [table] = [table for table in REFERENCE.tables if table.head[0].text == "Command"]

    def usage(command):
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        return " ".join(each.metavar or f"[{each.name.upper()}]" for each in arguments)

    assert {name: row[1].text for row in table.rows for name in row[0].spans} == {
        name: usage(command) for name, command in COMMANDS.items()
    }


def test_the_reference_has_every_option_with_its_default_and_no_other():
    stated = {
        (name, option.split()[0]): default.spans
        for table in REFERENCE.tables
        if table.head[0].text.startswith("Options")
        for row, of, default in zip(table.rows, table.column("Of"), table.column("Default"), strict=True)
        for option in row[0].spans
        for name in of.spans or table.head[0].spans
    }

    def shown(option):
        default = option.show_default if isinstance(option.show_default, str) else option.default
        return [str(getattr(default, "value", default))] if default and default != "all" else []

    assert stated == {
        (name, flag): shown(option)
        for name, command in COMMANDS.items()
        for option in _options(command)
        for flag in option.opts
    }


def test_the_reference_has_every_variable_and_the_manual_no_other():
    files = [*ROOT.glob("nexjob_core/**/*.py"), *ROOT.glob("nexjob_pytest/*.py")]
    source = "".join(file.read_text() for file in files)
    read = {*re.findall(r"\bNEXJOB_[A-Z_]*[A-Z]\b", source)}
    [table] = [table for table in REFERENCE.tables if table.head[0].text == "Variable"]
    named = {
        name
        for page in MANUAL.values()
        for code in _code(page)
        for name in re.findall(r"NEXJOB_\w+", code.text)
    }

    assert {name for row in table.rows for name in row[0].spans} == read
    assert {name for name in named - read if not name.startswith("NEXJOB_TEST_")} == set()  # the suite's own


def test_the_extras_and_make_targets_exist():
    code = "\n".join(each.text for page in MANUAL.values() for each in _code(page))
    extras = {name for listed in re.findall(r"'(?:nexjob|\.)\[(.+?)\]'", code) for name in listed.split(",")}
    targets = set(re.findall(r"^make ([a-z][\w-]*)", code, re.MULTILINE))
    [phony] = re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)

    assert (
        extras
        == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    )
    assert set() < targets <= set(phony.split())
