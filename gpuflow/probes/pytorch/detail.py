"""Switches the probes that cost too much for every step."""

from __future__ import annotations

from gpuflow.probes.core.process import SharedState
from gpuflow.probes.pytorch.forwards import ForwardProbe
from gpuflow.probes.pytorch.waits import WaitProbe
from gpuflow.record.schema import StepKind


class DetailSwitch:
    def __init__(self, process: SharedState, forwards: ForwardProbe, waits: WaitProbe) -> None:
        self._process, self.forwards, self.waits = process, forwards, waits

    def turn_on(self) -> None:
        self.forwards.switch(True)
        self.waits.switch_on()

    def turn_off(self) -> None:
        self.forwards.switch(self._scouting())
        self.waits.switch_off()

    def suspend(self) -> None:
        """Turns the detailed probes off until the next detailed step."""
        self._process.tracker.marks.open = False
        self.forwards.switch(False)
        self.waits.switch_off()

    def compile_begins(self) -> None:
        """The compiler must see only the job's own code, and that code must not change after it is compiled."""
        self._process.tracker.stay_alert()
        self.waits.compile_begins()
        self.forwards.stay()
        self.suspend()

    def resume_scouting(self) -> None:
        if self._scouting():
            self.forwards.switch(True)

    def _scouting(self) -> bool:
        """Tells whether forward passes must be watched, because no loader or backward pass marks the steps."""
        cutter = self._process.tracker.cutter
        return not self._process.dormant and (cutter.strongest_kind == StepKind.FORWARD or cutter.evaluation.expected)
