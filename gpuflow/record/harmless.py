"""Says whether a value is plainly no secret. Standard library only: this runs inside the job.

A key can have any form, so this recognises what is safe instead: numbers, words, names and paths.
"""

from __future__ import annotations

import re

from gpuflow.record.unpatched import os

LONGEST_WORD, LONGEST_CAPITALS, LONGEST_NUMBER, LONGEST_SUFFIX = 20, 13, 8, 4
SHORTEST_PASSWORD = 10  # a shorter mix of capitals, small letters and digits is a name such as ResNet50
SHARE_IN_WORDS = 0.6
_NUMBER = re.compile(r"[-+]?(?:\d{1,8}\.?\d*[eE][-+]?\d{1,3}|\d{0,8}\.\d+|\d{1,8}(?:x\d{1,5})*)[a-zA-Z]{0,3}%?")
# A password may look like name@123 too, so only the names of ranking metrics pass.
_METRIC = re.compile(r"(hits?|hr|recall|precision|ndcg|m?ap|mrr|acc|accuracy)@(k|\d{1,3})", re.IGNORECASE)
_ADDRESS_IN_MEMORY = re.compile(r"0x[0-9a-f]{1,16}")
_FILE_NAME = re.compile(
    r"[\w ./\\~=+-]+\.(?:py|sh|txt|log|[ct]sv|jsonl?|ya?ml|toml|pth?|ckpt|bin|safetensors|onnx|pkl|np[yz]"
    r"|h(?:df)?5|parquet|arrow|tfrecords?|tar|zip|gz|xz|zst|jpe?g|png|webp|tiff?|bmp|dcm|nii"
    r"|wav|flac|mp[34]|ogg|opus|avi|mkv|webm)",
    re.IGNORECASE,
)
_SEPARATORS = re.compile(r"[-_./\\:,=+~|<>*()\[\]{}\s]+")
_PIECES = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SHORT_WORDS = {"to", "of", "in", "is", "no", "on", "at", "by", "id", "as", "or", "up", "if", "tf", "nn", "py", "io"}
_SHORT_WORDS |= {
    "get",
    "set",
    "add",
    "new",
    "max",
    "min",
    "num",
    "run",
    "out",
    "net",
    "gpu",
    "cpu",
    "and",
    "for",
    "not",
}
# Pairs of letters that are common in words. About two in five random pairs match.
_SPOKEN_PAIR = re.compile(
    r"[aeiou][^jqzaeiou]|[^jqxzaeiou][aeiou]|[^jqxzhw]y|e[aeixq]|o[aiou]|i[aeoz]|u[aei]|a[iux]|qu"
    r"|z[ae]|j[eo]|([cdflmnprst])\1|[bcfgps]l|[bcdfgpt]r|[cgpstw]h|[cflnprshx]t|[dgklmnprtw]s|[lnr][dk]"
    r"|n[cfgv]|r[cgmnv]|s[ckmp]|m[bp]|ck|tc|[gkw]n|[tnw]l|dg|y[nmpst]"
)
SHARE_SPOKEN, FEWEST_PAIRS, PAIRS_IN_A_SHORT_WORD = 0.72, 6, 10


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None and sum(map(str.isdigit, text)) <= LONGEST_WORD


def is_existing_path(text: str) -> bool:
    try:
        return os.access(os.path.expanduser(text), os.F_OK)
    except ValueError:  # the text has a character that no path can hold
        return False


def is_harmless(text: str, is_value: bool = True) -> bool:
    """Text that is not a value, such as a word of a message, may also be a long number or the name of a class."""
    # A file name passes even if it does not exist: it may be an output, or a sample named by its hash.
    if _is_made_of_words(text, is_value) or is_existing_path(text) or _FILE_NAME.fullmatch(text):
        return True
    inner = next((at for at in range(len(text) - 1, 0, -1) if text[at] in "/\\" and is_existing_path(text[:at])), 0)
    return bool(inner) and _is_made_of_words(text[inner:], is_value)


def _is_made_of_words(text: str, is_value: bool) -> bool:
    letters = [piece for piece in _PIECES.findall(text) if piece.isalpha()]
    # Base64 also splits into short words by chance, so long mixed-case text must be mostly real words.
    if len(text) >= LONGEST_WORD and not (text.islower() or text.isupper()):
        in_words = sum(len(piece) for piece in letters if len(piece) >= LONGEST_SUFFIX or piece.lower() in _SHORT_WORDS)
        if in_words < SHARE_IN_WORDS * sum(map(len, letters)) or not _can_be_spoken(letters):
            return False
    return is_number(text) or all(_is_word(part, is_value) for part in _SEPARATORS.split(text) if part)


def _is_word(part: str, is_value: bool) -> bool:
    if not part.isascii():  # keys are ASCII, so only the ASCII runs need checking
        return all(_is_word(rest, is_value) for rest in re.findall(r"[!-~]+", part))
    if is_number(part) or _METRIC.fullmatch(part) or (not is_value and _ADDRESS_IN_MEMORY.fullmatch(part)):
        return True
    if part.isdigit():
        return len(part) <= (LONGEST_NUMBER if is_value else LONGEST_WORD)
    if not part.isalnum() or (part.isupper() and len(part) > LONGEST_CAPITALS):
        return False
    pieces = _PIECES.findall(part)
    numbers = [piece for piece in pieces if piece.isdigit()]
    scraps = [piece for piece in pieces if piece.isdigit() or (len(piece) < 3 and piece.lower() not in _SHORT_WORDS)]
    if len(part) <= LONGEST_SUFFIX + 1:
        return len(scraps) <= 3
    is_mixed = numbers and len(part) >= SHORTEST_PASSWORD and not (part.islower() or part.isupper())
    if is_value and (is_mixed or re.fullmatch(r"[A-Z][a-z]{4,}\d\d+", part)):  # people make up passwords like these
        return False
    return _can_be_spoken(pieces) and (
        len(scraps) <= 2 + (not is_value and len(part) > 4 * len(scraps))
        and not re.search(r"[A-Za-z](?!2[A-Za-z])\d+[a-z]{3}", part)  # as in Pa55word, but not in seq2seq
        and all(len(number) <= LONGEST_SUFFIX for number in numbers)
        and all(len(piece) <= (LONGEST_CAPITALS if piece.isupper() else LONGEST_WORD) for piece in pieces)
    )


def _can_be_spoken(pieces: list[str]) -> bool:
    """Whether the letters can be pronounced. Abbreviations and short words always pass."""
    pairs = [piece[at : at + 2].lower() for piece in pieces if piece.isalpha() for at in range(len(piece) - 1)]
    if len(pairs) < FEWEST_PAIRS or (len(pieces) == 1 and len(pairs) <= PAIRS_IN_A_SHORT_WORD):
        return True
    return sum(map(bool, map(_SPOKEN_PAIR.fullmatch, pairs))) >= SHARE_SPOKEN * len(pairs)
