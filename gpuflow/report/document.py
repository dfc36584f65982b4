"""A small document model, and its plain text, Markdown and HTML forms. Every string in it stays text."""

from __future__ import annotations

import html
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpuflow.units import printable

WIDTH = 80


@dataclass
class Heading:
    text: str
    level: int = 2


@dataclass
class Paragraph:
    text: str


@dataclass
class Items:
    items: Sequence[str]


@dataclass
class Code:
    lines: Sequence[str]
    to_paste: bool = False


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    widest_cell: int | None = None  # in plain text, which cannot wrap one


Block = Heading | Paragraph | Items | Code | Table


def code_spans(text: str) -> list[str]:
    """Its plain parts and those between backticks, in turn."""
    return re.split(r"`([^`]+)`", text)


def wrap(text: str, first: str = "", rest: str | None = None, width: int = WIDTH) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    return textwrap.wrap(printable(text), width, initial_indent=first, subsequent_indent=indent, break_on_hyphens=False)


def as_text(blocks: Sequence[Block]) -> str:
    return "\n".join(line for block in blocks for line in _text_lines(block)).strip("\n")


def _text_lines(block: Block) -> Iterator[str]:
    match block:
        case Heading(text, level):
            yield ""
            yield from (lines := wrap(text))
            if level < 3:
                yield "=-"[level - 1] * max(map(len, lines), default=0)
        case Paragraph(text):
            yield from wrap(text)
        case Items(items):
            yield from (line for item in items for line in wrap(item, "  - "))
        case Code(lines):
            yield from (f"    {printable(line)}".rstrip() for line in lines)
        case Table(header, rows):
            cells = [[_cut(printable(cell), block.widest_cell) for cell in row] for row in (header, *rows)]
            widths = [max(map(len, column)) for column in zip(*cells)]
            yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cut(text: str, widest: int | None) -> str:
    return f"{text[: widest - 3]}..." if widest and len(text) > widest else text


def as_markdown(blocks: Sequence[Block]) -> str:
    return "\n\n".join(map(_markdown, blocks))


def _markdown(block: Block) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|#&~$@])", r"\\\1", printable(text))

    match block:
        case Heading(text, level):
            return f"{'#' * level} {escaped(text)}"
        case Paragraph(text):
            return escaped(text)
        case Items(items):
            return "\n".join(f"- {escaped(item)}" for item in items)
        case Code(lines):
            fence = "`" * max([3, *(len(run) + 1 for line in lines for run in re.findall("`+", line))])
            return "\n".join([fence, *map(printable, lines), fence])
        case Table(header, rows):
            cells = [list(map(escaped, header)), ["---"] * len(header), *(list(map(escaped, row)) for row in rows)]
            return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def as_html(blocks: Sequence[Block]) -> str:
    return "\n".join(map(_html, blocks))


def _html(block: Block) -> str:
    def tagged(tag: str, *texts: str) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    def prose(tag: str, text: str) -> str:
        parts = (tagged("code", part) if at % 2 else html.escape(part) for at, part in enumerate(code_spans(text)))
        return f"<{tag}>{''.join(parts)}</{tag}>"

    match block:
        case Heading(text, level):
            return tagged(f"h{level}", text)
        case Paragraph(text):
            return prose("p", text)
        case Items(items):
            return f"<ul>{''.join(prose('li', item) for item in items)}</ul>"
        case Code(lines):
            return tagged("pre", "\n".join(lines))
        case Table(header, rows):
            body = "".join(f"<tr>{tagged('td', *row)}</tr>" for row in rows)
            return f"<table><thead><tr>{tagged('th', *header)}</tr></thead><tbody>{body}</tbody></table>"
