"""Training loops drawn from a seed, with planted stalls or none, scored against an intervention.

    python drawn.py 0 40        # seeds 0 to 39
    python drawn.py 17 18 -v    # one seed, with gpuflow's summary

Nobody labels these. The truth is the time that the same loop saves when its stalls are taken out.
"""

import argparse
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from score import ENV, GPUFLOW, launch, seconds

GPU_SECONDS = 3.0
SHARE_TOLERANCE, GAIN_TOLERANCE = 0.07, 0.15
HIDDEN, CLEAR = 0.06, 0.22  # lost shares below which nothing may be blamed, and above which the stall must be
PAGEABLE_RATE = 2e8
WIDENED_FROM = 10_000  # seeds below it draw plain loops on one or two ranks
# For each place of a stall: its class, and the function that must be named.
PLACES = {
    "sample": ("data", "read_remote"),
    "loop": ("host", "send_metrics"),
    "checkpoint": ("host", "save_weights"),
    "copy": ("transfer", "upload_table"),
}


class Stall(NamedTuple):
    place: str
    period: int  # batches between stalls
    who: int | None  # the rank that stalls; None is all
    late: bool  # it stalls only in the second half
    weight: float  # the stalls' total length, over the GPU's


class Loop(NamedTuple):
    ranks: int
    gpu_ms: int  # for each batch
    accumulate: int
    workers: int
    runs_ahead: bool  # pinned batches and non-blocking copies
    read_every: int  # batches between calls of .item(); 0 is never
    stalls: tuple[Stall, ...]
    evaluates: bool = False
    sharded: bool = False


def draw(seed: int) -> Loop:
    pick = (dice := random.Random(seed)).choice
    ranks = pick([1, 2])
    shape = pick([10, 15, 25, 40]), pick([1, 1, 2, 4]), pick([0, 0, 2]), pick([False, True]), pick([0, 0, 1, 10])
    stall = Stall(
        pick(["sample"] * 3 + ["loop"] * 3 + ["nowhere"]), pick([1, 1, 5, 12, 30]),
        pick([None, 0, 1, 1]) if ranks > 1 else None, pick([False, False, True]), round(dice.uniform(0.8, 2.0), 2),
    )  # fmt: skip
    loop = Loop(ranks, *shape, (stall,) * (stall.place != "nowhere"))
    if seed < WIDENED_FROM:
        return loop
    if ranks > 1 and pick([False, True]):  # four processes need longer steps than two cores can launch otherwise
        loop, stall = loop._replace(ranks=4, gpu_ms=40, workers=0), stall._replace(who=pick([None, 0, 2, 3]))
    stalls = [stall._replace(place=pick(list(PLACES)))]
    if stalls[0].place != "sample" and pick([False, True]):
        stalls.append(stall._replace(place="sample", period=pick([1, 7, 20]), late=False))
    return loop._replace(stalls=tuple(stalls), evaluates=pick([False, True]), sharded=ranks > 1 and pick([False, True]))


def train(loop: Loop, with_stalls: bool) -> None:
    import torch
    import torch.distributed as dist
    from harness import Model, Samples, on_gpu
    from torch.utils.data import DataLoader

    rank = int(os.environ.get("RANK", 0))
    if loop.ranks > 1:
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
    batches = int(GPU_SECONDS * 1000 / loop.gpu_ms) // loop.accumulate * loop.accumulate
    pauses: dict[tuple[str, int], float] = {}
    for stall in loop.stalls if with_stalls else ():
        due = [n for n in range(batches // 2 if stall.late else 16, batches - 8) if n % stall.period == 0]
        in_parallel = max(1, loop.workers) if stall.place == "sample" else 1
        if stall.who in (None, rank):
            pauses |= {(stall.place, n): GPU_SECONDS * stall.weight * in_parallel / len(due) for n in due}

    def read_remote(index: int) -> Any:
        if index % 4 == 0 and ("sample", index // 4) in pauses:
            time.sleep(pauses["sample", index // 4])
        return torch.zeros(8)

    def send_metrics(pause: float) -> None:
        time.sleep(pause)

    class SlowDisk(io.BytesIO):
        pause = 0.0

        def flush(self) -> None:
            time.sleep(vars(self).pop("pause", 0.0))

    def save_weights(pause: float) -> None:
        disk = SlowDisk()
        disk.pause = pause
        torch.save({"step": 0}, disk)

    def upload_table(pause: float) -> None:
        torch.empty(int(pause * PAGEABLE_RATE), dtype=torch.uint8).cuda()

    if loop.sharded:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(Model(loop.gpu_ms).cuda())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    else:
        model, optimizer = on_gpu(Model(loop.gpu_ms))
    loader = DataLoader(Samples(4 * batches, read_remote), 4, num_workers=loop.workers, pin_memory=loop.runs_ahead)
    held_out = DataLoader(Samples(40), 4)
    for batch, x in enumerate(loader):
        loss = model(x.cuda(non_blocking=loop.runs_ahead)).sum()
        loss.backward()
        if (batch + 1) % loop.accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        if loop.read_every and batch % loop.read_every == 0:
            loss.item()
        if batch == 2 * loop.accumulate - 1:
            torch.cuda.synchronize()
            start = time.perf_counter()
        for place, work in (("loop", send_metrics), ("checkpoint", save_weights), ("copy", upload_table)):
            if (place, batch) in pauses:
                work(pauses[place, batch])
        if loop.evaluates and batch % 32 == 31:
            with torch.no_grad():
                sum(model(x.cuda()).sum() for x in held_out).item()
    torch.cuda.synchronize()
    if rank == 0:
        print(json.dumps({"seconds": time.perf_counter() - start}))
    if loop.ranks > 1:
        dist.destroy_process_group()


def misses(report: dict[str, Any], loop: Loop, gain: float) -> list[str]:
    lost, findings = 1 - 1 / gain, report["findings"]
    first = findings[0] if findings else {}
    wrong = [f"blames {one['cause']}" for one in findings if one["cause"] == "uneven-work"]
    predicted = first.get("predicted_speedup") or 1.0
    if lost < HIDDEN:
        return wrong + [f"false alarm {first.get('cause')}"] * (predicted > 1 + GAIN_TOLERANCE)
    if report["straggler_rank"] not in (None, *(stall.who for stall in loop.stalls)):
        wrong.append(f"WRONG RANK {report['straggler_rank']}")
    if lost < CLEAR or not loop.stalls:
        return wrong
    kinds, culprits = zip(*(PLACES[stall.place] for stall in loop.stalls))
    shares = [report["breakdown"][kind] or 0.0 for kind in kinds]
    named = [one["stack"][0]["function"] for one in findings[: None if len(kinds) > 1 else 1] if one["stack"]]
    # Of two stalls, one may hide behind the other.
    exposed = [name for name, share in zip(culprits, shares) if share > CLEAR or len(kinds) == 1]
    checks = {
        f"verdict {report['verdict']}": report["verdict"].removesuffix("-bound") in kinds,
        f"{' and '.join(kinds)} {sum(shares):.0%} for {lost:.0%}": abs(sum(shares) - lost) <= SHARE_TOLERANCE,
        f"lines {named}": set(exposed) <= set(named),
        f"rank {report['straggler_rank']}": report["straggler_rank"] == loop.stalls[0].who,
        f"gain {predicted:.2f} for {gain:.2f}": kinds != ("host",) or abs(predicted / gain - 1) <= GAIN_TOLERANCE,
    }
    return wrong + [text for text, holds in checks.items() if not holds]


def record(seed: int, folder: Path, env: dict[str, str] = ENV) -> tuple[float, str]:
    """Records the loop into `folder`, and returns what taking its stalls out gains, and gpuflow's summary."""
    loop = draw(seed)
    slow_copies = any(stall.place == "copy" for stall in loop.stalls)
    label = {"gpus": loop.ranks, "env": {"SIMGPU_PAGEABLE_GBPS": str(PAGEABLE_RATE / 1e9)} if slow_copies else {}}
    profiler = GPUFLOW, "run", "--no-dashboard", "-o", str(folder), "--"
    stalled = launch(Path(__file__), "job", label, str(seed), "stalls", wrapper=profiler, env=env)
    return seconds(stalled) / seconds(launch(Path(__file__), "job", label, str(seed), "clean", env=env)), stalled.stderr


def score(seed: int, verbose: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        gain, summary = record(seed, Path(folder, "run"))
        report = json.loads(subprocess.check_output([GPUFLOW, "report", f"{folder}/run", "--json"]))
    wrong = misses(report, loop := draw(seed), gain)
    print("MISS" if wrong else "ok  ", seed, f"gain {gain:.2f}", *wrong, loop if wrong or verbose else "", flush=True)
    if verbose:
        print(summary)
    return wrong


def main() -> int:
    if sys.argv[1:2] == ["job"]:
        train(draw(int(sys.argv[2])), sys.argv[3] == "stalls")
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("-v", "--verbose", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first, options.end)
    failed = [seed for seed in seeds if score(seed, options.verbose)]
    print(f"{len(seeds) - len(failed)} of {len(seeds)}", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
