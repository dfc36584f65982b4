"""Makes a stored run live again: it holds back the run's last rows, and appends them as their time comes."""

import contextlib
import json
import os
import threading
import time

import numpy as np

from gpuflow.record import schema
from gpuflow.record.reader import dtype_of


class Growing:
    def __init__(self, folder, held_seconds):
        """The run must have been written with `status=None`."""
        self.folder, self._held = folder, {}
        writers = [*(folder / schema.PROCESSES).iterdir(), *(folder / schema.NODES).iterdir()]
        self.end = float(self._rows(writers[0], schema.STEPS)["time"][-1])
        self.now = self.end - held_seconds
        for writer in writers:
            self._hold_back(writer)
        self._writers = writers
        self.set_clock()

    def set_clock(self):
        """So that the last row was written just now."""
        manifest = json.loads((self.folder / schema.MANIFEST).read_text())
        shift = time.time() - self.now - manifest["started"]
        (self.folder / schema.MANIFEST).write_text(json.dumps(manifest | {"started": manifest["started"] + shift}))
        for writer in self._writers:
            header, *rest = (writer / schema.EVENTS).read_text().splitlines(keepends=True)
            header = json.loads(header)
            header["wall_offset"] += shift
            (writer / schema.EVENTS).write_text("".join([json.dumps(header), "\n", *rest]))

    def grow(self, seconds):
        self.now += seconds
        for file, (times, rows) in self._held.items():
            if due := int(np.searchsorted(times, self.now, "right")):
                with open(file, "ab") as opened:
                    opened.write(rows[:due].tobytes())
                self._held[file] = times[due:], rows[due:]

    def stop(self, writer):
        """As if that process hung."""
        self._held = {file: held for file, held in self._held.items() if file.parent != writer}

    def finish(self, status=0):
        self.grow(np.inf)
        for node in (self.folder / schema.NODES).iterdir():
            with open(node / schema.EVENTS, "a") as opened:
                opened.write(json.dumps({"event": "exit", "time": self.end + 1, "status": status}) + "\n")

    @contextlib.contextmanager
    def in_real_time(self, every=1.0):
        stop = threading.Event()

        def feed():
            os.nice(19)  # of this thread alone, on Linux. It stands for the work of other machines.
            last = time.monotonic()
            while not stop.wait(every):
                seconds, last = time.monotonic() - last, time.monotonic()
                self.grow(seconds)

        feeder = threading.Thread(target=feed, daemon=True)
        feeder.start()
        try:
            yield
        finally:
            stop.set()
            feeder.join()

    @staticmethod
    def _rows(writer, table):
        return np.fromfile(writer / table.file, dtype_of(table))

    def _hold_back(self, writer):
        steps = self._rows(writer, schema.STEPS) if (writer / schema.STEPS.file).exists() else None
        for table in schema.TABLES:
            if (file := writer / table.file).exists():
                rows = self._rows(writer, table)
                times = rows["time"] if "time" in table.columns else steps["time"][rows["step"]]
                order = np.argsort(times, kind="stable")
                times, rows = times[order], rows[order]
                kept = int(np.searchsorted(times, self.now, "right"))
                rows[:kept].tofile(file)
                self._held[file] = times[kept:].copy(), rows[kept:].copy()
