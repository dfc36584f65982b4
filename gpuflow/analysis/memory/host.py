"""Deaths for want of RAM or /dev/shm, and memory errors that torch's allocator did not raise."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow import units
from gpuflow.analysis import lines
from gpuflow.analysis.devices import largest
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.model import Finding, RunInfo
from gpuflow.errors import GpuflowError
from gpuflow.explain import explain_text, fixes_for
from gpuflow.record import events, schema
from gpuflow.record.reader import Source

KILLED = (-9, 137)
NEARLY_FULL = 0.1


def deaths(evidence: Evidence, info: RunInfo) -> Iterator[Finding]:
    if info.state != "failed" and not info.error:
        return
    run = evidence.run
    ram_facts, ram_ran_out = _ram(run.nodes)
    for source in run.processes:
        if not (crash := source.last(events.Crash)):
            continue
        try:
            explanation = explain_text(f"{crash.type}: {crash.message}")
        except GpuflowError:
            continue
        cause, summary, facts = explanation.cause, explanation.summary, list(ram_facts)
        if "killed by signal: Killed" in crash.message and ram_ran_out is False:
            cause, summary = (
                "unknown",
                "A DataLoader worker was killed, but not for want of RAM as far as the record shows.",
            )
        if cause == "shared-memory":
            facts = _shared_memory(source)
        if cause != "unknown" or "memory" in crash.message.lower() or "Killed" in crash.message:
            stack = lines.user_frames(lines.stack_at(source, crash.site))
            yield Finding(cause=cause, summary=summary, evidence=facts, fixes=fixes_for(cause), stack=stack)
            return
    if ram_ran_out and (info.exit_status in KILLED or info.error):
        summary = "The system killed a process of the job because RAM ran out."
        yield Finding(cause="host-ram", summary=summary, evidence=ram_facts, fixes=fixes_for("host-ram"))


def _ram(nodes: list[Source]) -> tuple[list[str], bool | None]:
    """The facts, and whether RAM ran out: None where the system does not count its kills."""
    verdict: bool | None = None
    facts: list[str] = []
    for source in nodes:
        rows, node = source.read(schema.HOST), source.last(events.Node)
        least, kills = largest(-rows["ram_available"][-10:]), rows["oom_kills"][~np.isnan(rows["oom_kills"])]
        if least is None or node is None:
            continue
        facts = [f"Near the end, {units.size(-least)} of {units.size(node.ram)} RAM was free on {node.host}."]
        if killed := int(kills[-1] - kills[0]) if len(kills) else 0:
            facts.append(f"The kernel's out-of-memory killer struck {units.plural(killed, 'time')}.")
        if killed or -least < NEARLY_FULL * node.ram:
            return facts, True
        verdict = False if len(kills) else verdict
    return facts, verdict


def _shared_memory(source: Source) -> list[str]:
    node = next((node.last(events.Node) for node in source.run.nodes if node.host == source.host), None)
    facts = [f"/dev/shm holds {units.size(node.shm)}."] if node and node.shm else []
    sizes = {batch.loader: batch.bytes for batch in source.all(events.Batch)}
    for loader in source.all(events.Loader):
        if loader.num_workers and loader.id in sizes:
            queued = loader.num_workers * (loader.prefetch_factor or 2)
            facts.append(f"The loader keeps up to {queued} batches of {units.size(sizes[loader.id])} there.")
    return facts
