"""Runs each page's Python. Its story calls what the page declares, so that every statement is reached."""

import sys
from contextlib import ExitStack

import pytest

from tests.docs import (
    stories_brokers,  # noqa: F401
    stories_databases,  # noqa: F401
    stories_jobs,  # noqa: F401
    stories_operating,  # noqa: F401
    stories_production,  # noqa: F401
)
from tests.docs.pages import MANUAL, having
from tests.docs.reading import Reading
from tests.docs.stories import STORIES


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("name", sorted({*having("python"), *STORIES}))
def test_the_code_of_a_page_runs(name, request, monkeypatch):
    with ExitStack() as closing:
        page = Reading(MANUAL[name], closing)
        monkeypatch.setitem(sys.modules, "shop", page.module)
        story, fixtures = STORIES.get(name, (Reading.run, ()))

        story(page, *map(request.getfixturevalue, fixtures))

    assert not page.unreached, f"Nothing ran these lines of {name}.md. Have its story call them."
