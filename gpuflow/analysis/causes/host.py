"""Why the training process keeps its device waiting."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis import lines
from gpuflow.analysis.causes.registry import NOTICEABLE, cause, gain_fields, line_fields
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import COMPUTE, HOST, Finding
from gpuflow.record.schema import Pause, Phase

MAX_LINES = 3
MANY_SYNCS = 3
ON_CPU_SHORTEST_STALL = 0.10  # without a GPU, part of any step is plain Python, and no change removes it


def _anomaly_on(evidence: Evidence) -> bool:
    return bool(evidence.model and evidence.model.anomaly_detection)


def _syncs_per_step(evidence: Evidence) -> float:
    return sum(evidence.host.sync_sites[0].values())


def _sync_share(evidence: Evidence) -> float:
    return evidence.host_share(evidence.host.hidden_without_syncs())


def _unsynced(evidence: Evidence) -> float:
    """The part of the host's loss that is left once syncs no longer expose it."""
    return 1 - evidence.host.hidden_without_syncs() / (evidence.host.total or 1.0)


@cause
def slow_host_code(evidence: Evidence) -> Iterator[Finding]:
    host = evidence.host
    if _anomaly_on(evidence):
        return
    scale = _unsynced(evidence) if _syncs_per_step(evidence) >= MANY_SYNCS else 1.0
    least = NOTICEABLE if evidence.on_gpu else ON_CPU_SHORTEST_STALL
    ranked = lines.culprits(host.code, host.loop_functions)
    named = [culprit for culprit in ranked[:MAX_LINES] if evidence.host_share(culprit.weight) * scale >= least]
    for culprit in named:
        share = evidence.host_share(culprit.weight)
        who = f"On rank {evidence.rank}, " if evidence.rank is not None else ""
        yield Finding(
            cause="slow-host-code",
            summary=(
                f"{who}{culprit.name} keeps the {evidence.device_word} waiting for {units.percent(share)} of the run."
            ),
            evidence=[f"That is {evidence.per_step(share)} a step on average.", _cpu_or_waiting(evidence)],
            fixes=["Do it less often, make it cheaper, or move it to a background thread or a DataLoader worker."],
            **line_fields(culprit),
            **gain_fields(evidence, HOST, share * scale),
        )
    code = evidence.host_share(sum(host.code_by_phase.values())) * scale
    if not named and code >= 2 * least:
        phase = Phase.NAMES[max(host.code_by_phase, key=host.code_by_phase.__getitem__)]
        spread = "No single line stands out." if ranked else "No stacks were sampled, so the line is not known."
        yield Finding(
            cause="slow-host-code",
            summary=(
                f"Python code keeps the {evidence.device_word} waiting for {units.percent(code)} of the run (mostly: "
                f"{phase})."
            ),
            evidence=[spread, _cpu_or_waiting(evidence)],
            fixes=["Give each step more work with a larger batch, and log or compute metrics less often."],
            **line_fields(ranked[0] if ranked else None),
            **gain_fields(evidence, HOST, code / 2, doubt=0.8),
        )


def _cpu_or_waiting(evidence: Evidence) -> str:
    tables = evidence.host.tables
    steady = tables.track.steady
    busy = tables.steps.filled("cpu")[steady].sum() / max(float(tables.steps.filled("duration")[steady].sum()), 1e-9)
    return f"The training thread uses a core for {min(1.0, float(busy)):.0%} of the run, and otherwise waits."


@cause
def kernel_launch(evidence: Evidence) -> Iterator[Finding]:
    host = evidence.host
    share = evidence.host_share(host.launch) * _unsynced(evidence)
    if share < NOTICEABLE or _anomaly_on(evidence):
        return
    operations = sum(host.operations.values())
    yield Finding(
        cause="kernel-launch",
        summary="The GPU finishes each kernel before Python has launched the next.",
        evidence=[
            f"A step makes about {operations:,.0f} tensors in {evidence.per_step(share)} of host time, "
            f"for {evidence.per_step(evidence.shares[COMPUTE])} of GPU work.",
            "The prediction is for twice the batch size, in samples a second.",
        ],
        fixes=[
            "Use a larger batch.",
            'Use torch.compile(model, mode="reduce-overhead") or CUDA graphs, and a fused optimizer.',
        ],
        side_effects=["A larger batch needs more memory, and may need another learning rate."],
        **line_fields(next(iter(lines.culprits(host.launch_stacks)), None)),
        **gain_fields(evidence, HOST, min(share, (share + float(evidence.shares[COMPUTE])) / 2), doubt=0.3),
    )


@cause
def host_sync(evidence: Evidence) -> Iterator[Finding]:
    """Time inside .item() is no loss. What is lost is the host work that could have run ahead of the GPU."""
    share, calls = _sync_share(evidence), evidence.host.sync_sites[0]
    if share < 1.5 * NOTICEABLE or not calls or _anomaly_on(evidence):
        return
    sites = lines.culprits(calls, {(frame.file, frame.function) for stack in calls for frame in stack})
    yield Finding(
        cause="host-sync",
        summary=(
            f"The host stops for the GPU {units.plural(round(sum(calls.values()), 1), 'time')} a step, "
            "so it cannot prepare the next work meanwhile."
        ),
        evidence=[f"{site.weight:.3g} a step at {site.name}." for site in sites[:3]]
        + ["All of them must go: the wait moves to the next sync that is left."],
        fixes=["Keep values on the GPU and read them every N steps. Copy pinned batches with non_blocking=True."],
        side_effects=["Logged values arrive later."],
        **line_fields(sites[0]),
        **gain_fields(evidence, HOST, share, doubt=0.3),
    )


def _pause(
    evidence: Evidence, name: str, kinds: tuple[int, ...], what: str, fix: str, side_effect: str
) -> Iterator[Finding]:
    losses = [evidence.host.pauses[kind] for kind in kinds]
    if (share := evidence.host_share(sum(loss.seconds for loss in losses))) >= NOTICEABLE:
        main = max(losses, key=lambda loss: loss.seconds)
        site = next(iter(lines.culprits(main.sites)), None)
        yield Finding(
            cause=name,
            summary=f"{what} keeps the {evidence.device_word} waiting for {units.percent(share)} of the run"
            + (f", at {site.name}." if site and site.weight > 0.5 * main.seconds else "."),
            evidence=[
                (
                    f"It happened {units.plural(main.count, 'time')}, "
                    f"for {units.duration(main.duration / main.count)} each."
                )
            ],
            fixes=[fix],
            side_effects=[side_effect],
            **line_fields(site),
            **gain_fields(evidence, HOST, share),
        )


@cause
def checkpoint(evidence: Evidence) -> Iterator[Finding]:
    fix = "Save less often, to a local disk, or in the background (torch.distributed.checkpoint.async_save)."
    return _pause(evidence, "checkpoint", (Pause.SAVE,), "Saving checkpoints", fix, "A crash loses more work.")


@cause
def garbage_collection(evidence: Evidence) -> Iterator[Finding]:
    sites = lines.combined(evidence.host.pauses[kind].sites for kind in (Pause.GARBAGE, Pause.EMPTY_CACHE))
    top = lines.first_user_frame(max(sites, key=sites.__getitem__)) if sites else None
    called = top and re.search(r"collect|empty_cache", top.source)
    fix = (
        "Remove gc.collect() and empty_cache() from the loop."
        if called
        else "Call gc.freeze() after set-up, and keep large data in arrays."
    )
    what = "Collecting garbage or emptying the cache"
    return _pause(
        evidence, "garbage-collection", (Pause.GARBAGE, Pause.EMPTY_CACHE), what, fix, "Reserved memory may rise."
    )


@cause
def recompilation(evidence: Evidence) -> Iterator[Finding]:
    if evidence.host.pauses[Pause.COMPILE].count < 3:  # once more for evaluation, or for dynamic shapes, is normal
        return iter(())
    fix = "See why with TORCH_LOGS=recompiles. Use dynamic=True, or pad to a few fixed shapes."
    return _pause(
        evidence, "recompilation", (Pause.COMPILE,), "Compiling again after warm-up", fix, "Padding adds compute."
    )


@cause
def anomaly_detection(evidence: Evidence) -> Iterator[Finding]:
    if _anomaly_on(evidence):
        share = evidence.host_share(evidence.host.total)
        stacks = lines.combined([evidence.host.code, evidence.host.launch_stacks])
        in_model = {stack: weight for stack, weight in stacks.items() if lines.phase_of(stack) != Phase.BETWEEN}
        yield Finding(
            cause="anomaly-detection",
            summary=(
                "Autograd's anomaly detection is on: it records a traceback for every operation, "
                "and checks every gradient."
            ),
            evidence=[f"The {evidence.device_word} waits for the host {units.percent(share)} of the time."],
            fixes=["Remove torch.autograd.set_detect_anomaly(True), or Lightning's detect_anomaly=True."],
            side_effects=["A NaN is no longer traced to its source."],
            stack=next((culprit.stack for culprit in lines.culprits(in_model)), []),
            **(gain_fields(evidence, HOST, 0.75 * share, doubt=0.3) if evidence.on_gpu else {}),
        )


@cause
def model_on_cpu(evidence: Evidence) -> Iterator[Finding]:
    gpus = [gpu for gpu in evidence.gpus.all if gpu.source.host == evidence.track.source.host]
    if (
        gpus
        and not evidence.on_gpu
        and evidence.model
        and evidence.model.device == "cpu"
        and evidence.shares[COMPUTE] >= 0.3
    ):
        yield Finding(
            cause="model-on-cpu",
            summary=(
                f"The model runs on the CPU, although this machine has a GPU ({gpus[0].info.name or 'name unknown'})."
            ),
            evidence=[
                (
                    f"Its {units.quantity(evidence.model.parameters)} parameters take "
                    f"{evidence.per_step(evidence.shares[COMPUTE])} a step."
                )
            ],
            fixes=[
                (
                    "Move the model and each batch with .to('cuda'). If torch.cuda.is_available() is False, "
                    "run `gpuflow doctor`."
                )
            ],
            ceiling=evidence.ceiling(COMPUTE),
        )
