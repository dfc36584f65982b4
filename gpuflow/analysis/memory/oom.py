"""Why the GPU ran out of memory. The run's history settles what the error's numbers alone cannot."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow import units
from gpuflow.analysis import lines
from gpuflow.analysis.memory.usage import DeviceMemory
from gpuflow.analysis.model import Finding, Memory
from gpuflow.explain import Numbers, ProcessMemory, diagnose, fixes_for
from gpuflow.record import events

SPIKE = 1.25
LEAK_MATTERS = 0.1  # of the memory in live tensors


def post_mortem(device: DeviceMemory, memory: Memory, leaks: list[Finding]) -> list[Finding]:
    """Likeliest cause first."""
    oom, told = device.oom, memory.oom
    assert oom and told
    where = "evaluation" if oom.evaluating else told.phase
    facts = [
        f"In {where} after {units.plural(told.step, 'step')}, {units.size(oom.requested)} was refused with "
        f"{units.size(oom.free)} of {units.size(oom.total)} free.",
        (
            f"Live tensors held {units.size(oom.allocated)}, "
            f"and the cache {units.size(oom.reserved - oom.allocated)} more."
        ),
    ]

    def finding(cause: str, summary: str, *more: str) -> Finding:
        return Finding(
            cause=cause,
            summary=summary,
            evidence=[*more, *facts],
            fixes=fixes_for(cause),
            stack=told.stack,
            change_at=next(iter(told.stack), None),
            rank=device.rank if len(device.evidence.run.processes) > 1 else None,
        )

    history = []
    if oom.evaluating and oom.grad_enabled:
        held = (
            f"{units.size(oom.held_at_step_end)} was still held from earlier batches." if oom.held_at_step_end else ""
        )
        summary = "Evaluation ran with gradients on, so it kept the activations of its batches."
        history.append(
            finding(
                "eval-with-grad", summary, *filter(None, [held]), "`gpuflow rehearse` reaches evaluation in a minute."
            )
        )
    if memory.leaks and memory.leaks[0].where == "device" and memory.leaks[0].grown >= LEAK_MATTERS * oom.allocated:
        if history:  # the graphs that it keeps are that growth
            history[0].evidence.insert(0, leaks.pop(0).summary)
        else:
            leaks[0].evidence += facts
            history.append(leaks[0])
    if spike := _spike(device):
        history.append(finding("input-spike", spike))
    by_numbers = _by_numbers(device, oom)
    verdict = finding(*by_numbers)
    if verdict.cause == "capacity" and memory.split:
        split = memory.split
        verdict.evidence.append(
            f"Parameters take {units.size(split.parameters)}, gradients {units.size(split.gradients)}, optimizer state "
            f"{units.size(split.optimizer_state)}, and activations and the rest "
            f"{units.size(split.activations + split.batch)}."
        )
    if verdict.cause in ("capacity", "unknown", "single-huge-allocation", "fragmentation"):
        return history + [verdict] * (not history or verdict.cause == "fragmentation")
    mostly_ours = oom.reserved > oom.total / 2
    return [*history, verdict] if mostly_ours else [verdict, *history]


def _spike(device: DeviceMemory) -> str | None:
    oom, crash, model = device.oom, device.source.last(events.Crash), device.model
    assert oom
    now, before = (oom.batch_elements, oom.batch), (oom.largest_elements, oom.largest_batch)
    if not oom.batch_elements and crash and model:
        now, before = (crash.input_elements, crash.inputs), (model.input_elements, model.inputs)
    if oom.step and now[0] and before[0] and now[0] > SPIKE * before[0]:
        return (
            f"This batch, {' '.join(now[1])}, is {now[0] / before[0]:.1f} times the largest before it, "
            f"{' '.join(before[1])}."
        )
    return None


def _by_numbers(device: DeviceMemory, oom: events.OutOfMemory) -> tuple[str, ...]:
    others = device.neighbours(device.source.when(oom))
    numbers = Numbers(
        requested=oom.requested,
        total=oom.total,
        free=oom.free,
        allocated=oom.allocated,
        reserved=oom.reserved,
        allowed=oom.limit if oom.limit < 0.99 * oom.total else None,
    )
    strays = _stray_contexts(device, others or {})
    if strays and sum(strays.values()) + oom.free >= oom.requested:
        return "stray-context", _stray_summary(strays)
    if others is not None:
        numbers.other_processes = [ProcessMemory(pid=pid, bytes=size) for pid, size in others.items()]
        # NVML's sample is up to a second old, so a newcomer may be missing from it.
        outside = device.outside_allocator()
        if outside is not None or others:
            numbers.own_process = (
                oom.reserved + outside if outside is not None else oom.total - oom.free - sum(others.values())
            )
    diagnosis = diagnose(numbers)
    listed = [
        f"Process {pid} holds {units.size(size)}."
        for pid, size in sorted((others or {}).items(), key=lambda item: -item[1])[:4]
    ]
    return diagnosis.cause, diagnosis.reason, *listed


def _stray_contexts(device: DeviceMemory, others: dict[int, int]) -> dict[int, int]:
    """The job's other ranks, where they hold a context on this rank's GPU although they train on another."""
    gpus = device.evidence.gpus
    elsewhere = [
        source
        for source in device.source.run.processes
        if source.host == device.source.host and gpus.of(source) is not device.gpu
    ]
    pids = {header.pid for source in elsewhere if (header := source.last(events.Process))}
    return {pid: size for pid, size in others.items() if pid in pids}


def _stray_summary(strays: dict[int, int]) -> str:
    size = units.size(sum(strays.values()))
    return (
        f"{size} of this GPU is held by {units.plural(len(strays), 'other rank')} of the job, "
        "which train on other GPUs."
    )


def risks(device: DeviceMemory, memory: Memory) -> Iterator[Finding]:
    """What has not killed the job, but costs it memory."""
    if strays := _stray_contexts(
        device, device.neighbours(float(device.rows["time"][-1])) or {} if len(device.rows) else {}
    ):
        yield Finding(
            cause="stray-context", summary=_stray_summary(strays), fixes=fixes_for("stray-context"), rank=device.rank
        )
    phases = {phase.phase: phase.allocated for phase in memory.phases}
    if (
        phases.get("evaluation", 0) > 1.2 * phases.get("forward", float("inf")) + 64 * units.MIB
        and device.evaluates_with_grad()
    ):
        site = next((feed.record.site for feed in device.evidence.feeds if feed.record.evaluates), ())
        yield Finding(
            cause="eval-with-grad",
            summary=(
                f"Evaluation runs with gradients on, and takes {units.size(phases['evaluation'])}: more than training."
            ),
            fixes=fixes_for("eval-with-grad"),
            stack=lines.user_frames(site),
        )
