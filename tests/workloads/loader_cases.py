"""Loaders that are bound by I/O, by CPU and by both, for the benchmarks of predictions and of tuning."""

import random
import time

import numpy as np
import torch
from harness import Model, Samples, burn, case, main, on_gpu, train, update
from torch.nn.utils.rnn import pad_sequence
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
def mixed_even(fixed, **loader):
    run(2.5, 3, 6, loader, batches=144, num_workers=1)


@case()
def mixed_short_epochs(fixed, **loader):
    run(2, 1, 10, loader, batches=15, epochs=8, num_workers=1, worker_init_fn=open_files)


def open_files(worker):
    time.sleep(0.15)


@case()
def numpy_images(fixed, **loader):
    """A fixed amount of work that releases the GIL, and batches of 3 MB."""

    def augment(index):
        image = np.random.default_rng(index).normal(size=(3, 128, 128))
        return torch.from_numpy(np.fft.fft2(image).real.astype(np.float32))

    train(DataLoader(Samples(16 * 150, augment), 16, **loader), ms=10, non_blocking=True)


@case()
def remote_text(fixed, **loader):
    """Batches are dictionaries of padded tensors, and the loop reads its loss on every step."""

    def tokenise(index):
        time.sleep(0.005)
        words = [f"word{number}" for number in range(random.Random(index).randint(200, 1200))]
        return torch.tensor([len(word.upper()) for word in words])

    def pad(rows):
        tokens = pad_sequence(rows, batch_first=True)
        return {"tokens": tokens, "mask": tokens > 0, "labels": tokens.roll(1)}

    model, optimizer = on_gpu(Model(14))
    for batch in DataLoader(Samples(16 * 140, tokenise), 16, collate_fn=pad, **{"num_workers": 2, **loader}):
        batch = {name: tensor.cuda() for name, tensor in batch.items()}
        update(model, optimizer, batch["tokens"]).item()


@case()
def rare_slow_files(fixed, **loader):
    def read(index):
        time.sleep(0.25 if random.Random(index).random() < 0.006 else 0.001)
        return torch.zeros(8)

    train(DataLoader(Samples(8 * 240, read), 8, **{"num_workers": 2, **loader}), ms=12)


@case()
def zipped_loaders(fixed, **loader):
    """Two loaders feed each step, and differ in their workers, their costs and their batch sizes."""

    def labelled(index):
        time.sleep(0.004)
        return torch.zeros(8)

    def unlabelled(index):
        time.sleep(0.002)
        burn(0.5)
        return torch.zeros(8)

    first = DataLoader(Samples(8 * 140, labelled), 8, **loader)
    second = DataLoader(Samples(16 * 140, unlabelled), 16, **{"num_workers": 1, **loader})
    train((torch.cat(pair) for pair in zip(first, second)), ms=12)


if __name__ == "__main__":
    main()
