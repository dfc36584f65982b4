"""What became of a run, and what its hosts did."""

from __future__ import annotations

import time

import numpy as np

from gpuflow import results
from gpuflow.analysis.facts.devices import largest, mean
from gpuflow.analysis.thresholds import SILENCE
from gpuflow.record import events, schema
from gpuflow.record.reader import Run, Source

WRITERS_CHECKED, LONGEST_ERROR = 16, 300


def run_info(run: Run) -> results.RunInfo:
    ends = [node.last(events.Exit) for node in run.nodes]
    status = next((end.status for end in ends if end and end.status), ends[0].status if ends and ends[0] else None)
    crashes = [(source.when(crash), crash) for source in run.processes if (crash := source.last(events.Crash))]
    crash = min(crashes, key=lambda pair: pair[0])[1] if crashes else None
    ended = bool(ends) and all(ends)
    written = max(
        (_last_write(source) for source in ([] if ended else [*run.nodes, *run.processes[:WRITERS_CHECKED]])),
        default=run.started,
    )
    seconds = max(node.when(end) for node, end in zip(run.nodes, ends) if end) if ended else written - run.started
    header = next(filter(None, (source.last(events.Process) for source in run.processes)), None)
    node = next(filter(None, (source.last(events.Node) for source in run.nodes)), None)
    stacks = next(filter(None, (source.last(events.StackSource) for source in run.nodes)), None)
    failed = bool(status) or (status is None and crash is not None)
    return results.RunInfo(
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
        error=f"{crash.type}: {(crash.message.strip().splitlines() or [''])[-1][:LONGEST_ERROR]}".removesuffix(": ")
        if crash and (failed or not ended)
        else None,
        torch=header.torch if header else None,
        overrides=node.overrides if node else {},
        stack_source=stacks.source if stacks else None,
    )


def _last_write(source: Source) -> float:
    files = (source.folder / name for name in (schema.EVENTS, schema.HOST.file, schema.STEPS.file))
    return max((file.stat().st_mtime for file in files if file.exists()), default=0.0)


def host_summaries(run: Run) -> list[results.Host]:
    hosts: dict[str, results.Host] = {}
    for source in run.nodes:
        if (node := source.last(events.Node)) and node.host not in hosts:
            rows = source.read(schema.HOST)
            least, shm, read = largest(-rows["ram_available"]), largest(rows["shm_used"]), rows["disk_read"]
            read = read[~np.isnan(read)]
            hosts[node.host] = results.Host(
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
