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
    add("straggler_rank", "The rank that the others wait for.", report.straggler_rank)
    add("hang_seconds", "How long steps have been stopped.", report.hang.seconds if report.hang else None)
    add("overhead_ratio", "The probes' estimated share of the steady state.", report.overhead)
    for name, share in report.breakdown.shares().items():
        add("time_ratio", "Share of the device's time.", share, kind=name)
    for finding in report.findings:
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
