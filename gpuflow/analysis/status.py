"""What became of a run, what its hosts did, and what limits its report."""

from __future__ import annotations

import time

import numpy as np

from gpuflow import units
from gpuflow.analysis import model
from gpuflow.analysis.devices import largest, mean
from gpuflow.record import events, schema
from gpuflow.record.reader import Run, Source

SILENCE = 8.0  # seconds without a write, after which a run with no recorded end is taken to be dead


def run_info(run: Run) -> model.RunInfo:
    ends = [node.last(events.Exit) for node in run.nodes]
    status = next((end.status for end in ends if end and end.status), ends[0].status if ends and ends[0] else None)
    crashes = [(source.when(crash), crash) for source in run.processes if (crash := source.last(events.Crash))]
    crash = min(crashes, key=lambda pair: pair[0])[1] if crashes else None
    ended = bool(ends) and all(ends)
    written = max(
        (_last_write(source) for source in ([] if ended else [*run.nodes, *run.processes[:16]])), default=run.started
    )
    seconds = max(node.when(end) for node, end in zip(run.nodes, ends) if end) if ended else written - run.started
    header = next(filter(None, (source.last(events.Process) for source in run.processes)), None)
    node = next(filter(None, (source.last(events.Node) for source in run.nodes)), None)
    stacks = next(filter(None, (source.last(events.StackSource) for source in run.nodes)), None)
    failed = bool(status) or (status is None and crash is not None)
    return model.RunInfo(
        folder=str(run.folder),
        command=run.command,
        started=run.started,
        seconds=max(0.0, seconds),
        state=("failed" if failed else "finished")
        if ended
        else "running"
        if time.time() - written < SILENCE
        else "interrupted",
        exit_status=status,
        error=f"{crash.type}: {(crash.message.strip().splitlines() or [''])[-1][:300]}".removesuffix(": ")
        if crash and (failed or not ended)
        else None,
        torch=header.torch if header else None,
        overrides=node.overrides if node else {},
        stack_source=stacks.source if stacks else None,
    )


def _last_write(source: Source) -> float:
    files = (source.folder / name for name in (schema.EVENTS, schema.HOST.file, schema.STEPS.file))
    return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)


def why_no_steps(run: Run) -> str:
    roles = {member.role for node in run.nodes for member in node.all(events.Member)}
    modes = {header.mode for node in run.nodes for header in node.all(events.Node)}
    if "attach" in modes:
        return (
            "gpuflow attached to a running job, so it has no probes inside. It cannot know the steps, the loaders, "
            "or what the GPU waits for. Start the job with `gpuflow run` for those."
        )
    if any(source.last(events.Crash) or source.last(events.OutOfMemory) for source in run.processes):
        return "The job failed before its first step ended."
    if run.processes or "torch" in roles:
        return "torch was imported, but no optimizer step, DataLoader batch or forward pass was seen."
    if "python" in roles:
        return (
            "No probe started, because the job did not import torch. Device, host and stack samples were still taken."
        )
    return (
        "No probe started: the command ran no Python 3.10 or later that saw gpuflow's PYTHONPATH. A script that "
        "overwrites it, `python -I`, `-E` or `-S`, sudo and containers all hide it."
    )


def notices(run: Run) -> list[str]:
    texts = [notice.text for source in [*run.nodes, *run.processes] for notice in source.all(events.Notice)]
    ended_well = bool(run.nodes) and all((end := node.last(events.Exit)) and end.status == 0 for node in run.nodes)
    if ended_well and not any(source.last(events.Exit) for source in run.processes) and run.processes:
        texts.append("The job's record has no end, so its last steps may be missing. The disk may have been full.")
    return list(dict.fromkeys(texts))


def host_summaries(run: Run) -> list[model.Host]:
    hosts: dict[str, model.Host] = {}
    for source in run.nodes:
        if (node := source.last(events.Node)) and node.host not in hosts:
            rows = source.read(schema.HOST)
            least, shm, read = largest(-rows["ram_available"]), largest(rows["shm_used"]), rows["disk_read"]
            read = read[~np.isnan(read)]
            hosts[node.host] = model.Host(
                host=node.host,
                cores=node.cores,
                machine_cores=node.machine_cores,
                cpu=mean(rows["cpu"][1:]),
                ram=node.ram,
                least_ram_available=None if least is None else int(-least),
                shm=node.shm,
                peak_shm_used=None if shm is None else int(shm),
                disk_read_bytes=max(0, int(read[-1] - read[0])) if len(read) else None,
            )
    return list(hosts.values())


def missing_ranks(ranks: set[int], world_size: int) -> str | None:
    missing = [str(rank) for rank in range(world_size) if rank not in ranks]
    listed = ", ".join(missing[:8]) + ", ..." * (len(missing) > 8)
    return (
        (
            f"No record of {units.plural(len(missing), 'rank')} of {world_size} ({listed}). "
            "A wait for them shows as communication."
        )
        if missing
        else None
    )
