"""Hides secrets in text on its way into the record. Standard library only: this runs inside the job."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

MASK = "***"
SHORTEST_KNOWN = 8  # a shorter value would turn up by chance
LONGEST_WORD = 20

_WORD = (
    r"(?:token|secret|pass(?:word|wd|phrase)?|pwd|credentials?|auth|(?:api|access|private|secret|account)?key"
    r"|sig(?:nature)?)"
)
# The word ends the name, after a separator or as its last camelCase part.
# A plainer word may have anything before it, and a number or the name of an environment after it.
_NAME = (
    rf"(?<![\w.-])(?!(?<=\w )pass:)-{{0,2}}(?P<name>(?:[\w.-]{{0,80}}(?:[-_.]|(?-i:[a-z](?=[A-Z]))))?{_WORD}"
    r"|[\w.-]{0,80}(?:password|secret|api_?key|hf_token)(?:_?\d+|_(?:read|write|prod|dev|test|staging))?)"
)
# In code and messages these usually name something else: a dictionary's key, or a tokenizer's special token.
_USUALLY_HARMLESS = (
    r"(?!.*(?:api|access|private|secret|account).?key).*key|.*(?:pad|eos|bos|unk|mask|sep|cls|start|end|image).?token"
    r"|(?:.*_)?sig(?:nature)?|.*ward.?pass"
)
# A field of an f-string, a special token, or the code between two strings, as in `print("token:", token, "...")`.
_NO_SECRET = r"""\{[^"'].*|["'](?:<[^<>]*>|\[[A-Z]+\])["']|["'](?:,| \+| %|\)) .*|["']\).*"""
_QUOTED = r"""(?:"(?:\\.|[^"\\])*(?:"|$)|'(?:\\.|[^'\\])*(?:'|$))"""
_LITERAL = rf"""(?:[rbuf]{{0,2}}(?:""(?=")|''(?='))?{_QUOTED})"""
_NAMED_IN_TEXT = (
    rf"{_NAME}[\"']?\s*[=:]\s*(?P<value>{_QUOTED}|[^\s&]+)",
    rf"(?:(?=--)|(?<=%env )|(?<='env', ')){_NAME}\s+(?P<value>{_QUOTED}|[^\s&]+)",
)
_NAMED_IN_CODE = (
    rf"{_NAME}(?:[\"']\]?)?\s*(?::\s*[\w\[\]| ]{{1,30}}?=|={{1,2}}|!=|:)\s*"
    rf"(?:[\w.]{{0,40}}\({_QUOTED},\s*|{_QUOTED},\s*(?={_QUOTED}(?:\n|$))|[\w.]{{1,40}} or |Secret\w*\()?"
    rf"(?P<value>{_LITERAL})",
    rf"(?:env|get|default|argument|option)\([\"']{_NAME}[\"'],(?:[^()]{{0,200}}?\bdefault=|\s*)(?P<value>{_LITERAL})",
    rf"[\"'](?=--){_NAME}[\"'],\s*(?P<value>{_LITERAL})",  # a command as a list
    rf"(?P<name>login|auth(?:enticate)?)\((?:(?:{_QUOTED}|[\w.]+),\s*)?(?P<value>{_LITERAL})",
)
_SHAPES = (
    r"(?:://[^/\s:@]*:|https?://(?=[^/\s:@]+@))(?!\d+/)(?P<value>[^/\s\"']+(?=@)|[^@\s\"']+(?=@))",
    r"curl .*?(?:-u|--user) [^\s:]+:(?P<value>[^\s\"']+)",
    r"(?:Bearer|Authorization\W{1,4}\w+)\s+(?P<value>[^\s\"'{]+)",
    r"(?:hooks\.slack\.com/services|/api/webhooks)/(?P<value>[\w/-]+)",
    r"(?s)PRIVATE KEY-----(?P<value>.+?)(?=-----END|$)",
    r"\b(?P<value>(?:hf|api_org)_[A-Za-z0-9]{20,}|(?:sk|glpat|pypi|xox[a-z])-[\w-]{20,}|(?:gh[pousr]|github_pat|wandb_v1)"
    r"_\w{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30,}|dapi[0-9a-f]{32}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)",
    # A quoted run of random characters. One with a slash is more often a path.
    r"""(["'])(?P<value>[0-9a-f]{32,}|(?=[^"']*[a-z])(?=[^"']*[A-Z])(?=(?:[^"'\d]*\d){3})[A-Za-z0-9+=]{24,})\1""",
)


class Masked(str):
    """Text that has been through one of these functions."""


def mask_secrets(command: Sequence[str]) -> list[str]:
    masked = []
    for previous, argument in zip(["", *command], command):
        if _is_secret_flag(previous) and not argument.startswith("--"):
            argument = MASK
        elif "=" in argument and _is_secret_flag(flag := argument.partition("=")[0]):
            argument = f"{flag}={MASK}"
        argument = _hide(_NAMED_IN_TEXT, _hide_shapes(argument), sure=True)
        masked.append(argument.encode(errors="replace").decode())
    return masked


def mask_text(text: str) -> str:
    return _hide(_NAMED_IN_TEXT, _hide(_NAMED_IN_CODE, _hide_shapes(text)))


def mask_code(line: str) -> str:
    """Only its strings and comments, so that `token = tokens[0]` can still be read."""
    line = _hide(_NAMED_IN_CODE, _hide_shapes(line))

    def inside(match: re.Match[str]) -> str:
        closing = match[0][0] if match[0][1:].endswith(match[0][0]) else ""
        before = "%env " * line[: match.start()].endswith("'env', ")  # as IPython rewrites that magic
        body = _hide(_NAMED_IN_TEXT, before + match[0][1:].removesuffix(closing)).removeprefix(before)
        return match[0][0] + body + closing

    return _compiled(f"{_QUOTED}|#.*").sub(inside, line)


def mask_fields(value: Any) -> Any:
    """Every string in a nest of JSON values, except the single words that the record itself is made of."""
    if isinstance(value, str):
        is_word = len(value) < LONGEST_WORD and value.replace("_", "").isalpha()
        return value if is_word or type(value) is Masked else _mask_field(value)
    if isinstance(value, dict):
        return {name: mask_fields(inner) for name, inner in value.items()}
    return [mask_fields(inner) for inner in value] if isinstance(value, list | tuple) else value


_mask_field = functools.lru_cache(maxsize=512)(mask_text)  # the same paths come again and again


@functools.cache
def _compiled(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """On first use, since every process of a job imports this file."""
    return re.compile(pattern, flags)


def _is_secret_flag(word: str) -> bool:
    return word.startswith("-") and bool(_compiled(_NAME, re.I).fullmatch(word))


def _hide_shapes(text: str) -> str:
    for secret in _known_secrets(len(os.environ)):
        text = text.replace(secret, MASK)
    for pattern in _SHAPES:
        text = _compiled(pattern).sub(lambda match: _without(match, MASK), text)
    return text


def _hide(patterns: Sequence[str], text: str, sure: bool = False) -> str:
    """The value that follows each secret's name. With `sure`, even where that name is usually harmless."""

    def replace(match: re.Match[str]) -> str:
        value = match["value"]
        if value.strip("\"'),") in ("", MASK) or _compiled(_NO_SECRET).fullmatch(value):
            return match[0]
        if not sure and _compiled(_USUALLY_HARMLESS, re.I).fullmatch(match["name"]) and not _looks_random(value):
            return match[0]
        return _without(match, f'"{MASK}"' if patterns is _NAMED_IN_CODE else MASK)

    for pattern in patterns if _compiled(f"{_WORD}|login", re.I).search(text) else ():
        text = _compiled(pattern, re.I).sub(replace, text)
    return text


def _without(match: re.Match[str], mask: str) -> str:
    return match.string[match.start() : match.start("value")] + mask + match.string[match.end("value") : match.end()]


def _looks_random(value: str) -> bool:
    return bool(re.search(r"[A-Za-z0-9+/=%-]{20}|(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{8}", value))


@functools.lru_cache(maxsize=1)
def _known_secrets(variables: int) -> list[str]:
    """Those in the environment and on the command line, which a message may quote with no name beside them."""
    words = [part for word in sys.argv for part in word.split("=", 1)]
    pairs = [*os.environ.items(), *((flag, value) for flag, value in pairwise(words) if flag.startswith("-"))]
    found = [
        value
        for name, value in pairs
        if len(value) >= SHORTEST_KNOWN and not value.startswith("--") and not os.path.isabs(value)
        if (match := _compiled(_NAME, re.I).fullmatch(name))
        if _looks_random(value) or not _compiled(_USUALLY_HARMLESS, re.I).fullmatch(match["name"])
    ]
    return sorted(found, key=len, reverse=True)
