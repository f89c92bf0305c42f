"""Tells the frames of an app's own code from those of Python and of libraries."""

import re

_OF_A_LIBRARY = re.compile(
    r"^<frozen |[/\\]((site|dist)-packages|"
    r"lib(64)?/python3[.\dt]*|Lib|nexjob_(core|connectors|triggers))[/\\]"
)


def is_library(filename: str) -> bool:
    return _OF_A_LIBRARY.search(filename) is not None
