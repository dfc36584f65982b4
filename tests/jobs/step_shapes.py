"""Loops in which a step is not one batch, one backward pass and one update: step_shapes.py SHAPE. Each has STEPS."""

import copy
import sys
import threading
import time

import torch
from harness import Model, Samples, on_gpu, update
from torch import nn
from torch.utils.data import DataLoader

STEPS = 30


def lbfgs(batches=None):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    optimizer, x = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=3), torch.randn(4, 8)

    def closure():
        optimizer.zero_grad()
        losses = [(model(batch) - 1).square().sum() for batch in batches or [x]]
        for loss in losses:
            loss.backward()
        return sum(losses)

    for _ in range(STEPS):
        optimizer.step(closure)


def lbfgs_over_a_loader():
    lbfgs(DataLoader(torch.randn(40, 8), 4))


def an_update_for_each_group():
    """As ZeRO does, with copies of the weights that the model never sees."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    optimizer = torch.optim.SGD([{"params": [weight.detach().clone()]} for weight in model.parameters()], 0.1)
    groups = optimizer.param_groups
    for x in DataLoader(Samples(STEPS)):
        model(x).sum().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups


def accumulation_by_hand():
    model = nn.Linear(8, 8)
    for number, x in enumerate(DataLoader(Samples(3 * STEPS)), 1):
        model(x).sum().backward()
        if number % 3 == 0:
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= weight.grad


def batches_fetched_ahead():
    """As the Trainer does, with more of them than one step usually takes."""
    model = nn.Linear(8, 8)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), iter(DataLoader(Samples(100 * STEPS)))
    for _ in range(STEPS):
        for x in [next(batches) for _ in range(100)]:
            model(x).sum().backward()
        optimizer.step()


def two_threads():
    def loop():
        model, optimizer = on_gpu(Model(10))
        for x in DataLoader(Samples(STEPS // 2, lambda _: time.sleep(0.002) or torch.zeros(8))):
            update(model, optimizer, x.cuda()).item()

    threads = [threading.Thread(target=loop) for _ in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))


def sharded_scaler():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.Linear(8, 8)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), ShardedGradScaler("cpu")
    for step, x in enumerate(DataLoader(torch.ones(STEPS, 8))):
        optimizer.zero_grad()
        scaler.scale(model(x).sum() * (float("inf") if step % 3 == 2 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.distributed.destroy_process_group()


def averaged_copy_and_one_validation_batch():
    model, optimizer = on_gpu(Model(30))
    average, held_out = copy.deepcopy(model), DataLoader(Samples(100), 4)
    for step, x in enumerate(DataLoader(Samples(STEPS))):
        update(model, optimizer, x.cuda())
        if step % 5 == 4:
            with torch.no_grad():
                average.eval()(next(iter(held_out)).cuda())


def acts_in_evaluation_mode():
    model, optimizer = on_gpu(Model(20))
    for _ in range(STEPS):
        with torch.no_grad():
            actions = [model.eval()(torch.zeros(1, 8, device="cuda")) for _ in range(2)]
        update(model.train(), optimizer, torch.cat(actions))


def evaluates_in_training_mode():
    model, optimizer = on_gpu(Model(20))
    teacher, x = Model(3).cuda(), torch.zeros(1, 8, device="cuda")
    for step in range(STEPS):
        with torch.no_grad():
            teacher(x)
        update(model, optimizer, x)
        if step % 10 == 4:
            with torch.no_grad():
                for _ in range(6):
                    model(x)


def a_gpu_for_each_fold():
    folds = []
    for device in ("cuda:0", "cuda:1"):
        with torch.cuda.device(device):
            folds.append(on_gpu(Model(60)))
            for x in DataLoader(Samples(STEPS // 2)):
                update(*folds[-1], x.cuda()).item()


class OnItsOwnGpu(Model):
    def forward(self, x):
        with torch.cuda.device(self.head.weight.device):
            return super().forward(x.cuda())


def split_over_two_gpus():
    model = nn.Sequential(OnItsOwnGpu(20).to("cuda:0"), OnItsOwnGpu(100).to("cuda:1"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(Samples(STEPS)):
        update(model, optimizer, x).item()


def data_parallel():
    model, optimizer = on_gpu(nn.DataParallel(Model(60)))
    for x in DataLoader(Samples(4 * STEPS), 4):
        update(model, optimizer, x.cuda()).item()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
