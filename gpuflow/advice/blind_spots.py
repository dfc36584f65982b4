"""Says what gpuflow cannot see in this particular job, and which of the report's figures that affects."""

from __future__ import annotations

from collections.abc import Iterator

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.rows.track import EVALUATION, GENERATION
from gpuflow.analysis.thresholds import MOSTLY_CPU
from gpuflow.record import schema
from gpuflow.results import Report


def blind_spots(report: Report, evidence: Evidence) -> list[str]:
    """The warnings of a trace or an attached job already say most of what it lacks."""
    if not evidence.cohort or report.verdict == "inconclusive":
        return []
    if evidence.traces:
        unknown = (
            "A trace does not say which files are yours, so a package that gpuflow does not know is taken for yours."
        )
        return [unknown] * evidence.traces.first.with_stack
    return [*_of_the_shares(report, evidence), *_of_the_stages(evidence), *_of_the_advice(report, evidence)]


def _of_the_shares(report: Report, evidence: Evidence) -> Iterator[str]:
    if not evidence.on_gpu:
        yield "On a CPU, Python code inside the model's forward pass counts as compute."
    elif report.verdict != "compute-bound":
        yield "Brief gaps between kernels count as compute. With many short kernels, compute looks too high."
        yield "Only some steps have their copies timed, so a rare copy may be reported as Python code at its line."
    if (gpu := evidence.gpu) and gpu.has_company(*evidence.track.steady_span):
        yield (
            "Another process uses this GPU. Any time that your kernels wait for its kernels counts as compute, and its "
            "energy counts as your job's."
        )
    if evidence.on_gpu and evidence.counted and evidence.counted.compute.compiled:
        collectives = " Collectives inside it count as compute." * (evidence.track.identity.world_size > 1)
        yield (
            f"gpuflow does not look inside compiled code.{collectives} Activations that it recomputes are not "
            "reported, and torch.tensor(..., device=) is not timed as a copy."
        )
    if report.efficiency.flops_per_step and evidence.counted and evidence.counted.compute.attention:
        yield (
            "The FLOPs leave out attention that runs without gradients or in a package such as flash-attn, so the "
            "true rate may be higher."
        )
    if report.lines and report.run.stack_source != "off":
        yield "Lines come from sampled stacks, so a very brief call may be missing, or charged to the call after it."


def _of_the_stages(evidence: Evidence) -> Iterator[str]:
    track = evidence.track
    roles = track.role[evidence.focus[0].steps["loader"] == schema.NO_LOADER] if track.trains else track.role[:0]
    if evidence.model and evidence.model.has_environments and not evidence.part("rollout"):
        if (roles == GENERATION).any():
            yield "Passes without gradients or a loader are taken for rollouts. Some of them may be evaluation."
    elif (roles == EVALUATION).any():
        yield "Passes without gradients or a loader are taken for evaluation. They may be an agent's rollouts."


def _of_the_advice(report: Report, evidence: Evidence) -> Iterator[str]:
    if any(leak.where in ("host", "workers") for leak in report.memory.leaks):
        yield "RAM is measured for each whole process, so gpuflow cannot name the line or the variable that holds it."
    for finding in report.findings:
        feed = next((one for one in evidence.feeds if one.info.id == finding.loader), None)
        if not feed or finding.settings.get("num_workers", 0) <= feed.info.num_workers:
            continue
        if not feed.info.num_workers:
            yield (
                "gpuflow searched the dataset for open files, random generators and uses of CUDA, which workers can "
                "break. It finds only common kinds, and none that native code holds."
            )
        if finding.predicted_speedup:
            waits = (feed.record.cpu_share or 0.0) < MOSTLY_CPU
            assumed = "storage stays as fast with more readers" if waits else "all the cores are equally fast"
            yield f"The gain from more workers assumes that {assumed}."
        yield "If that line builds several loaders that are alike, they count as one, and each may need fewer workers."
        return
