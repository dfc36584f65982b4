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
from gpuflow.explain.wording import Message, Wording
from gpuflow.explain.wordings import CLUES, WORDINGS

# After this many of one wording, only the last of each block is read, and the rest are counted with it.
READ_IN_FULL = 2000
# After this much text with clues in it, a phrase must show in the skeleton. Only an unusual prefix in the middle
# of a wrapped phrase can then hide a message.
SEARCHED_IN_FULL = 32 << 20
# A paste is searched even without a clue, which a prefix in the middle of a wrapped word can hide.
_PASTE = 1 << 16
_CLUES = {clue: cleaning.skeleton(clue) for clue in CLUES}
_SKELETONS = {wording.phrase: cleaning.skeleton(wording.phrase) for wording in WORDINGS}
_CLUE_OF = {wording: max((clue for clue in CLUES if clue in wording.phrase), key=len) for wording in WORDINGS}
# In squashed characters: the longest message, the farthest that a fragment lies from its message's phrase,
# the most that a message has before its phrase, and how much of the log before it a judge sees.
_LONGEST, _FRAGMENT_REACH, _LEAD, _CONTEXT = 3000, 700, 100, 2000
_NARROWEST_TERMINAL = 20
_RANK = re.compile(rb"(?:rank|\[default)[ :=_]?(\d{1,6})|\[\d+,(\d{1,6})\]<std|^\s*(\d{1,5}): ")


class Sighting(NamedTuple):
    error: LoggedError
    diagnosis: Diagnosis


def sightings(blocks: Iterable[Block]) -> Iterator[Sighting]:
    """Every error in the log, in order."""
    seen: Counter[Wording] = Counter()
    searched = 0
    for block in blocks:
        skeleton = cleaning.skeleton(block.body + block.after)
        clues = {clue for clue, rough in _CLUES.items() if rough in skeleton}
        if not clues and (block.before or len(block.body) > _PASTE):
            continue
        searched += len(block.body)
        if searched < SEARCHED_IN_FULL:
            yield from _Page(block, list(WORDINGS)).sightings(seen, {})
            continue
        skeleton_before = cleaning.skeleton(block.before)
        candidates = [
            wording
            for wording in WORDINGS
            if _CLUE_OF[wording] in clues
            and (_SKELETONS[wording.phrase] in skeleton or _SKELETONS[wording.phrase] in skeleton_before)
        ]
        if candidates:
            block, skipped = _skip_repeats(block, skeleton, candidates, seen)
            yield from _Page(block, candidates).sightings(seen, skipped)


def _skip_repeats(
    block: Block, skeleton: bytes, wordings: list[Wording], seen: Counter[Wording]
) -> tuple[Block, dict[bytes, int]]:
    """In a flood of familiar errors, keep only the block's ending, and count each phrase in the rest."""
    ending = block.ending()
    kept = cleaning.skeleton(ending.body)
    phrases = [wording.phrase for wording in wordings]
    # A fragment's skeleton can match a message that lacks its phrase, so it may never become familiar.
    whole = [wording for wording in wordings if not wording.fragment] or wordings
    if any(seen[wording] < READ_IN_FULL for wording in whole) or any(_SKELETONS[p] not in kept for p in phrases):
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
        clues = {clue for clue in {_CLUE_OF[wording] for wording in candidates} if clue in self.text}
        self.present = [w for w in candidates if _CLUE_OF[w] in clues and w.occurs(self.text, 0, len(self.text))]

    def sightings(self, seen: Counter[Wording], skipped: dict[bytes, int]) -> Iterator[Sighting]:
        hits = [(position, count, w) for w in self.present for position, count in self._positions(w, seen)]
        for position, count, wording in sorted(hits, key=lambda hit: hit[0]):
            if wording.fragment and self._within_another(wording, position):
                continue
            if sighting := self._read(wording, position, count + skipped.get(wording.phrase, 0)):
                yield sighting

    def _positions(self, wording: Wording, seen: Counter[Wording]) -> Iterator[tuple[int, int]]:
        positions = list(wording.positions(self.text, self.start, self.end + len(wording.phrase) - 1))
        in_full = positions[: READ_IN_FULL - seen[wording]]
        seen[wording] += len(in_full)
        yield from ((position, 1) for position in in_full)
        if count := len(positions) - len(in_full):
            yield positions[-1], count

    def _within_another(self, wording: Wording, position: int) -> bool:
        earlier = self.present[: self.present.index(wording)]
        # A warning or a wrapper comes before an error, and is never the same message.
        return any(
            other.occurs(self.text, position - _FRAGMENT_REACH, position + _LEAD)
            for other in earlier
            if other.severity in ("fatal", wording.severity)
        )

    def _read(self, wording: Wording, position: int, count: int) -> Sighting | None:
        # A message that was cut off must not borrow the figures of the next.
        end = position + _LONGEST
        for other in self.present:
            if not other.fragment or other is wording:
                end = next(other.positions(self.text, position + len(wording.phrase), end), end)
        before, text = self.text[max(0, position - _CONTEXT) : position].decode(), self.text[position:end].decode()
        numbers = wording.read(before[-_LEAD:] + text if wording.fragment and not wording.then else text)
        diagnosis = wording.judge(Message(before, text, numbers, self.text[position : position + _LONGEST].decode()))
        if diagnosis is None:
            return None

        index = bisect_right(self._line_starts, position) - 1
        first = self._unwrapped_start(index)
        prefix = cleaning.PREFIX.match(b"\n" + self._plain_lines[first][:_LONGEST])
        lead = (prefix[0] if prefix else b"") + self.text[max(self._line_starts[first], position - _LEAD) : position]
        ranks = _RANK.findall(lead)
        # A script that catches the error and goes on usually logs it as a warning. NCCL calls its errors warnings.
        caught = b"warn" in lead and "ncclwarn" not in before[-len(lead) - len("nccl") :]
        error = LoggedError(
            title=wording.title,
            severity="warning" if caught and wording.severity != "wrapper" else wording.severity,
            cause=diagnosis.cause,
            line=self.first_line + index,
            rank=int(b"".join(ranks[-1])) if ranks else None,
            count=count,
            numbers=numbers,
        )
        return Sighting(error, diagnosis)

    def _unwrapped_start(self, index: int) -> int:
        """The line with the rank and the log level. A terminal's breaks show as a run of lines of one length."""
        lines, first = self._plain_lines, index
        width = len(lines[index])
        if width < _NARROWEST_TERMINAL or cleaning.PREFIX.match(b"\n" + lines[index][:_LONGEST]):
            return index
        while first and len(lines[first - 1]) == width and (index - first) * width < _LEAD:
            first -= 1
        return first

    @cached_property
    def _plain_lines(self) -> list[bytes]:
        return b"".join(self.plain).split(b"\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return list(accumulate(map(len, b"".join(self.squashed).split(b"\n")), initial=0))
