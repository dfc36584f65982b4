"""Page elements. Dash shows them live, and the offline report writes them out. Strings stay text in both."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from dash import html
from dash.development.base_component import Component as Element

from gpuflow.report.document import Block, Code, Heading, Items, Paragraph, Table, code_spans

__all__ = ["Element", "as_html", "copyable", "empty", "facts", "from_blocks", "note", "shares_bar", "tag"]
Child = Element | str | None
MOST_COLUMNS_ON_A_PHONE = 3  # with more, each row becomes a block of its own there
LONG_CELL = 11  # characters, beyond which it takes a line of that block
_PROSE = ("p", "li", "span", "h1", "h2")


def tag(name: str, classes: str = "", /, *children: Child, **properties: Any) -> Element:
    """A child that is None or empty is left out."""
    properties |= {"className": classes} if classes else {}
    kept = [child for child in children if child is not None and child != ""]
    if name in _PROSE:
        kept = [part for child in kept for part in (_with_code(child) if isinstance(child, str) else [child])]
    # Otherwise Dash renders an element again at each click, which undoes a selection of its text.
    element: Element = getattr(html, name.capitalize())(kept, disable_n_clicks=True, **properties)
    return element


def _with_code(text: str) -> list[Element | str]:
    return [tag("code", "", part) if at % 2 else part for at, part in enumerate(code_spans(text)) if part]


def note(text: str) -> Element:
    return tag("p", "note", text)


def empty(text: str) -> Element:
    return tag("p", "empty", text)


def facts(values: Mapping[str, object]) -> Element:
    """Large figures above their names. One that is not known is left out."""
    known = (tag("div", "", tag("b", "", str(value)), tag("span", "", name)) for name, value in values.items() if value)
    return tag("div", "facts", *known)


def shares_bar(parts: Iterable[tuple[str, float, str]]) -> list[Element]:
    """A bar and its key, from each part's label, share and colour."""
    parts = list(parts)
    bar = (tag("i", "", style={"width": f"{share:.2%}", "background": colour}) for _, share, colour in parts)
    key = (tag("span", "", tag("i", "dot", style={"background": colour}), label) for label, _, colour in parts)
    return [tag("div", "shares", *bar), tag("div", "key", *key)]


def copyable(text: str, label: str = "") -> Element:
    what = tag("span", "what", label) if label else None
    return tag("div", "code paste", what, tag("code", "", text), tag("button", "copy", "Copy"))


def from_blocks(blocks: Iterable[Block]) -> Element:
    return tag("div", "document", *map(_element, blocks))


def _cell(column: str, text: str) -> Element:
    return tag("td", "long" * (len(text) > LONG_CELL), text, title=column)


def _element(block: Block) -> Element:
    def each(name: str, texts: Iterable[str]) -> list[Element]:
        return [tag(name, "", text) for text in texts]

    match block:
        case Heading(text, level):
            return tag(f"h{level + 1}", "", text)
        case Paragraph(text):
            return tag("p", "", text)
        case Items(items):
            return tag("ul", "", *each("li", items))
        case Code(lines, to_paste):
            return copyable("\n".join(lines)) if to_paste else tag("pre", "", "\n".join(lines))
        case Table(header, rows):
            body = tag("tbody", "", *(tag("tr", "", *map(_cell, header, row)) for row in rows))
            table = tag(
                "table",
                "wide" * (len(header) > MOST_COLUMNS_ON_A_PHONE),
                tag("thead", "", tag("tr", "", *each("th", header))),
                body,
            )
            return tag("div", "scrolls", table)


def as_html(child: Element | str) -> str:
    if isinstance(child, str):
        return escape(child)
    attributes = {name: getattr(child, name, None) for name in ("id", "title", "role")}
    attributes["class"] = getattr(child, "className", None)
    attributes["style"] = ";".join(f"{key}:{value}" for key, value in getattr(child, "style", {}).items())
    name, inside = type(child).__name__.lower(), "".join(map(as_html, getattr(child, "children", ())))
    written = "".join(f' {key}="{escape(value)}"' for key, value in attributes.items() if value)
    return f"<{name}{written}>{inside}</{name}>"
