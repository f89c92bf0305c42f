"""Logging for the commands that serve."""

import logging
from enum import StrEnum

from nexjob_core.cli.console import Console
from nexjob_core.telemetry.logs import TextFormatter, log_as_json


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def configure_logging(level: Level, format: Format = Format.TEXT) -> None:
    """Logging that the app's module has set up is kept, except that JSON applies to its console too."""
    handler = Console()
    handler.setFormatter(TextFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    if format is Format.JSON:
        log_as_json()
