"""Finds the known messages in the blocks of a log, and reads each."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from gpuflow.explain import cleaning
from gpuflow.explain.blocks import Block
from gpuflow.explain.model import Diagnosis, LoggedError
from gpuflow.explain.wordings import CLUES, WORDINGS, Wording

# After this many of one wording, only the last of each block is read, and the rest are counted with it.
READ_IN_FULL = 2000
# After this much text with clues in it, a phrase must show in the skeleton. Only an unusual prefix in the middle
# of a wrapped phrase can then hide a message.
SEARCHED_IN_FULL = 32 << 20
_CLUES = [cleaning.skeleton(clue) for clue in CLUES]
_SKELETONS = {wording.phrase: cleaning.skeleton(wording.phrase) for wording in WORDINGS}
# In squashed characters: the longest message, the farthest that a fragment lies from its message's phrase,
# and the most that a message has before its phrase.
_LONGEST, _FRAGMENT_REACH, _LEAD = 3000, 700, 100
_RANK = re.compile(rb"(?:rank|\[default)[ :=_]?(\d{1,6})|\[\d+,(\d{1,6})\]<std|^\s*(\d{1,5}): ")


class Sighting(NamedTuple):
    error: LoggedError
    diagnosis: Diagnosis


def sightings(blocks: Iterable[Block]) -> Iterator[Sighting]:
    """Every error in the log, in order."""
    seen: Counter[bytes] = Counter()
    searched = 0
    for block in blocks:
        skeleton = cleaning.skeleton(block.body + block.after)
        clues = [clue for clue in _CLUES if clue in skeleton]
        if not clues:
            continue
        searched += len(block.body)
        if searched < SEARCHED_IN_FULL:
            yield from _Page(block, list(WORDINGS)).sightings(seen, {})
            continue
        skeleton_before = cleaning.skeleton(block.before)
        candidates = [
            wording
            for wording in WORDINGS
            if any(clue in _SKELETONS[wording.phrase] for clue in clues)
            and (_SKELETONS[wording.phrase] in skeleton or _SKELETONS[wording.phrase] in skeleton_before)
        ]
        if candidates:
            block, skipped = _skip_repeats(block, skeleton, candidates, seen)
            yield from _Page(block, candidates).sightings(seen, skipped)


def _skip_repeats(
    block: Block, skeleton: bytes, wordings: list[Wording], seen: Counter[bytes]
) -> tuple[Block, dict[bytes, int]]:
    """In a flood of familiar errors, keep only the block's ending, and count each phrase in the rest."""
    ending = block.ending()
    kept = cleaning.skeleton(ending.body)
    phrases = [wording.phrase for wording in wordings]
    # A fragment's skeleton can match a message that lacks its phrase, so it may never become familiar.
    whole = [wording.phrase for wording in wordings if not wording.fragment] or phrases
    if any(seen[phrase] < READ_IN_FULL for phrase in whole) or any(_SKELETONS[p] not in kept for p in phrases):
        return block, {}
    cut = len(skeleton) - len(kept) - len(cleaning.skeleton(ending.after))
    return ending, {p: skeleton.count(_SKELETONS[p], 0, cut + len(_SKELETONS[p]) - 1) for p in phrases}


class _Page:
    """One block, squashed, with the way back from a position in it to a line of the log."""

    def __init__(self, block: Block, candidates: list[Wording]) -> None:
        self.plain = [cleaning.plain(part) for part in (block.before, block.body, block.after)]
        self.squashed = [cleaning.squash(part) for part in self.plain]
        before, body, after = (part.replace(b"\n", b"") for part in self.squashed)
        self.text = before + body + after
        self.start, self.end = len(before), len(before) + len(body)
        self.first_line = block.first_line - block.before.count(b"\n")
        self.present = [wording for wording in candidates if wording.phrase in self.text]

    def sightings(self, seen: Counter[bytes], skipped: dict[bytes, int]) -> Iterator[Sighting]:
        hits = [(position, count, w) for w in self.present for position, count in self._positions(w, seen)]
        for position, count, wording in sorted(hits, key=lambda hit: hit[0]):
            if not (wording.fragment and self._within_another(wording, position)):
                yield self._read(wording, position, count + skipped.get(wording.phrase, 0))

    def _positions(self, wording: Wording, seen: Counter[bytes]) -> Iterator[tuple[int, int]]:
        phrase, position = wording.phrase, self.start
        end = self.end + len(phrase) - 1
        while seen[phrase] < READ_IN_FULL:
            position = self.text.find(phrase, position, end)
            if position < 0:
                return
            seen[phrase] += 1
            yield position, 1
            position += len(phrase)
        if count := self.text.count(phrase, position, end):
            yield self.text.rfind(phrase, position, end), count

    def _within_another(self, wording: Wording, position: int) -> bool:
        nearby = self.text[max(0, position - _FRAGMENT_REACH) : position + _LEAD]
        earlier = self.present[: self.present.index(wording)]
        # A warning or a wrapper comes before an error, and is never the same message.
        return any(other.phrase in nearby for other in earlier if other.severity in ("fatal", wording.severity))

    def _read(self, wording: Wording, position: int, count: int) -> Sighting:
        rest = self.text[position : position + _LONGEST]
        # A message that was cut off must not borrow the figures of the next.
        following = (rest.find(other.phrase, 1) for other in self.present if not other.fragment or other is wording)
        length = min((start for start in following if start >= len(wording.phrase)), default=_LONGEST)
        start = max(0, position - _LEAD) if wording.fragment else position
        message = self.text[start : position + length].decode()
        numbers = wording.read(message)
        diagnosis = wording.judge(numbers, message)

        index = bisect_right(self._line_starts, position) - 1
        prefix = cleaning.PREFIX.match(b"\n" + self._plain_lines[index][:_LONGEST])
        lead = (prefix[0] if prefix else b"") + self.text[max(self._line_starts[index], position - _LEAD) : position]
        ranks = _RANK.findall(lead)
        error = LoggedError(
            title=wording.title,
            # A script that catches the error and goes on usually logs it as a warning.
            severity="warning" if b"warn" in lead and wording.severity != "wrapper" else wording.severity,
            cause=diagnosis.cause,
            line=self.first_line + index,
            rank=int(b"".join(ranks[-1])) if ranks else None,
            count=count,
            numbers=numbers,
        )
        return Sighting(error, diagnosis)

    @cached_property
    def _plain_lines(self) -> list[bytes]:
        return b"".join(self.plain).split(b"\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return list(accumulate(map(len, b"".join(self.squashed).split(b"\n")), initial=0))
