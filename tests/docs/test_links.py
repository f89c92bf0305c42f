from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import MANUAL, ROOT, Page

OTHERS = [
    Page(path)
    for path in [*ROOT.glob("*.md"), *ROOT.glob("examples/**/*.md")]
    if path.name != "README.md" or path.parent != ROOT
]


def _targets(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            yield (page.path.parent / unquote(link.path)).resolve() if link.path else page.path, link.fragment


@pytest.mark.parametrize("page", [*MANUAL.values(), *OTHERS], ids=str)
def test_every_link_leads_somewhere(page):
    known = {each.path: each for each in [*MANUAL.values(), *OTHERS]}

    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in _targets(page)
        if not (anchor in known[path].anchors if anchor and path in known else path.exists() and not anchor)
    ]

    assert broken == []


def test_the_index_lists_every_page():
    linked = {path for path, _ in _targets(MANUAL["index"])}

    assert [name for name, page in MANUAL.items() if page.path not in linked] == ["README", "index"]


def test_no_block_escapes_the_checks_by_a_misspelt_language():
    checked = {"python", "python django", "toml", "sh"}  # tests/in_django runs Django's
    unchecked = {"mermaid", "python other-product", "sql", "text", "yaml"}

    assert {name: odd for name, page in MANUAL.items() if (odd := page.languages - checked - unchecked)} == {}
