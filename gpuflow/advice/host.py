"""The words for a training process that keeps its device waiting."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Context, Words, name_of, words_for
from gpuflow.analysis.causes import host

_COLLECTING = "Collecting garbage or emptying the cache"
_IN_THE_MODEL = (
    "This is part of the model's own pass. Make its tensors on the GPU (device=x.device), and use whole-tensor "
    "operations in place of Python loops and NumPy.",
    "Compute what is the same in every step once, and keep it with register_buffer().",
)
_IN_THE_LOOP = (
    "Do it less often, or make it cheaper. If it prepares the batch, move it to a DataLoader worker; if it only logs "
    "or saves, to a background thread.",
)
_PAUSES: dict[host.PauseKind, tuple[str, str, str]] = {  # what it is, its fix, and the fix's side effect
    "saving": (
        "Saving checkpoints",
        "Save less often, to a local disk, or in the background (torch.distributed.checkpoint.async_save).",
        "A crash loses more work.",
    ),
    "collecting by call": (
        _COLLECTING,
        "Remove gc.collect() and empty_cache() from the loop.",
        "Reserved memory may rise.",
    ),
    "collecting": (
        _COLLECTING,
        "Call gc.freeze() after set-up, and keep large data in arrays.",
        "Reserved memory may rise.",
    ),
    "compiling": (
        "Compiling again after warm-up",
        "See why with TORCH_LOGS=recompiles. Use dynamic=True, or pad to a few fixed shapes.",
        "Padding adds compute.",
    ),
}


def _keeps_waiting(context: Context, share: float) -> str:
    return f"keeps the {context.device} waiting for {units.percent(share)} of the run"


def _thread(busy: float) -> str:
    return f"The training thread uses a core for {busy:.0%} of the run, and otherwise waits."


@words_for.register
def slow_line(facts: host.SlowLine, context: Context) -> Words:
    who = f"On rank {context.rank}, " if context.rank is not None else ""
    return Words(
        f"{who}{context.culprit} {_keeps_waiting(context, facts.share)}.",
        evidence=[f"That is {units.duration(facts.seconds)} a step on average.", _thread(facts.thread_busy)],
        fixes=list(_IN_THE_MODEL if facts.in_model else _IN_THE_LOOP),
    )


@words_for.register
def slow_code(facts: host.SlowCode, context: Context) -> Words:
    spread = "No single line stands out." if facts.sampled else "No stacks were sampled, so the line is not known."
    return Words(
        f"Python code {_keeps_waiting(context, facts.share)} (mostly: {facts.phase}).",
        evidence=[spread, _thread(facts.thread_busy)],
        fixes=["Give each step more work with a larger batch, and log or compute metrics less often."],
    )


@words_for.register
def kernel_launch(facts: host.KernelLaunch, context: Context) -> Words:
    return Words(
        "The GPU finishes each kernel before Python has launched the next.",
        evidence=[
            f"A step makes about {facts.tensors:,.0f} tensors in {units.duration(facts.launching)} of host time, "
            f"for {units.duration(facts.compute)} of GPU work.",
            "The prediction is for twice the batch size, in samples a second.",
        ],
        fixes=[
            "Use a larger batch.",
            'Use torch.compile(model, mode="reduce-overhead") or CUDA graphs, and a fused optimizer.',
        ],
        side_effects=["A larger batch needs more memory, and may need another learning rate."],
    )


@words_for.register
def host_sync(facts: host.HostSync, context: Context) -> Words:
    sites = [f"{calls:.3g} a step at {name_of(spot)}." for calls, spot in facts.sites]
    return Words(
        f"The host stops for the GPU {units.plural(round(facts.calls, 1), 'time')} a step, "
        "so it cannot prepare the next work meanwhile.",
        evidence=[*sites, "All of them must go: the wait moves to the next sync that is left."],
        fixes=["Keep values on the GPU and read them every N steps. Copy pinned batches with non_blocking=True."],
        side_effects=["Logged values arrive later."],
    )


@words_for.register
def paused(facts: host.Paused, context: Context) -> Words:
    what, fix, side_effect = _PAUSES[facts.kind]
    return Words(
        f"{what} {_keeps_waiting(context, facts.share)}" + (f", at {context.culprit}." if facts.at_one_line else "."),
        evidence=[f"It happened {units.plural(facts.times, 'time')}, for {units.duration(facts.seconds_each)} each."],
        fixes=[fix],
        side_effects=[side_effect],
    )


@words_for.register
def anomaly_detection(facts: host.AnomalyDetection, context: Context) -> Words:
    return Words(
        "Autograd's anomaly detection is on: it records a traceback for every operation, and checks every gradient.",
        evidence=[f"The {context.device} waits for the host {units.percent(facts.share)} of the time."],
        fixes=["Remove torch.autograd.set_detect_anomaly(True), or Lightning's detect_anomaly=True."],
        side_effects=["A NaN is no longer traced to its source."],
    )


@words_for.register
def model_on_cpu(facts: host.ModelOnCpu, context: Context) -> Words:
    return Words(
        f"The model runs on the CPU, although this machine has a GPU ({facts.gpu or 'name unknown'}).",
        evidence=[f"Its {units.quantity(facts.parameters)} parameters take {units.duration(facts.seconds)} a step."],
        fixes=[
            "Move the model and each batch with .to('cuda'). If torch.cuda.is_available() is False, "
            "run `gpuflow doctor`."
        ],
    )
