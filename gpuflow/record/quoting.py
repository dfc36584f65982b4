"""Quotes a line of the job's source, and reads the loops around it. Standard library only: this runs inside the job."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
from collections.abc import Iterator

from gpuflow.record.masking import Masked, learn_from, mask_code

LONGEST_LOOP = 300  # lines
POLLING_LINES = 8  # the longest loop that only waits for a queue
_TAKES_OR_TESTS = re.compile(r"\.(empty|qsize|get|get_nowait|popleft)\(\)|\.pop\(0?\)|block=False")
MAX_SOURCE_LINE = 200
_ACCUMULATES = re.compile(r"cat|concat\w*|append|[hv]?stack|m(ax|in)(imum)?|where|masked_fill|add|logical_\w+|union")


def valid_text(text: str) -> str:
    return text.encode(errors="replace").decode()


@functools.lru_cache(maxsize=256)
def _learn_from_file(file: str) -> None:
    learn_from(linecache.getlines(file))


def source_line(file: str, line: int) -> str:
    _learn_from_file(file)
    # Masked before it is cut, since half of a secret may pass for a word.
    text = mask_code(linecache.getline(file, line).strip()[: 10 * MAX_SOURCE_LINE])
    return Masked(valid_text(text[:MAX_SOURCE_LINE]))


def polls_a_queue(file: str, line: int) -> bool:
    """Whether this line is the sleep of a short `while` loop that looks at a queue. Only the job has its source."""
    if "sleep(" not in (sleeping := linecache.getline(file, line)):
        return False
    indent = len(sleeping) - len(sleeping.lstrip())
    for first in range(line, line - POLLING_LINES, -1):
        if linecache.getline(file, first).find("while ") in range(indent + (first == line)):
            return any(_TAKES_OR_TESTS.search(linecache.getline(file, near)) for near in range(first, line + 3))
    return False


def loops_around(file: str, line: int) -> list[str]:
    """The headers of the `for` loops that this line is in, within its function, unless they must run in turn."""
    lines = linecache.getlines(file)[:line]
    own, headers = lines[-1] if lines else "", list[str]()
    if comprehension := re.search(r"\bfor .+? in [^\]]+", source_line(file, line)):
        headers.append(Masked(comprehension[0].rstrip(":")))
    indent = len(own) - len(own.lstrip())
    for number in range(len(lines) - 1, max(0, len(lines) - LONGEST_LOOP), -1):
        text = lines[number - 1].lstrip()
        if text[:1].isalpha() and (depth := len(lines[number - 1]) - len(text)) < indent:
            if text.startswith(("def ", "async def ", "class ")):
                break
            indent = depth
            if text.startswith("for ") and not _must_run_in_turn(file, number, depth):
                headers.append(Masked(source_line(file, number).rstrip(":")))
    return headers


def _must_run_in_turn(file: str, header: int, indent: int) -> bool:
    """Tells whether a loop yields, or needs each turn's result in the next. No array operation can replace either."""
    lines = linecache.getlines(file)[header - 1 : header + LONGEST_LOOP]
    rest = itertools.takewhile(lambda text: text.lstrip()[:1] in "#)]" or not text[: indent + 1].strip(), lines[1:])
    return _is_sequential("if True:\n" * bool(indent) + lines[0] + "".join(rest))


@functools.lru_cache(maxsize=256)
def _is_sequential(loop: str) -> bool:
    if re.search(r"(?m)^\s*yield\b", loop):
        return True
    try:
        # Escapes are removed, since the parser would print a warning for a bad one in the job's output.
        nodes = list(ast.walk(ast.parse(re.sub(r"\\.", "_", loop))))
    except Exception:  # The loop may have been cut off, or the file edited since the job started.
        return False
    # For each variable that a turn sets, the variables from before that turn on which its new value depends.
    needs: dict[str, set[str]] = {}
    for node in sorted((one for one in nodes if isinstance(one, ast.Assign | ast.For)), key=lambda one: one.lineno):
        targets, value = (node.targets, node.value) if isinstance(node, ast.Assign) else ([node.target], node.iter)
        names = {one.id for target in targets for one in _names(target) if isinstance(one.ctx, ast.Store)}
        total = next((one for one in _accumulated(value) if isinstance(one, ast.Name) and one.id in names), None)
        read = (needs.get(one.id, {one.id}) for one in _names(value) if one is not total)
        needs |= dict.fromkeys(names, set().union(*read))
    return any(name in sources for name, sources in needs.items())


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (one for one in ast.walk(node) if isinstance(one, ast.Name))


def _accumulated(value: ast.expr) -> list[ast.expr]:
    """Returns the operands of a sum, a join or the like. A running total of those can be computed all at once."""
    match value:
        case ast.BinOp(left=left, op=op, right=right):
            is_a_longer_sum = isinstance(left, ast.BinOp) and isinstance(op, ast.Add) and isinstance(left.op, ast.Add)
            return [*(_accumulated(left) if is_a_longer_sum else [left]), right]
        case ast.Call(func=called, args=args) if _ACCUMULATES.fullmatch(ast.unparse(called).rpartition(".")[2]):
            given = [*args, getattr(called, "value", called)]
            return [part for one in given for part in getattr(one, "elts", [one])]
    return []
