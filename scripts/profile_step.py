"""Splits what gpuflow adds to a short CPU step among its hooks, by taking them off in turn within one process."""

import contextlib
import random
import sys
import tempfile
from collections.abc import Iterator
from types import FunctionType
from unittest import mock

import torch
from benchmarking import WORKLOADS, header, interval, row
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

import gpuflow

sys.path.insert(0, str(WORKLOADS))
from overhead_job import EARLY, REFILLED, loop

ROUNDS, TURNS, BLOCK = 10, 50, 40


FUNCTIONS = (
    _BaseDataLoaderIter._next_index,
    _MapDatasetFetcher.fetch,
    _BaseDataLoaderIter.__next__,
    torch.autograd.backward,
)
OWN_CODE = {function: function.__code__ for function in FUNCTIONS}


@contextlib.contextmanager
def unspliced(function: FunctionType) -> Iterator[None]:
    spliced, function.__code__ = function.__code__, OWN_CODE[function]
    yield
    function.__code__ = spliced


@contextlib.contextmanager
def without_optimizer_hooks() -> Iterator[None]:
    before, after = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    with mock.patch.dict(before, clear=True), mock.patch.dict(after, clear=True):
        yield


# Each comes off after those above it, which depend on it.
HOOKS = {
    "Timing the sampler": lambda: unspliced(_BaseDataLoaderIter._next_index),
    "Timing samples and collate": lambda: unspliced(_MapDatasetFetcher.fetch),
    "Timing the wait for a batch": lambda: unspliced(_BaseDataLoaderIter.__next__),
    "Timing backward": lambda: unspliced(torch.autograd.backward),
    "Timing the optimizer, the step's row, and detailed steps": without_optimizer_hooks,
}


def main() -> None:
    torch.set_num_threads(1)
    removals = list(HOOKS.values())
    rounds = [[0.0] * (len(HOOKS) + 1) for _ in range(ROUNDS)]
    with tempfile.TemporaryDirectory() as folder, gpuflow.profile(folder):
        train = loop("cpu")
        train(5 * EARLY)
        for seconds in rounds * TURNS:
            for removed in random.sample(range(len(seconds)), len(seconds)):
                with contextlib.ExitStack() as stack:
                    for removal in removals[:removed]:
                        stack.enter_context(removal())
                    train(REFILLED)
                    seconds[removed] += train(BLOCK) / TURNS
    header(f"On a CPU step of {1e3 * rounds[0][-1]:.2f} ms", "Adds")
    for position, name in enumerate(HOOKS):
        row(name, interval([1e6 * (seconds[position] - seconds[position + 1]) for seconds in rounds], "µs"))
    row("All", interval([1e6 * (seconds[0] - seconds[-1]) for seconds in rounds], "µs"))


if __name__ == "__main__":
    main()
