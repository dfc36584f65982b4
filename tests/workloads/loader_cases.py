"""Loaders that are bound by I/O, by CPU and by both, for the benchmarks of predictions and of tuning."""

import random
import time

import torch
from harness import Samples, burn, case, main, train
from torch.utils.data import DataLoader


def run(io_ms, cpu_ms, gpu_ms, loader, batches=120, epochs=1, jitter=0.0, **defaults):
    def load(index):
        scale = random.Random(index).lognormvariate(0, jitter)
        burn(cpu_ms * scale)
        if io_ms:
            time.sleep(io_ms * scale / 1000)
        return torch.zeros(8)

    train(DataLoader(Samples(8 * batches, load), 8, **{**defaults, **loader}), ms=gpu_ms, epochs=epochs)


@case()
def io_bound(fixed, **loader):
    run(6, 0, 10, loader)


@case()
def io_bound_uneven(fixed, **loader):
    run(4, 0, 12, loader, jitter=1.0, num_workers=1)


@case()
def cpu_bound(fixed, **loader):
    run(0, 4, 10, loader)


@case()
def cpu_bound_light(fixed, **loader):
    run(0, 2.5, 14, loader, batches=160, num_workers=1)


@case()
def mixed(fixed, **loader):
    run(4, 1.5, 12, loader, jitter=0.5, num_workers=1)


@case()
def mixed_short_epochs(fixed, **loader):
    run(2, 1, 10, loader, batches=15, epochs=8, num_workers=1, worker_init_fn=open_files)


def open_files(worker):
    time.sleep(0.15)


if __name__ == "__main__":
    main()
