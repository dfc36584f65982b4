"""A report in Prometheus's text format. What was not measured has no sample."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from gpuflow.results import Report


def prometheus_metrics(report: Report) -> str:
    registry, gauges = CollectorRegistry(), dict[str, Gauge]()

    def add(name: str, meaning: str, value: float | None, /, **labels: object) -> None:
        if value is not None:
            if name not in gauges:
                gauges[name] = Gauge(name, meaning, list(labels), namespace="gpuflow", registry=registry)
            (gauges[name].labels(**labels) if labels else gauges[name]).set(value)

    def seconds(milliseconds: float | None) -> float | None:
        return None if milliseconds is None else milliseconds / 1e3

    memory = report.memory
    add("run_info", "The run's state and verdict.", 1, state=report.run.state, verdict=report.verdict)
    add("run_seconds", "How long the run has lasted.", report.run.seconds)
    add("steps", "Steps recorded for each rank.", report.steps)
    add("step_seconds", "The mean steady step.", seconds(report.step_ms))
    add("samples_per_second", "Throughput over all ranks.", report.samples_per_second)
    add("tokens_per_second", "Real tokens over all ranks, without padding.", report.tokens_per_second)
    add("mfu_ratio", "The model's arithmetic as a share of the GPU's peak.", report.efficiency.mfu)
    add("padding_ratio", "Share of the batches' positions that are padding.", report.efficiency.padding_share)
    if cost := report.cost:
        add("held_gpu_hours", "For which the job has had its GPUs.", cost.gpu_hours)
        add("lost_gpu_hours", "The part of those in which they did not compute.", cost.lost_gpu_hours)
        add("lost_money", "What that part costs, at the price that was given.", cost.lost_money)
        add("energy_kilowatt_hours", "Drawn by the job's GPUs.", cost.energy_kwh)
    add("straggler_rank", "The rank that the others wait for.", report.straggler_rank)
    add("hang_seconds", "How long steps have been stopped.", report.hang.seconds if report.hang else None)
    add("overhead_ratio", "The probes' estimated share of the steady state.", report.overhead)
    for name, share in report.breakdown.shares().items():
        add("time_ratio", "Share of the device's time.", share, kind=name)
    for finding in (*report.findings, *report.efficiency.findings):
        add("predicted_speedup_ratio", "The gain from a fix.", finding.predicted_speedup, cause=finding.cause)
        if basis := finding.gain_basis:
            add("gain_basis_info", "What that gain rests on.", 1, cause=finding.cause, basis=basis)
    for rank in report.ranks:
        add("rank_step_seconds", "One rank's mean steady step.", seconds(rank.step_ms), rank=rank.rank)
        add("rank_waited_for_ratio", "Share of time that others wait for it.", rank.others_wait_for_it, rank=rank.rank)
    for device in report.devices:
        labels = {"host": device.host, "gpu": device.index}
        add("gpu_utilisation_ratio", "Mean share of time in which a kernel ran.", device.utilisation, **labels)
        add("gpu_peak_memory_bytes", "Most memory in use, by all processes.", device.peak_memory_used, **labels)
    add("memory_allocated_bytes", "Live tensors, on the rank that holds most.", memory.allocated)
    add("memory_peak_allocated_bytes", "The peak of live tensors on that rank.", memory.peak_allocated)
    for leak in memory.leaks:
        add("leak_bytes_per_second", "Steady growth of memory.", leak.bytes_per_second, where=leak.where)
        add("leak_seconds_left", "Until a leak fills its memory.", leak.seconds_left, where=leak.where)
    return generate_latest(registry).decode()
