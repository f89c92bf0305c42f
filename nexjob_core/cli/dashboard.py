"""`nexjob dashboard`. The web server is imported only for use, so that other commands start no slower."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from nexjob_core.app import App
from nexjob_core.cli.logs import Format, Level, configure_logging
from nexjob_core.cli.target import load_apps
from nexjob_core.errors import ConfigError

log = logging.getLogger("nexjob")

HOST, PORT = "127.0.0.1", 5005


def dashboard(
    target: Annotated[
        str | None,
        typer.Argument(
            envvar=["NEXJOB_APP", "NEXJOB_STORE"],
            show_default=False,
            help="The app, as module:attribute; a bindings file; or a store's URL, for all of its apps.",
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(help="Any address but loopback needs NEXJOB_DASHBOARD_PASSWORD.", show_default=HOST),
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, show_default=str(PORT))] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Hide and refuse every action.")] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name to accept. May be repeated.")
    ] = None,
    log_format: Annotated[
        Format, typer.Option(envvar="NEXJOB_LOG_FORMAT", case_sensitive=False, help="As for nexjob run.")
    ] = Format.TEXT,
) -> None:
    """Serve the dashboard. It runs no jobs."""
    shown = target if target and "://" in target else load_apps(target)
    configure_logging(Level.INFO, log_format)
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with serving(shown, host=host, port=port, read_only=read_only, hosts=allow_host or ()):
        stopped.wait()


@contextmanager
def serving(
    apps: list[App] | str,
    *,
    host: str | None = None,
    port: int | None = None,
    read_only: bool = False,
    hosts: Sequence[str] = (),
) -> Iterator[str]:
    """Serves the dashboard on a thread, and gives its URL. NEXJOB_DASHBOARD_* supply what is left out."""
    from nexjob_core.dashboard.server import served

    with served(
        apps,
        host=host or _variable("HOST") or HOST,
        port=_port() if port is None else port,
        password=_password(),
        read_only=read_only or _read_only(),
        hosts=hosts or _variable("HOSTS").replace(",", " ").split(),
    ) as url:
        if log.hasHandlers():
            log.info("The dashboard is at %s", url)
        else:  # the demo keeps no log
            print(f"The dashboard is at {url}")
        yield url


def _variable(name: str) -> str:
    return os.environ.get(f"NEXJOB_DASHBOARD_{name}", "").strip()


def _password() -> str | None:
    password = os.environ.get("NEXJOB_DASHBOARD_PASSWORD")
    if password is not None and not password.strip():  # as when a secret was never filled in
        raise ConfigError("NEXJOB_DASHBOARD_PASSWORD is empty. Set a password, or unset it to have none.")
    return password


def _port() -> int:
    text = _variable("PORT") or str(PORT)
    if not (text.isdecimal() and len(text) < 6 and int(text) <= 65535):
        raise ConfigError(f"NEXJOB_DASHBOARD_PORT must be a port's number, such as {PORT}, not {text!r:.80}.")
    return int(text)


def _read_only() -> bool:
    text = _variable("READ_ONLY").lower()
    if text not in ("", "0", "false", "no", "1", "true", "yes"):
        raise ConfigError(f"NEXJOB_DASHBOARD_READ_ONLY must be true or false, not {text!r:.80}.")
    return text in ("1", "true", "yes")
