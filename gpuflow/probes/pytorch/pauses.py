"""Times the rare, long calls that stop a loop: garbage collection, saving, compiling and emptying the cache."""

from __future__ import annotations

import gc
import sys
import types
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gpuflow.probes.core.imports import watch_import
from gpuflow.probes.core.patches import Function
from gpuflow.probes.core.process import Process
from gpuflow.probes.core.safety import guarded
from gpuflow.probes.core.stacks import call_site
from gpuflow.probes.pytorch.detail import DetailSwitch
from gpuflow.record.schema import PAUSES, Pause

SHORTEST_PAUSE = 0.5e-3


class PauseProbe:
    def __init__(self, process: Process, detail: DetailSwitch) -> None:
        self.process, self._detail = process, detail
        self._collection_started = self._compile_started = 0.0

    @guarded("pause")
    def install(self) -> None:
        process = self.process
        gc.callbacks.append(self._collecting)
        process.on_end.append(lambda: gc.callbacks.remove(self._collecting))
        self._time(torch.serialization, "save", Pause.SAVE)
        self._time(torch.cuda.memory, "empty_cache", Pause.EMPTY_CACHE)
        # One object under both names, so that it still pickles.
        process.patches.replace(torch, "save", torch.serialization.save)
        process.patches.replace(torch.cuda, "empty_cache", torch.cuda.memory.empty_cache)
        process.on_end += [
            watch_import("safetensors.torch", self._time_safetensors),
            # Dynamo remembers the methods that it finds at import as the originals.
            watch_import("torch._dynamo", self._watch_compiler, before=self._detail.suspend),
        ]

    @guarded("pause")
    def _time_safetensors(self) -> None:
        self._time(sys.modules["safetensors.torch"], "save_file", Pause.SAVE)

    def _time(self, owner: Any, name: str, kind: int) -> None:
        def timed(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                if kind == Pause.SAVE:
                    self._detail.waits.leave_tensors_alone()  # its copies are part of the checkpoint
                started = perf_counter()
                try:
                    return original(*args, **kwargs)
                finally:
                    self._paused(kind, started)

            return call

        self.process.patches.wrap(owner, name, timed)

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
        dynamo = sys.modules["torch._dynamo"]
        for name, module in list(sys.modules.items()):
            if name.startswith(("gpuflow.probes.", "gpuflow.record.", "gpuflow.growth")):
                for code in _code_objects(module):
                    dynamo.eval_frame.skip_code(code)

        def starts(original: Function) -> Function:
            def run(*args: Any) -> Any:
                self._detail.waits.compiling()
                self._detail.suspend()  # so that what is traced is exactly the job's own code
                self._compile_started = perf_counter()
                return original(*args)

            return run

        def ends(original: Function) -> Function:
            def run(*args: Any) -> Any:
                self._paused(Pause.COMPILE, self._compile_started)
                self._detail.resume_scouting()
                return original(*args)

            return run

        # Not registered as callbacks, since torch._dynamo.reset() clears those.
        self.process.patches.wrap(dynamo.callback_handler, "run_start_callbacks", starts)
        self.process.patches.wrap(dynamo.callback_handler, "run_end_callbacks", ends)


def _code_objects(module: types.ModuleType) -> list[types.CodeType]:
    """Every function defined in a module, nested ones included."""
    members = [*vars(module).values()]
    for member in [member for member in members if isinstance(member, type) and member.__module__ == module.__name__]:
        members += vars(member).values()
    members = [member.fget if isinstance(member, property) else member for member in members]
    functions = [function for function in members if isinstance(function, types.FunctionType)]
    functions += [function.__wrapped__ for function in functions if hasattr(function, "__wrapped__")]
    codes = [function.__code__ for function in functions if function.__module__ == module.__name__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return codes
