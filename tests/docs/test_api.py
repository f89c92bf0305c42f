"""Holds the reference to the code.

On any page, a table headed `Name(...)` lists parameters, and one headed `Name` a class's members.
"""

import dataclasses
import pkgutil
import re
from datetime import timedelta
from importlib.metadata import entry_points
from inspect import Parameter, signature

import pytest

import nexjob_core as core
from nexjob_core import dashboard, testing
from nexjob_core.admin.filters import Filters
from nexjob_core.jobs.calls import Options
from nexjob_core.jobs.job import JobOptions
from nexjob_core.policies.retention import DEFAULT_RETENTION
from tests.docs.pages import MANUAL

API = MANUAL["api"]
TABLES = [table for page in MANUAL.values() for table in page.tables if table.head[0].spans]
CONNECTORS = [plugin.load() for plugin in entry_points(group="nexjob.connectors")]
TRIGGERS = [plugin.load() for plugin in entry_points(group="nexjob.triggers")]
POLICIES = [core.Batch, core.Breaker, core.Idempotency, core.Retention, core.Retry, core.Throttle]

CALLABLES = {
    "app.bind": core.App.bind,
    "app.find": Filters,
    "app.running": core.App.running,
    "app.schedule": core.App.schedule,
    "@app.job": JobOptions,
    "job.using": Options,
} | {
    kind.__name__: kind
    for kind in [
        core.App,
        core.Route,
        testing.Harness,
        dashboard.Dashboard,
        *POLICIES,
        *CONNECTORS,
        *TRIGGERS,
    ]
}

# The classes whose members users touch, each with those members that are only for the engine.
CLASSES = {
    core.App: {"declarations", "declared", "declared_queues", "operator", "store"},
    core.FoundJobs: {
        "asked_to_stop",
        "consequences",
        "filters",
        "left_in_back_off",
        "pages",
        "perform",
        "proposal",
        "selection",
    },
    core.FoundJob: set(),
    core.FoundAttempt: set(),
    core.Outcome: set(),
    core.Job: {"close", "items_of", "keep_of"},
    core.JobHandle: {"app"},
    core.JobContext: {"follow_with", "trace"},
    core.BatchContext: set(dir(core.JobContext)) - {"publish"},
    core.Message: set(),
    core.DeadLetter: set(),
    testing.Harness: set(),
    testing.Published: set(),
    testing.StoredJob: set(),
}

UNSTATED = object()


def _table(heading):
    [table] = [table for table in TABLES if re.fullmatch(heading, table.head[0].spans[0])]
    return table


def _parameters(function):
    """The default of each named parameter, with None for none."""
    if function in (JobOptions, Options, Filters):
        return dict.fromkeys(function.__optional_keys__)
    if function is core.Retention:
        return dataclasses.asdict(DEFAULT_RETENTION)
    return {
        name: None if each.default is Parameter.empty else each.default
        for name, each in signature(function).parameters.items()
        if name != "self" and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def _value(cell):
    """That of a cell which is one expression. Words, or a name in code, describe what None comes to."""
    try:
        return (
            eval(cell.text, {"timedelta": timedelta, **vars(core)}) if cell.spans == [cell.text] else UNSTATED
        )
    except (NameError, SyntaxError):
        return UNSTATED


def _agrees(stated, real):
    if stated is UNSTATED:
        return real in (None, ()) or callable(real)
    if isinstance(stated, core.Retention):
        return stated.over(DEFAULT_RETENTION) == real
    return (tuple(stated) if isinstance(stated, list) else stated) == real


def _behaviour(**options):
    job = core.App("shop").job(**options)(print)
    return {
        name: value for name, value in vars(job).items() if name not in ("client", "_declare", "signature")
    }


def _check_call(written, function):
    """`written` is as in `wait(timeout=60)`."""
    name, _, parameters = written.removesuffix(")").partition("(")
    if parameters == "...":
        assert any(known.endswith(f".{name}") for known in CALLABLES), f"{written} has no table"
    else:
        stated = _parameters(eval(f"lambda {parameters}: None"))
        assert list(stated.items()) == list(_parameters(function).items()), written


def test_it_lists_every_public_name_and_no_other():
    modules, brokers, *_ = API.tables
    listed = {(row[0].text, name) for row in modules.rows for name in row[1].spans}

    assert listed == {(each.__name__, name) for each in (core, testing, dashboard) for name in each.__all__}
    assert {pkgutil.resolve_name(cell.text) for row in brokers.rows for cell in row[1:]} == {
        *CONNECTORS,
        *TRIGGERS,
    }


@pytest.mark.parametrize("name", CALLABLES)
def test_it_has_every_parameter_with_its_default_and_no_other(name):
    table, real = _table(rf"{re.escape(name)}\(.*\)"), _parameters(CALLABLES[name])
    rows = zip(table.rows, table.column("Default"), strict=True)
    stated = {parameter: _value(default) for row, default in rows for parameter in row[0].spans}
    in_heading = set(re.findall(r"\w+(?=, )", table.head[0].spans[0]))

    assert stated.keys() | in_heading == real.keys()
    if name == "@app.job":
        assert _behaviour(**{k: v for k, v in stated.items() if v is not UNSTATED}) == _behaviour()
    else:
        assert {k: v for k, v in real.items() if not _agrees(stated.get(k, UNSTATED), v)} == {}


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_it_has_every_member_with_its_signature_and_no_other(kind):
    written = {span.partition("(")[0]: span for row in _table(kind.__name__).rows for span in row[0].spans}
    public = {name for name in dir(kind) if not name.startswith("_")} - CLASSES[kind]
    assigned = (
        {*kind.__init__.__code__.co_names, *kind.__annotations__} if "__init__" in vars(kind) else set()
    )

    assert public <= written.keys() <= public | assigned
    for name, span in written.items():
        assert callable(getattr(kind, name, None)) == span.endswith(")"), span
        if span.endswith(")"):
            _check_call(span, getattr(kind, name))


def test_it_has_every_destination_and_no_other():
    [table] = [table for table in API.tables if table.head[0].text == "Connector"]
    written = {connector.text: methods.spans for connector, methods in table.rows}

    assert written.keys() == {kind.__name__ for kind in CONNECTORS}
    for kind in CONNECTORS:
        for span, method in zip(written[kind.__name__], kind.destinations, strict=True):
            assert span.startswith(f"{method}(")
            _check_call(span, getattr(kind, method))


def test_it_has_every_error_and_state_and_no_other():
    def first_column(page, heading):
        [table] = [table for table in MANUAL[page].tables if table.head[0].text == heading]
        return {row[0].text for row in table.rows}

    errors = {name for name in core.__all__ if getattr(core, name) in core.NexJobError.__subclasses__()}

    assert first_column("api", "Error") == errors
    assert first_column("jobs", "State") == set(core.State)
