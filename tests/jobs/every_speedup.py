"""How much slower some changes are than the best of all that need no compiler: every_speedup.py NAME CHANGE..."""

import itertools
import statistics
import sys
import time

import torch
from networks import build

CHANGES = ("bfloat16", "tf32", "channels_last", "fused_optimizer", "cudnn_benchmark")


def step_ms(changes, steps=5):
    torch.set_float32_matmul_precision("high" if "tf32" in changes else "highest")
    torch.backends.cudnn.benchmark = "cudnn_benchmark" in changes
    model.to(memory_format=torch.channels_last if "channels_last" in changes else torch.contiguous_format)
    optimizer = torch.optim.AdamW(model.parameters(), fused="fused_optimizer" in changes or None)
    for step in range(-2, steps):
        if step == 0:
            torch.cuda.synchronize()
            started = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled="bfloat16" in changes):
            loss = torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y)
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started) / steps


model, x, y = (part.cuda() for part in build(sys.argv[1]))
subsets = (subset for size in range(len(CHANGES) + 1) for subset in itertools.combinations(CHANGES, size))
# The least of many noisy times is too low, so the winner is timed afresh.
best = min(subsets, key=step_ms)
print(statistics.median(step_ms(sys.argv[2:], 10) / step_ms(best, 10) for _ in range(5)) - 1)
