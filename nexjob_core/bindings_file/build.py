"""Makes apps, connectors and bindings of the file's tables."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nexjob_core.app import App
from nexjob_core.app.loader import import_app
from nexjob_core.bindings_file.functions import function_named
from nexjob_core.bindings_file.table import MissingVariable, Table
from nexjob_core.brokers import Destination
from nexjob_core.brokers.connector import Connector
from nexjob_core.errors import MissingExtra
from nexjob_core.intake.field import Field
from nexjob_core.intake.route import SKIP, Route, Skip
from nexjob_core.support.plugins import load_plugin
from nexjob_core.support.text import did_you_mean

_TIMEOUTS = ("heartbeat_interval", "heartbeat_timeout", "shutdown_timeout")
_SETTINGS = (*_TIMEOUTS, "migrate")
_TARGET_KEYS = ("job", "jobs", "route", "to")
_SELECTOR_KEYS = ("ordered", "dedupe", "tenant")
_SOURCE_KEYS = ("topic", "topics", "pattern", "queue", "subscription", "channel")


class BindingsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._top = Table.read(path)
        self._top.allow_only(["app", "store", "module", "connectors", "bindings", *_SETTINGS])
        self._connector_tables = self._top.named_tables("connectors")
        self._binding_tables = self._top.listed_tables("bindings")
        self._connectors: dict[str, Connector] = {}

    @property
    def names_a_module(self) -> bool:
        return "module" in self._top

    def apps(self, *, code: bool, brokers: bool, only: Collection[str] = ()) -> list[App]:
        """The file's own app, and then any others that it binds for.

        A process need not have the secrets or the clients of brokers that it will not talk to: without
        `brokers`, or outside `only`, a binding that lacks them is left out.
        """
        with self._top.placing_errors():
            name = self._top.get("app", str)
            # A file that only forwards has no code to run.
            code = code and (self.names_a_module or any(map(_names_jobs, self._binding_tables)))
            apps = {name: self._with_code(name) if code else self._app(name)}
        for table in self._binding_tables:
            needed = brokers and (not only or _name_of(table) in only)
            with _excused(unless=needed), table.placing_errors():
                owner = table.get("app", str) if "app" in table else name
                app = apps.get(owner) or apps.setdefault(owner, self._app(owner))
                self._bind(app, table, has_code=code and owner == name)
        for connector in self._connector_tables:
            with _excused(unless=brokers and not only):
                self._connector_of(apps[name], connector)
        return list(apps.values())

    def _app(self, name: str, **defaults: Any) -> App:
        store = self._top.get("store", str) if "store" in self._top else None
        return App(name, store, **defaults | self._top.arguments(App, {key: key for key in _SETTINGS}))

    def _with_code(self, name: str) -> App:
        if not self.names_a_module:
            self._top.refuse('To run jobs, name the module that declares them, as in: module = "shop"')
        with self._top.placing_errors("module"):
            app = import_app(self._top.get("module", str), self.path.resolve().parent)
        if app.name != name:
            self._top.refuse(f"The module's app is named {app.name!r}, not {name!r}. Use one name.", "app")
        # The file decides the store, or workers could look in one database while triggers fill another.
        timeouts = {key: getattr(app.settings, key) for key in _TIMEOUTS}
        settled = self._app(name, migrate=app.opener.migrates, store_password=app.opener.password, **timeouts)
        app.opener = settled.opener
        app.settings = replace(app.settings, **{key: getattr(settled.settings, key) for key in _TIMEOUTS})
        return app

    def _connector(self, name: str) -> Connector:
        if name not in self._connectors:
            table = self._connector_tables[name]
            with table.placing_errors():
                kind = load_plugin("connector", table.get("type", str))
                keys = _keys(kind)
                table.allow_only(["type", *keys])
                connector: Connector = kind(**table.arguments(kind, keys))
                connector.name = name
            self._connectors[name] = connector
        return self._connectors[name]

    def _bind(self, app: App, table: Table, *, has_code: bool) -> None:
        name = self._connector_name(table)
        with self._connector_tables[name].placing_errors():
            kind = load_plugin("trigger", self._connector_tables[name].get("type", str))
        trigger_keys = _keys(kind, skip=1)
        # Where `queue` is the broker's, the jobs' queue is `job_queue`.
        bind_keys = {k: v for k, v in _keys(app.bind, skip=2).items() if k not in trigger_keys}
        bind_keys["job_queue"] = "queue"
        table.allow_only(["app", "connector", *_TARGET_KEYS, *trigger_keys, *bind_keys])
        selectors = {key: _selector(table.inner(key)) for key in _SELECTOR_KEYS if table.has_table(key)}
        apart = {"dead_letters", "decode", *selectors}
        trigger_arguments = table.arguments(kind, {k: v for k, v in trigger_keys.items() if k not in apart})
        bind_arguments = table.arguments(app.bind, {k: v for k, v in bind_keys.items() if k not in apart})
        bind_arguments |= selectors
        if "decode" in table:
            with table.placing_errors("decode"):
                bind_arguments["decode"] = function_named(table.get("decode", str), has_code=has_code)
        if "dead_letters" in table:
            bind_arguments["dead_letters"] = self._destination(app, table.inner("dead_letters"))
        target = self._target(app, table, has_code=has_code)
        app.bind(kind(self._connector_of(app, name), **trigger_arguments), target, **bind_arguments)

    def _target(self, app: App, table: Table, *, has_code: bool) -> Route | list[str | Destination]:
        def job(name: str, key: str) -> str:
            if has_code and name not in app.jobs:
                table.refuse(f"{app.name} has no job {name!r}. {did_you_mean(name, app.jobs)}", key)
            return name

        def routed(name: str) -> str | Skip:
            if name == SKIP.name and name in app.jobs:
                table.refuse("In a route, SKIP means no job. Rename the job that is named SKIP.", "route")
            return SKIP if name == SKIP.name else job(name, "route")

        given = [key for key in _TARGET_KEYS if key in table] or ["job"]
        if len(given) > 1 and ("route" in given or "to" not in given or len(given) > 2):
            table.refuse(f"Give {given[0]} or {given[1]}, not both.", given[1])
        if given == ["route"]:
            route = table.inner("route")
            route.allow_only(["header", "field", "jobs", "default"])
            jobs = {value: routed(name) for value, name in route.get("jobs", dict[str, str]).items()}
            default = routed(route.get("default", str)) if "default" in route else None
            by = {key: route.get(key, str) for key in ("header", "field") if key in route}
            with table.placing_errors("route"):
                return Route(**by, jobs=jobs, default=default)
        targets: list[str | Destination] = []
        for key in given:
            found = (
                self._destination(app, table.inner(key)) if key == "to" else table.get(key, str | list[str])
            )
            targets += (
                [found] if isinstance(found, Destination) else [job(name, key) for name in _listed(found)]
            )
        return targets

    def _destination(self, app: App, table: Table) -> Destination:
        connector = self._connector_of(app, self._connector_name(table))
        for kind in filter(table.__contains__, connector.destinations):
            make = getattr(connector, kind)
            options = _keys(make, skip=1)
            table.allow_only(["connector", kind, *options])
            destination: Destination = make(table.get(kind, str), **table.arguments(make, options))
            return destination
        return table.refuse(
            f"A destination of {connector.name} needs one of: {', '.join(connector.destinations)}."
        )

    def _connector_name(self, table: Table) -> str:
        name: str = table.get("connector", str)
        if name not in self._connector_tables:
            choices = did_you_mean(name, self._connector_tables)
            table.refuse(f"There is no [connectors.{name}]. {choices}", "connector")
        return name

    def _connector_of(self, app: App, name: str) -> Connector:
        connector = self._connector(name)
        if name not in app.connectors:
            app.connector(name, connector)
        elif app.connectors[name] is not connector:
            self._connector_tables[name].refuse(
                f"The module declares a connector named {name} too. Declare it and its bindings in only one "
                "of the two, or give the command the module in place of this file."
            )
        return connector


def _selector(table: Table) -> str | Field:
    """The table form of a header is for RabbitMQ, where `dedupe` as text is the trigger's own option."""
    table.allow_only(["field", "header"])
    if ("field" in table) == ("header" in table):
        table.refuse('Give either a field or a header, as in { field = "account.id" }.')
    with table.placing_errors():
        return Field(table.get("field", str)) if "field" in table else str(table.get("header", str))


def _names_jobs(table: Table) -> bool:
    return any(key in table for key in _TARGET_KEYS if key != "to")


def _listed(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names


def _keys(function: Callable[..., Any], skip: int = 0) -> dict[str, str]:
    """The keys that stand for a function's named parameters. `topics` may also be written `topic`."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    return {name[:-1]: name for name in names if name == "topics"} | {name: name for name in names}


def _name_of(table: Table) -> str | None:
    """What the binding will be called, as far as that shows before its trigger is made."""
    if "name" not in table and "topic" in table and "subscription" in table:
        with _excused(unless=False):
            return f"{table.get('topic', str)}/{table.get('subscription', str)}"
        return None
    for key in ("name", *_SOURCE_KEYS):
        if key in table:
            with _excused(unless=False):
                value = table.get(key, str | list[str])
                return value if isinstance(value, str) else ",".join(value)
    return None


@contextmanager
def _excused(*, unless: bool) -> Iterator[None]:
    try:
        yield
    except (MissingVariable, MissingExtra):
        if unless:
            raise
