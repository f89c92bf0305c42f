"""The manual's pages, parsed."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]


@dataclass
class Code:
    """A fenced block, or a span."""

    text: str
    page: Path
    line: int

    @property
    def place(self):
        return f"{self.page.name}, line {self.line}"


@dataclass
class Cell:
    text: str
    spans: list[str]


@dataclass
class Table:
    head: list[Cell]
    rows: list[list[Cell]]

    def column(self, title):
        """Each row's cell under that title, which is empty if there is no such column."""
        titles = [cell.text for cell in self.head]
        return [row[titles.index(title)] if title in titles else Cell("", []) for row in self.rows]


@dataclass
class Page:
    path: Path
    tree: SyntaxTreeNode = field(init=False, repr=False)

    def __post_init__(self):
        self.tree = SyntaxTreeNode(MarkdownIt().enable("table").parse(self.path.read_text()))

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    def blocks(self, language):
        """A block of another product's code is marked `python other-product`, and so is not `python`."""
        fences = [node for node in _nodes(self.tree, "fence") if node.info == language]
        return [Code(node.content, self.path, node.map[0] + 2) for node in fences]

    @property
    def languages(self):
        return {node.info for node in _nodes(self.tree, "fence", "code_block")}

    @property
    def spans(self):
        return [
            Code(span.content, self.path, inline.map[0] + 1)
            for inline in _nodes(self.tree, "inline")
            for span in _nodes(inline, "code_inline")
        ]

    @property
    def links(self):
        return [node.attrs.get("href") or node.attrs["src"] for node in _nodes(self.tree, "link", "image")]

    @property
    def anchors(self):
        """As GitHub makes them."""
        titles = [_cell(node).text.lower() for node in _nodes(self.tree, "heading")]
        slugs = Counter(re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles)
        return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}

    @property
    def tables(self):
        tables = [[list(map(_cell, row)) for row in _nodes(it, "tr")] for it in _nodes(self.tree, "table")]
        return [Table(head, rows) for head, *rows in tables]


def _nodes(tree, *types):
    return [node for node in tree.walk() if node.type in types]


def _cell(node):
    text = "".join(part.content for part in _nodes(node, "text", "code_inline"))
    return Cell(text, [span.content for span in _nodes(node, "code_inline")])


MANUAL = {path.stem: Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def having(language):
    return [name for name, page in MANUAL.items() if page.blocks(language)]
