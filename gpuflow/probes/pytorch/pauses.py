"""Times the rare, long calls that stop a loop: garbage collection, saving, compiling and emptying the cache."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from gpuflow.probes.core import standins
from gpuflow.probes.core.imports import watch_import
from gpuflow.probes.core.process import SharedState
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.splicing import whole
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.core.wrapping import WRAPPER_CODE, End
from gpuflow.probes.pytorch.compiling import CompilerProbe
from gpuflow.probes.pytorch.detail import DetailSwitch
from gpuflow.record.schema import PAUSES, Pause
from gpuflow.record.unpatched import get_ident, perf_counter

SHORTEST_PAUSE = 0.5e-3


class PauseProbe:
    def __init__(self, process: SharedState, detail: DetailSwitch, compiler: CompilerProbe) -> None:
        self.process, self._detail, self._compiler = process, detail, compiler
        self._collection_started = self._compile_started = 0.0
        self._pausing_threads: set[int] = set()

    @guarded("pause")
    def install(self) -> None:
        process = self.process
        gc.callbacks.append(self._collecting)
        process.on_end.append(lambda: gc.callbacks.remove(self._collecting))
        self._time("saving", Pause.SAVE)
        process.patches.wrap_once_imported("checkpoints", lambda *_, **__: self._begins(Pause.SAVE), "checkpoint")
        self._time("emptying the cache", Pause.EMPTY_CACHE)
        # Dynamo remembers the functions that it finds at import as the originals.
        process.on_end.append(watch_import("torch._dynamo", self._watch_compiler, before=self._detail.suspend))

    def _time(self, patch: str, kind: int) -> None:
        probe = self

        def pausing() -> Any:
            if is_dynamo_compiling() or not (end := probe._begins(kind)):
                return whole()
            try:
                return whole()
            finally:
                end(None)

        self.process.patches.splice_once_imported(patch, pausing, "pause")

    def _begins(self, kind: int) -> End | None:
        if (thread := get_ident()) in self._pausing_threads:
            return None
        if kind == Pause.SAVE:
            self._detail.waits.leave_tensors_alone()  # its copies are part of the checkpoint
        self._pausing_threads.add(thread)
        started = perf_counter()

        def end(_: object) -> None:
            self._pausing_threads.discard(thread)
            self._paused(kind, started)

        return end

    def _collecting(self, stage: str, _: dict[str, int]) -> None:
        if stage == "start":
            self._collection_started = perf_counter()
        elif perf_counter() - self._collection_started >= SHORTEST_PAUSE:
            self._paused(Pause.GARBAGE, self._collection_started)

    @guarded("pause")
    def _paused(self, kind: int, started: float) -> None:
        process, duration = self.process, perf_counter() - started
        # A collection holds the GIL, so it stops the training thread whichever thread set it off.
        if process.tracker.step and (kind == Pause.GARBAGE or process.tracker.thread == get_ident()):
            writer = process.recorder.writer
            writer.row(PAUSES, started, duration, writer.stack_id(call_site()), kind)

    @guarded("compile")
    def _watch_compiler(self) -> None:
        self._detail.resume_scouting()
        skip_code = _skipper()
        for name, module in list(sys.modules.items()):
            if name.startswith(("gpuflow.probes.", "gpuflow.record.", "gpuflow.growth")):
                for code in _code_objects(module):
                    skip_code(code)
        skip_code(WRAPPER_CODE)
        standins.on_new_code[:] = [skip_code]
        standins.relay_at.cache_clear()

        def starting(*_: Any) -> None:
            self._detail.compile_begins()
            self._compile_started = perf_counter()

        def ending(*_: Any) -> None:
            self._paused(Pause.COMPILE, self._compile_started)
            self._compiler.compile_ended()
            self._detail.resume_scouting()

        # These are patches and not callbacks, since torch._dynamo.reset() clears callbacks.
        self.process.patches.wrap("compile start", starting, "compile")
        self.process.patches.wrap("compile end", ending, "compile")
        self.process.patches.wrap_once_imported("compiled graphs", self._compiler.saw_graph, "compiled FLOP")


def _code_objects(module: types.ModuleType) -> list[types.CodeType]:
    """Every function defined in a module, nested ones included."""
    members = [*vars(module).values()]
    for member in [member for member in members if isinstance(member, type) and _is_from(member, module)]:
        members += vars(member).values()
    members = [member.fget if isinstance(member, property) else member for member in members]
    functions = [function for function in members if isinstance(function, types.FunctionType)]
    functions += [function.__wrapped__ for function in functions if hasattr(function, "__wrapped__")]
    codes = [function.__code__ for function in functions if function.__module__ == module.__name__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return codes


def _is_from(kind: type, module: types.ModuleType) -> bool:
    return kind.__module__ == module.__name__ or kind is standins.StandIn  # StandIn has no module of its own.


def _skipper() -> Callable[[types.CodeType], object]:
    """Keeps the compiler out of a function and, from torch 2.7, out of what that calls."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return sys.modules["torch._dynamo"].eval_frame.skip_code  # type: ignore[no-any-return]
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    return lambda code: frames.set_code_exec_strategy(code, strategy)
