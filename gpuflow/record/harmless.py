"""Says whether a value is plainly no secret. Standard library only: this runs inside the job.

A key can have any form, so none is looked for. What is known is the form of numbers, words, names and paths.
"""

from __future__ import annotations

import re

from gpuflow.record.unpatched import os

LONGEST_WORD, LONGEST_NUMBER, LONGEST_SUFFIX = 20, 8, 4
SHORTEST_PASSWORD = 9  # a shorter mix of capitals, small letters and digits is a name such as ResNet50
_NUMBER = re.compile(r"[-+]?(?:\d{1,8}\.?\d*[eE][-+]?\d{1,3}|\d{0,8}\.\d+|\d{1,8}(?:x\d{1,5})*)[a-zA-Z]{0,3}%?")
_ADDRESS_IN_MEMORY = re.compile(r"0x[0-9a-f]{1,16}")
_FILE_NAME = re.compile(r"[\w .=+-]{1,200}\.(?:[a-z][a-z0-9]{0,3}|[A-Z]{3,4}|parquet|arrow|jsonl|safetensors|tfrecord)")
_SEPARATORS = re.compile(r"[-_./\\:,=+~|<>*()\[\]{}\s]+")
_PIECES = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SHORT_WORDS = {"to", "of", "in", "is", "no", "on", "at", "by", "id", "as", "or", "up", "if", "tf", "nn", "py", "io"}
_UNSPEAKABLE = re.compile(r"[b-df-hj-np-tv-xz]{7}|\A[b-df-hj-np-tv-xz]{6}|q[^uk]\w{6}")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None and sum(map(str.isdigit, text)) <= LONGEST_WORD


def is_existing_path(text: str) -> bool:
    return "\0" not in text and os.access(os.path.expanduser(text), os.F_OK)


def is_harmless(text: str, is_value: bool = True) -> bool:
    """What is not a value, such as a word of a message, may also be a long number or the name of a class."""
    if _is_made_of_words(text, is_value) or is_existing_path(text):
        return True
    # A file that is still to be written, or a sample whose name is a hash.
    folder, name = os.path.split(text)
    if is_file_name(name) and (not folder or is_harmless(folder, is_value)):
        return True
    inner = next((at for at in range(len(text) - 1, 0, -1) if text[at] in "/\\" and is_existing_path(text[:at])), 0)
    return bool(inner) and _is_made_of_words(text[inner:], is_value)


def is_file_name(text: str) -> bool:
    return _FILE_NAME.fullmatch(text) is not None and len(text.rpartition(".")[0].rpartition(".")[0]) < 2 * LONGEST_WORD


def _is_made_of_words(text: str, is_value: bool) -> bool:
    return is_number(text) or all(_is_word(part, is_value) for part in _SEPARATORS.split(text) if part)


def _is_word(part: str, is_value: bool) -> bool:
    if not part.isascii():  # in a script that keys are not written in, unless mixed with what they are
        return all(_is_word(rest, is_value) for rest in re.findall(r"[!-~]+", part))
    if is_number(part) or (not is_value and _ADDRESS_IN_MEMORY.fullmatch(part)):
        return True
    if part.isdigit():
        return len(part) <= (LONGEST_NUMBER if is_value else LONGEST_WORD)
    if not part.isalnum():
        return False
    pieces = _PIECES.findall(part)
    numbers = [piece for piece in pieces if piece.isdigit()]
    scraps = [piece for piece in pieces if piece.isdigit() or (len(piece) < 3 and piece.lower() not in _SHORT_WORDS)]
    if len(part) <= LONGEST_SUFFIX + 1:
        return len(scraps) <= 3
    if is_value and numbers and len(part) >= SHORTEST_PASSWORD and not (part.islower() or part.isupper()):
        return False
    return (
        len(scraps) <= 2 + (not is_value and len(part) > 4 * len(scraps))
        and not re.search(r"[A-Za-z](?!2[A-Za-z])\d+[a-z]{3}", part)  # as in Pa55word, but not in seq2seq
        and all(len(number) <= LONGEST_SUFFIX for number in numbers)
        and all(len(piece) <= LONGEST_WORD and not _UNSPEAKABLE.search(piece.lower()) for piece in pieces)
    )
