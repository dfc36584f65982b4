"""Where memory goes, whether it leaks, and why it ran out."""

from __future__ import annotations

from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.memory import host, leaks, oom
from gpuflow.analysis.memory.usage import DeviceMemory, most_pressed
from gpuflow.analysis.model import Memory, RunInfo


def analyse_memory(evidence: Evidence, info: RunInfo) -> tuple[Memory, DeviceMemory | None]:
    device = most_pressed(evidence, info)
    memory = device.summary() if device else Memory()
    growth = []
    if device and (leak := leaks.device_leak(device)):
        memory.leaks.append(leak)
        growth.append(leaks.device_finding(device, leak, memory))
    for leak, finding in leaks.host_leaks(evidence):
        memory.leaks.append(leak)
        growth.append(finding)
    fatal = oom.post_mortem(device, memory, growth) if device and memory.oom and memory.oom.fatal else []
    killed = [] if fatal else list(host.deaths(evidence, info))
    warnings = list(oom.risks(device, memory)) if device and not fatal else []
    memory.findings = [*fatal, *killed, *(finding for finding in growth if finding not in fatal), *warnings]
    return memory, device
