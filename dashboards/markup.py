"""Page elements as plain data. Dash shows them live, and the offline report writes them out; strings stay text."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import Any

from gpuflow.report.document import Block, Code, Heading, Items, Paragraph, Table

Element = dict[str, Any]
Child = Element | str | None


def tag(name: str, classes: str = "", /, *children: Child, **properties: Any) -> Element:
    """The form in which Dash sends a component to the browser. A child that is None or empty is left out."""
    properties |= {"className": classes} if classes else {}
    props = {"children": [child for child in children if child], **properties}
    return {"namespace": "dash_html_components", "type": name.capitalize(), "props": props}


def note(text: str) -> Element:
    return tag("p", "note", text)


def empty(text: str) -> Element:
    return tag("p", "empty", text)


def from_blocks(blocks: Iterable[Block]) -> Element:
    return tag("div", "document", *map(_element, blocks))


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
        case Code(lines):
            return tag("pre", "", "\n".join(lines))
        case Table(header, rows):
            body = tag("tbody", "", *(tag("tr", "", *each("td", row)) for row in rows))
            return tag("table", "", tag("thead", "", tag("tr", "", *each("th", header))), body)


def as_html(child: Element | str) -> str:
    if isinstance(child, str):
        return html.escape(child)
    name, props = child["type"].lower(), dict(child["props"])
    inside = "".join(map(as_html, props.pop("children")))
    if "style" in props:
        props["style"] = ";".join(f"{key}:{value}" for key, value in props["style"].items())
    attributes = "".join(
        f' {"class" if key == "className" else key}="{html.escape(str(value))}"' for key, value in props.items()
    )
    return f"<{name}{attributes}>{inside}</{name}>"
