"""Times a job between two of its optimizer's steps, without gpuflow, and then ends it. For bench_patches.py."""

import os
import signal
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

FIRST, LAST = map(int, os.environ["TIMED_STEPS"].split())
steps, started = 0, 0.0


def stepped(*_):
    global steps, started
    steps += 1
    if steps in (FIRST, LAST) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if steps == FIRST:
        started = time.perf_counter()
    elif steps == LAST:
        os.write(1, f"\nSECONDS {time.perf_counter() - started}\n".encode())
        os.killpg(0, signal.SIGKILL)


register_optimizer_step_post_hook(stepped)
