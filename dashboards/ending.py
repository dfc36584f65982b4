"""Hands the final report to the pages that are open when the job ends, before the server ends with it."""

from __future__ import annotations

import threading
import time

from gpuflow.live.follower import Follower

LONGEST_POLL = 10.0  # seconds for which a page's question is held open, when there is no news
PATIENCE = 3.0  # for a page to ask for the final report. It may have been closed, or be asleep.


class Pages:
    def __init__(self, follower: Follower) -> None:
        self._follower, self._changed = follower, threading.Condition()
        self._seen: dict[str, float] = {}
        self._sending = 0

    def seen(self, page: str) -> None:
        with self._changed:
            self._seen = self._recent() | {page: time.monotonic()}

    def serving(self, page: str) -> None:
        with self._changed:
            self._seen.pop(page, None)
            self._sending += 1

    def served(self) -> None:
        with self._changed:
            self._sending -= 1
            self._changed.notify_all()

    def see_off(self) -> None:
        """Returns once every open page has the final report."""
        with self._changed:
            self._seen = self._recent()
        if self._seen:
            self._follower.finish()
            with self._changed:
                self._changed.wait_for(lambda: not self._seen, PATIENCE)
                self._changed.wait_for(lambda: not self._sending)

    def _recent(self) -> dict[str, float]:
        return {page: at for page, at in self._seen.items() if time.monotonic() - at < LONGEST_POLL + PATIENCE}
