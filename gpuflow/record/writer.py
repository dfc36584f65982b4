"""Appends rows, events and stacks to one folder. Standard library only: this runs inside the job."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gpuflow.record import schema
from gpuflow.record.frames import RELAY, RawFrame, Roots, tells_the_phase
from gpuflow.record.masking import mask_fields
from gpuflow.record.quoting import loops_around, polls_a_queue, source_line, valid_text
from gpuflow.record.unpatched import json, os, time

# After WHOLE_NAMES stacks and frames have been named, new stacks are shortened. After MOST_NAMES they get no name.
WHOLE_NAMES, MOST_NAMES = 20_000, 100_000
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
_WIDTHS = {table.file: table.width for table in schema.TABLES}


def wall_offset() -> float:
    """What to add to this node's monotonic clock to get Unix time."""
    return time.time() - time.perf_counter()


class Writer:
    """Rows queue in memory until `flush`, so the training thread never waits for a disk. All text is masked.

    A write that fails (a full disk, a deleted folder) ends the recording, and never raises.
    """

    def __init__(self, root: str, *parts: str) -> None:
        self.move_to(root, *parts)
        self.error: str | None = None
        self.bytes_written = 0
        self.roots = Roots()
        # Decides which files' source lines are stored.
        self.quotes: Callable[[str], bool] = lambda file: self.roots.is_user_file(file)
        self._queues: dict[str, deque[Any]] = {}
        self._packers: dict[str, Callable[..., bytes]] = {}
        self._opened: set[str] = set()
        self._named: set[int] = set()
        self._names_ran_out = False
        self._lock = threading.Lock()

    def move_to(self, root: str, *parts: str) -> None:
        """Sets the folder to write to. Call this before the first flush."""
        self.root, self.parts = root, parts
        self.folder = os.path.join(root, *parts)

    def appender(self, table: schema.RowFile) -> Callable[[bytes], None]:
        return self._queue(table.file).append

    def deferrer(self, table: schema.RowFile, pack: Callable[..., bytes]) -> Callable[[tuple[Any, ...]], None]:
        """Returns a function that queues arguments for `pack`, since packing them together in `flush` is faster."""
        self._packers[table.file] = pack
        return self._queue(table.file).append

    def row(self, table: schema.RowFile, *values: float) -> None:
        self._queue(table.file).append(table.pack(*values))

    def event(self, kind: str, /, **fields: Any) -> None:
        self._line(schema.EVENTS, {"event": kind, "time": time.perf_counter(), **fields})

    def stack_id(self, stack: Sequence[RawFrame], vital: bool = False) -> int:
        """Ids are hashes, so that workers which reuse a folder agree on them. 0 is an unknown stack.

        `vital` stacks, such as a crash's, are always named whole.
        """
        stack = tuple(frame for frame in stack if frame[2] != RELAY)
        identity = _hash(repr(stack))
        if identity not in self._named and len(self._named) >= WHOLE_NAMES and not vital:
            identity = _hash(repr(stack := self._shortened(stack)))
        if identity not in self._named:
            if not stack:
                return 0
            if len(self._named) >= MOST_NAMES and not vital:
                self._run_out_of_names()
                return 0
            self._named.add(identity)
            self._line(schema.STACK_NAMES, {"stack": identity, "frames": [self._frame_id(frame) for frame in stack]})
        return identity

    def _shortened(self, stack: tuple[RawFrame, ...]) -> tuple[RawFrame, ...]:
        """Keeps two user frames, the function they call, and the phase. Paths through libraries vary without limit."""
        users = [depth for depth, frame in enumerate(stack) if self.roots.is_user_file(frame[0])][:2]
        called = max(0, users[0] - 1) if users else 0
        phase = [depth for depth, frame in enumerate(stack) if tells_the_phase(frame)][-3:]
        kept = sorted({called, *users, *phase, len(stack) - 1}) if stack else []
        return tuple(stack[depth] if depth in users else (stack[depth][0], 0, stack[depth][2]) for depth in kept)

    def _run_out_of_names(self) -> None:
        if not self._names_ran_out:
            self._names_ran_out = True
            self.event("notice", text=f"After {MOST_NAMES:,} different stacks, new ones could not be given a line.")

    def flush(self) -> None:
        # A signal handler may interrupt a flush and call it again, so do not wait for ever.
        if not self._lock.acquire(timeout=2):
            return
        try:
            for file, queue in list(self._queues.items()):
                rows = [queue.popleft() for _ in range(len(queue))]
                data = b"".join([row if type(row) is bytes else self._packers[file](*row) for row in rows])
                if data and not self.error:
                    try:
                        self._append(file, data)
                    except OSError as error:
                        self.error = error.strerror or repr(error)
        finally:
            self._lock.release()

    def _frame_id(self, frame: RawFrame) -> int:
        identity = _hash(repr(frame))
        if identity not in self._named:
            self._named.add(identity)
            file, line, function = frame
            source = source_line(file, line) if self.quotes(file) else ""
            fields = {"frame": identity, "file": valid_text(file), "line": line, "function": function, "source": source}
            polls = {"polls": True} if source and polls_a_queue(file, line) else {}
            loops = {"loops": around} if source and (around := loops_around(file, line)) else {}
            self._line(schema.STACK_NAMES, fields | polls | loops)
        return identity

    def _queue(self, file: str) -> deque[Any]:
        return self._queues.setdefault(file, deque())

    def _line(self, file: str, fields: dict[str, Any]) -> None:
        text = json.dumps(mask_fields(fields), separators=(",", ":"), default=str, ensure_ascii=False)
        self._queue(file).append(text.encode(errors="replace") + b"\n")

    def _append(self, file: str, data: bytes) -> None:
        if not self._opened:
            self._make_folder()
        # Opened for each flush: the job may close descriptors that it does not know, and NFS publishes on close.
        descriptor = os.open(os.path.join(self.folder, file), _APPEND, 0o600)
        try:
            if file not in self._opened:
                self._opened.add(file)
                size = os.fstat(descriptor).st_size
                self.bytes_written += size
                if torn := size % _WIDTHS.get(file, 1):  # left by a killed worker that used this folder
                    os.ftruncate(descriptor, size - torn)
            view = memoryview(data)
            while view:
                view = view[os.write(descriptor, view) :]
            self.bytes_written += len(data)
        finally:
            os.close(descriptor)

    def _make_folder(self) -> None:
        """Never makes the root again: a run that the user deleted stays deleted."""
        for depth in range(1, len(self.parts) + 1):
            path = os.path.join(self.root, *self.parts[:depth])
            try:
                os.mkdir(path, 0o700)
            except FileExistsError:
                continue


def _hash(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) or 1
