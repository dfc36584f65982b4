"""Reduces a log to the characters that messages are made of, however it was wrapped, prefixed or coloured."""

from __future__ import annotations

import re
import string

_LOWER_CASE = bytes(range(256)).lower()


def _all_but(kept: str) -> bytes:
    return bytes(range(256)).translate(None, kept.encode())


# Leaves out the letters of "[rank0]:", of ISO times and of colour codes, so that these vanish along with the digits.
_NOT_IN_SKELETON = _all_but(re.sub("(?i)[ranktzm]", "", string.ascii_letters))
# Comment marks, quotes and box edges go too: they are what wrapped lines are framed with.
_NOT_IN_MESSAGES = _all_but(string.ascii_letters + string.digits + ".,:;()[]/\n\0")
# Dashes go too, but for the sign of exit status -9. It passes through as a zero byte, which plain text never has.
_MINUS_NINE = re.compile(rb"-(?=(?:[ |]*\r?\n[ |#>]*)?9)")
_ZERO_TO_MINUS = bytes.maketrans(b"\0", b"-")
# Rich's log handler puts the caller's file at the end of a message's first line, and indents the rest.
_RICH_ENDING = rb"\.py:\d+[ ]*(?=\r?\n[ ]{9})"
_HAS_RICH_CALLER, _RICH_CALLER = re.compile(_RICH_ENDING), re.compile(rb"[ ][\w.-]{1,80}" + _RICH_ENDING)
# Colours, also as JSON, `cat -v` and syslog spell them.
_ESCAPES = (b"\x1b", b"\\u001b", b"\\x1b", b"\\033", b"^[", b"#033")
_COLOURS = {escape: re.compile(re.escape(escape) + rb"\[[0-9;?]{0,24}[mkahl]") for escape in _ESCAPES}
PREFIX = re.compile(
    rb"""\n(?:[ \t#>|]*(?:
        \[\d+,\d+\]<std\w+>:                                            # mpirun
      | \[(?!winerror|errno|[^\]\n]*memory|[\d, ]+\])[^\]\n]{1,80}\]:?   # [rank0]: and other tags
      | \([^()\n]{0,60}pid=[^()\n]{1,60}\)                              # Ray, vLLM
      | (?:[a-z]{3}[ ]+\d\d?[ ]|[iwe]?\d{4}[ ]|[\d/-]{5,10}[t ])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:z|[+-]\d\d:?\d\d)?
        (?:[ ]std(?:out|err)[ ][fp]|[ ]\S+[ ]\S+\[\d+\]:)?              # a time, with Kubernetes' or syslog's tag
      | (?:-[ ])?(?:error|warning|info|critical)(?:[ ]-|(?=[ ]+[\d\[|]))  # a log level
      | [\w.-]{0,40}\d(?::[ ]|[ ]+\|[ ]|\t)                             # srun, pdsh, Compose, line numbers
      | e[ ]{3}                                                         # pytest
    )){1,8}""",
    re.VERBOSE,
)


def skeleton(text: bytes) -> bytes:
    """A rough form that costs far less than squashing, for ruling messages out."""
    return text.translate(_LOWER_CASE, _NOT_IN_SKELETON)


def plain(text: bytes) -> bytes:
    """The text in lower case and without colours, with its lines unchanged."""
    text = text.lower().replace(b"\0", b"")
    for escape, colour in _COLOURS.items():
        if escape[:1] in text:
            text = colour.sub(b"", text)
    return text.replace(b"\\n", b" ") if b"\\" in text else text


def squash(plain_text: bytes) -> bytes:
    """Plain text without prefixes and spaces. Line ends stay, so that lines can still be counted."""
    text = PREFIX.sub(b"\n", plain_text)
    if _HAS_RICH_CALLER.search(text):
        text = _RICH_CALLER.sub(b"", text)
    return _MINUS_NINE.sub(b"\0", text).translate(_ZERO_TO_MINUS, _NOT_IN_MESSAGES)
