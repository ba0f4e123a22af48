"""Building HTML in which text stays text: whatever is not already `Html` is escaped."""

from collections.abc import Iterable
from html import escape

from goalagent.base.text import printable
from goalagent.benchmark.summaries import Block, Table


class Html(str):
    __slots__ = ()


def joined(children: Iterable[object]) -> Html:
    return Html("".join(each if isinstance(each, Html) else escape(printable(str(each))) for each in children))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """An attribute's underscores become hyphens, and a trailing one is dropped, as in `class_`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    return Html(f"<{name}{listed}>{joined(children)}</{name}>")


def table_html(table: Table) -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in table.header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in table.rows))
    return tag("div", tag("table", head, body), class_="scroll")


def blocks_html(blocks: Iterable[Block]) -> Html:
    # The class keeps a notebook from reading dollar signs as mathematics.
    shown = (tag("p", block) if isinstance(block, str) else table_html(block) for block in blocks)
    return tag("div", *shown, class_="tex2jax_ignore mathjax_ignore")
