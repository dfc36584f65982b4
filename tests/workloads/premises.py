"""Loops for which the usual advice would be wrong, because what it takes for granted does not hold."""

import itertools
import random
import tempfile
import time

import numpy as np
import torch
from harness import Model, Samples, burn, case, main, on_gpu, update
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info


def resize_on_gpu(index):
    time.sleep(0.004)
    return torch.zeros(8, device="cuda").mul(2).cpu()


# A forked worker cannot use CUDA.
@case(verdict="data-bound", culprit="resize_on_gpu", never=["num_workers"])
def dataset_uses_the_gpu(fixed, **loader):
    model, optimizer = on_gpu(Model(10))
    for x in DataLoader(Samples(8 * 100, None if fixed else resize_on_gpu), 8, **loader):
        update(model, optimizer, x.cuda())


class Shards(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for index in itertools.islice(
            range(800), worker.id if worker else 0, None, worker.num_workers if worker else 1
        ):
            yield fetch_record(index)


# Sharding it a second time would drop samples.
@case(verdict="data-bound", advice="num_workers", never_says=["Shard the dataset"])
def stream_that_already_shards(fixed, **loader):
    model, optimizer = on_gpu(Model(8))
    for x in DataLoader(Shards(), 8, **{"num_workers": 4 * fixed, **loader}):
        update(model, optimizer, x.cuda())


class Jitter:
    def __init__(self):
        self.dice = np.random.default_rng()

    def __call__(self, index):
        return fetch_record(index) + self.dice.random()


# Each worker gets a copy of the generator, so all would repeat the same augmentations in every epoch.
@case(verdict="data-bound", says=["worker_init_fn"], never_says=["augmentations differ"])
def transform_with_its_own_generator(fixed, **loader):
    model, optimizer = on_gpu(Model(8))
    for x in DataLoader(Samples(800, Jitter()), 8, **{"num_workers": 4 * fixed, **loader}):
        update(model, optimizer, x.cuda())


class Columns(Dataset):
    def __len__(self):
        return 1500

    def __getitem__(self, index):
        return [torch.zeros(64, 8) for _ in range(6)]


@case(settings={"num_workers": 0}, never_says=["uint8"])
def workers_slower_than_none(fixed, **loader):
    model, optimizer = on_gpu(Model(0.3))
    for columns in DataLoader(Columns(), None, **{"num_workers": 0 if fixed else 2, **loader}):
        update(model, optimizer, columns[0].cuda())


class Tagged(torch.Tensor):
    pass


def read_volume(index):
    time.sleep(0.01)
    return torch.zeros(1 << 20).as_subclass(Tagged)


@case(verdict="data-bound", batch_bytes=4 << 22)
def batch_of_a_tensor_subclass(fixed, **loader):
    model, optimizer = on_gpu(Model(11))
    for x in DataLoader(Samples(4 * 80, read_volume), 4, **{"num_workers": 4 * fixed, **loader}):
        update(model, optimizer, x.cuda())


def fetch_record(index):
    time.sleep(0.003)
    return torch.zeros(8)


class Stream(IterableDataset):
    def __init__(self, size, buffer):
        self.size, self.buffer = size, buffer

    def __iter__(self):
        worker, held = get_worker_info(), []
        for index in range(worker.id, self.size, worker.num_workers):
            held.append(fetch_record(index))
            if len(held) >= self.buffer:
                yield held.pop(random.randrange(len(held)))
        random.shuffle(held)
        yield from held


# Each epoch starts by filling a large shuffle buffer. Shrink it, or do not shuffle.
@case(
    verdict="data-bound",
    cause="slow-first-batch",
    culprit=["fetch_record", "__iter__"],
    never=["persistent_workers", "pin_memory"],
    not_cause=["slow-samples"],
)
def shuffle_buffer_fills_each_epoch(fixed, **loader):
    model, optimizer = on_gpu(Model(15))
    batches = DataLoader(Stream(8 * 40, 8 if fixed else 140), 8, **{"num_workers": 2, **loader})
    for _ in range(6):
        for x in batches:
            update(model, optimizer, x.cuda())


def resume(model, path, device):
    state = torch.load(path, map_location=device)
    model.load_state_dict(state["model"])
    return state


# The loaded checkpoint stays on the GPU. Load it to the CPU, or delete it.
@case(
    memory="stale-tensors",
    culprit="checkpoint_stays_on_the_gpu",
    says=["state"],
    never_says=["batch size"],
    oom=True,
    env={"SIMGPU_MEMORY_GIB": "2"},
)
def checkpoint_stays_on_the_gpu(fixed, **loader):
    with torch.device("cuda"):
        model = nn.Sequential(nn.Linear(8, 4096), *(nn.Linear(4096, 4096) for _ in range(5)))
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"model": model.state_dict(), "step": 1000}, f"{folder}/last.pt")
        state = resume(model, f"{folder}/last.pt", "cpu" if fixed else "cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for x in DataLoader(Samples(256 * 60), 256, **loader):
        update(model, optimizer, x.cuda())
        state["step"] += 1


# The loop reads nothing back, so "read the values later" would be no help.
@case(verdict="host-bound", culprit="burn", also="host-sync", never_says=["Keep the values"])
def stops_only_in_its_copies(fixed, **loader):
    model, optimizer = on_gpu(Model(12))
    for x in DataLoader(Samples(8 * 150), 8, **{"pin_memory": True, **loader}):
        on_device = x.cuda(non_blocking=fixed)
        burn(8)
        update(model, optimizer, on_device)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.carry = nn.Linear(8, 64), nn.Linear(64, 64)

    def forward(self, x):
        state = x.new_zeros(len(x), 64)
        for _ in range(80):
            state = torch.tanh(self.read(x) + self.carry(state))
        return state


# Each turn needs the state from the one before it, so the loop cannot be vectorised.
@case(verdict="host-bound", cause="kernel-launch", never_says=["whole arrays"])
def a_hand_written_recurrence(fixed, **loader):
    model, optimizer = on_gpu(Recurrent())
    for x in DataLoader(Samples(8 * 200), 64 if fixed else 8, **loader):
        update(model, optimizer, x.cuda())


def loss_of_each_sample(outputs):
    total = 0
    for row in outputs:
        total = total + row.square().mean() + row.sum().sigmoid()
    return total


# Most of the loop's cost falls in backward, which retraces each of its operations.
@case(verdict="host-bound", cause="kernel-launch", culprit="loss_of_each_sample", fix="whole arrays")
def a_loss_that_loops_over_samples(fixed, **loader):
    model, optimizer = on_gpu(nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 64)))
    for x in DataLoader(Samples(128 * 200), 128, **loader):
        outputs = model(x.cuda())
        loss = (outputs.square().mean(1) + outputs.sum(1).sigmoid()).sum() if fixed else loss_of_each_sample(outputs)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


# Its RAM grows until the buffer is full, and no further.
@case(memory="leak", no_gain=True, says=["reserved earlier"], headline=["RAM in use is growing"])
def a_replay_buffer_that_fills(fixed, **loader):
    model, optimizer = on_gpu(Model(40))
    buffer = np.zeros((300, 2 << 20), np.uint8)
    for step, x in enumerate(DataLoader(Samples(8 * len(buffer)), 8, **{"pin_memory": True, **loader})):
        buffer[step] = 1
        update(model, optimizer, x.cuda(non_blocking=True))


if __name__ == "__main__":
    main()
