"""The report's plain-language parts: the headline, the answer on model size, and the hints."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow import units
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import CLASSES, COMPUTE, HOST, TRANSFER, ModelSize, Report
from gpuflow.analysis.subject import describe_others
from gpuflow.analysis.tracks import MAIN
from gpuflow.analysis.verdict import FEWEST_STEPS, verdict_of
from gpuflow.record import events

DISAGREEMENT = 0.3
WAITS_FOR = {
    "data": "for data",
    "transfer": "for copies",
    "host": "for Python code",
    "communication": "for gradient exchange",
}
DOING = {"data": "waiting for its loader", "transfer": "copying", "host": "running host code", "compute": "computing"}


def doubt(evidence: Evidence) -> str | None:
    """Why the measurements cannot carry a verdict, if they cannot."""
    track, device = evidence.track, evidence.model.device if evidence.model else "cpu"
    if evidence.steady_steps < FEWEST_STEPS or not evidence.totals.sum() > 0:
        return (
            f"Only {units.plural(evidence.steady_steps, 'step')} came after warm-up, "
            f"and a verdict needs {FEWEST_STEPS}."
        )
    if device not in ("cpu", "meta") and not track.clocked:
        return (
            f"The model runs on {device}, whose clock could not be read. Host times alone would blame the wrong thing."
        )
    if not track.detailed.any():
        return "No step could be measured in detail, so compute cannot be told from other work."
    if (own := track.probe_seconds / evidence.seconds) > max(0.08, evidence.shares[HOST] / 3) and verdict_of(
        evidence.totals
    ) == "host-bound":
        return (
            f"The steps lasted only {units.duration(evidence.seconds)}, of which gpuflow's own probes took {own:.0%}. "
            "Run for longer."
        )
    if (track.nvml_gap or 0) < -DISAGREEMENT and evidence.seconds > 3:
        ours = evidence.shares[COMPUTE]
        return (
            f"The sources disagree: the training stream looks {ours:.0%} busy, but NVML saw kernels "
            f"{-(track.nvml_gap or 0):.0%} less of the time. "
            "The stream may be waiting for work that gpuflow cannot see."
        )
    return None


def headline(report: Report) -> str:
    device, shares = "GPU" if report.gpu_used else "CPU", report.breakdown.shares()
    if report.verdict == "inconclusive":
        return report.reason or ""
    if report.verdict == "compute-bound":
        busy = f"The {device} computes {shares['compute']:.0%} of the time."
        if any(finding.cause == "uneven-work" for finding in report.findings):
            return "Some rank is nearly always computing, but the work is uneven and the others wait for it."
        return busy if report.findings or report.memory.findings else f"{busy} Nothing is holding it up."
    kind = report.verdict.removesuffix("-bound")
    return f"The {'GPU' if report.gpu_used else 'model'} waits {shares[kind]:.0%} of the time {WAITS_FOR[kind]}."


def straggler_doing(evidence: Evidence) -> str | None:
    if not (track := evidence.straggler):
        return None
    stalls = evidence.track_totals[track][: COMPUTE + 2].copy()
    others = np.mean([float(other.own_stall[other.steady].sum()) for other in evidence.cohort if other is not track])
    stalls[COMPUTE] = 0
    stalled = float(track.own_stall[track.steady].sum()) - others > track.waited_for / 2
    return DOING[CLASSES[int(stalls.argmax()) if stalled else COMPUTE]]


def model_size(evidence: Evidence) -> ModelSize:
    described = evidence.model
    size = ModelSize(name=described.name, parameters=described.parameters) if described else ModelSize()
    if not evidence.cohort or not evidence.steady_steps:
        return size
    main = evidence.track.totals(evidence.track.role == MAIN) / evidence.steady_steps
    has = f"{units.quantity(described.parameters)} parameters" if described else "An unknown number of parameters"
    size.compute_ms = 1e3 * float(main[COMPUTE])
    if not evidence.on_gpu:
        size.answer = f"No GPU was used. {has}, {units.duration(main[COMPUTE])} of CPU compute a step."
        return size
    launch = evidence.host.launch / max(1, int(evidence.track.count[evidence.track.steady].sum()))
    size.transfer_ms, size.launch_ms = 1e3 * float(main[TRANSFER]), 1e3 * launch
    size.too_small = bool(main[COMPUTE] < main[TRANSFER] + launch)
    size.answer = (
        f"{'Yes, at this batch size' if size.too_small else 'No'}. {has}; "
        f"a step has {units.duration(main[COMPUTE])} of "
        f"compute, against {units.duration(main[TRANSFER])} of copying and {units.duration(launch)} of waiting "
        "for launches."
    )
    return size


def hints(evidence: Evidence, report: Report) -> Iterator[str]:
    if report.verdict == "compute-bound" and evidence.on_gpu and not report.findings:
        yield (
            "More speed must come from the model: mixed precision, torch.compile, or a faster GPU. "
            "Loader settings will gain nothing."
        )
    if report.memory.caught_ooms:
        yield f"The script caught {units.plural(report.memory.caught_ooms, 'out-of-memory error')} and went on."
    if any(feed.info.iterable and feed.info.num_workers > 1 for feed in evidence.feeds):
        yield "Every worker of an iterable dataset yields every sample, unless the dataset shards by get_worker_info()."
    sizes = evidence.focus[0].steps.filled("elements")[evidence.track.role == MAIN][:2000]
    if evidence.model and evidence.model.cudnn_benchmark and len(np.unique(sizes)) > 8:
        yield "cudnn.benchmark is on and batch shapes vary, so cuDNN searches again for each new shape."
    if report.skipped_steps and report.skipped_steps > 0.1 * report.steps:
        yield (
            f"GradScaler skipped {report.skipped_steps:,} of {report.steps:,} optimizer steps because gradients "
            "overflowed."
        )


def limits(evidence: Evidence, report: Report) -> Iterator[str]:
    """What the reader should know before trusting the figures."""
    node = evidence.node
    if evidence.on_gpu and node and node.nvml_problem:
        yield f"NVML is not available ({node.nvml_problem}), so there are no utilisation, power or clock samples."
    if evidence.on_gpu and report.verdict == "host-bound" and evidence.track.nvml_gap is None:
        yield (
            "NVML could not confirm the idle time. GPU work that ends in a sync that gpuflow cannot see would look "
            "the same."
        )
    if not evidence.on_gpu and report.verdict == "host-bound":
        yield "With no GPU, tensor work outside a module's forward, backward and the optimizer counts as Python code."
    if evidence.left_out:
        yield describe_others(evidence.left_out)
    if any(track.count.max() > 1 for track in evidence.cohort[:1]):
        yield "The record reached its size cap, so later steps are merged. Totals are still exact."
    overridden = {
        name for source in evidence.run.processes for loader in source.all(events.Loader) for name in loader.overridden
    }
    if unused := [name for name in report.run.overrides if name not in overridden]:
        yield (
            f"--set {', '.join(unused)} applied to no loader. An iterable dataset keeps its workers, "
            "and a batch sampler its size."
        )
