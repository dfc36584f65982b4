"""A live job that repeats a plan's steps on the simulator: job.py PLAN SECONDS."""

import ctypes
import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, Dataset

PINNED_RATE, PAGEABLE_RATE, LINK_RATE = 12e9, 6e9, 10e9  # the simulator's
COPY_LATENCY, COLLECTIVE_LATENCY = 8e-6, 20e-6
CATCHES_UP = 300e-6  # the replay's own overhead comes out of the delays that follow it
LAUNCHES_IN_A_LAYER = 8


class Player:
    def __init__(self, actions):
        self.due, self.works, self.events = 0.0, {}, {}
        self.streams = defaultdict(torch.cuda.Stream, {0: torch.cuda.current_stream()})
        self.by_id = {action["id"]: action for action in actions if "id" in action}
        self.awaited = {one for action in actions for one in action.get("after", [])}
        self.group = None
        if any(action["do"] == "collective" for action in actions):
            # One rank of two. Its collectives last as long as recorded, so they need no peer.
            dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
            self.group = dist.new_group([0], backend="nccl")
        size = int(max(action.get("seconds", 0) for action in actions) * PINNED_RATE) + 1
        self.on_gpu = torch.empty(size, dtype=torch.uint8, device="cuda")
        self.on_host = {pageable: torch.empty(size, dtype=torch.uint8, pin_memory=not pageable) for pageable in (0, 1)}

    def compile(self, action):
        """Its delay, its calls, and whether they wait for the device."""
        calls, stream = [], self.streams[action.get("stream", 0)]
        earlier = [self.by_id[one] for one in action.get("after", []) if one in self.by_id]
        if action["do"] == "sync":
            return action["delay"], [partial(self.sync, one) for one in earlier], True
        if "hold" in action:
            calls.append(partial(ctypes.CDLL(None).simgpu_hold, ctypes.c_int64(int(action["hold"] * 1e9))))
        if action["do"] == "collective":
            size = max(1, int((action["seconds"] - COLLECTIVE_LATENCY) * LINK_RATE))
            follows = bool(earlier) or not action["stream"]  # otherwise it began without waiting for the main stream
            calls.append(partial(self.exchange, action, self.on_gpu[:size], self.streams[0 if follows else -1]))
        elif action["do"] != "nothing":
            calls += [*(partial(self.wait_for, one) for one in earlier), self.launch(action)]
            if action["id"] in self.awaited:
                calls.append(self.events.setdefault(action["id"], torch.cuda.Event()).record)
            if action["stream"]:
                calls = [
                    partial(torch.cuda.set_stream, stream),
                    *calls,
                    partial(torch.cuda.set_stream, self.streams[0]),
                ]
        return action["delay"], calls, action.get("blocks", False)

    def launch(self, action):
        if action["do"] == "kernel":
            return partial(torch._C._cuda_sleep, int(action["seconds"] * 1e9))
        rate = PAGEABLE_RATE if action["pageable"] else PINNED_RATE
        size = max(4, int((action["seconds"] - COPY_LATENCY) * rate))
        pair = self.on_gpu[:size], self.on_host[action["pageable"]][:size]
        target, source = pair if action["do"] == "upload" else pair[::-1]
        return lambda: target.copy_(source, non_blocking=not action["blocks"])

    def exchange(self, action, tensor, stream):
        with torch.cuda.stream(stream):
            self.works[action["id"]] = dist.all_reduce(tensor, group=self.group, async_op=bool(action["stream"]))

    def wait_for(self, action):
        if work := self.works.get(action["id"]):
            work.wait()
        elif event := self.events.get(action["id"]):
            event.wait()

    def sync(self, action):
        if action["do"] == "collective":
            self.wait_for(action)
            self.streams[0].synchronize()
        elif event := self.events.get(action["id"]):
            event.synchronize()

    def play(self, compiled):
        due = self.due
        for delay, calls, blocks in compiled:
            due = max(due, perf_counter() - CATCHES_UP) + delay
            while perf_counter() < due:
                pass
            for call in calls:
                call()
            if blocks:
                due = perf_counter()
        self.due = due


class Layer(torch.nn.Module):
    def forward(self, compiled):
        player.play(compiled)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.layer = torch.nn.Parameter(torch.zeros(8, device="cuda")), Layer()

    def forward(self, compiled):
        for at in range(0, len(compiled.actions), LAUNCHES_IN_A_LAYER):
            self.layer(compiled.actions[at : at + LAUNCHES_IN_A_LAYER])


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, phase):
        ctx.phase = phase
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        player.play(ctx.phase.actions)
        for action in ctx.phase.ends_with:
            torch.autograd.Variable._execution_engine.queue_callback(partial(player.wait_for, action))
        return None, None


class Optimizer(torch.optim.Optimizer):
    def step(self, phase):
        player.play(phase.actions)


class Batches(Dataset):
    phase = None

    def __len__(self):
        return 1 << 30

    def __getitem__(self, index):
        player.play(self.phase.actions)
        return index


class Phase:
    def __init__(self, phase, later):
        self.name, self.actions = phase["phase"], list(map(player.compile, phase["actions"]))
        # DDP waits for the gradients' exchange as backward ends.
        own = {action["id"] for action in phase["actions"] if action["do"] == "collective"}
        first = next((action for one in later for action in one["actions"] if action["do"] == "kernel"), {})
        self.ends_with = [player.by_id[one] for one in first.get("after", []) if one in own]


plan = json.loads(Path(sys.argv[1]).read_text())
player = Player([action for step in plan for phase in step for action in phase["actions"]])
steps = [[Phase(phase, step[at + 1 :]) for at, phase in enumerate(step)] for step in plan]
model, dataset, leaf = Model(), Batches(), torch.zeros((), requires_grad=True)
optimizer, batches = Optimizer(model.parameters(), {}), None
trains = any(phase.name == "backward" for step in steps for phase in step)
deadline = perf_counter() + float(sys.argv[2])
while perf_counter() < deadline:
    for step in steps:
        updates = [phase for phase in step if phase.name == "optimizer"]
        for phase in step:
            if phase.name == "fetch":
                dataset.phase, batches = phase, batches or iter(DataLoader(dataset, None))
                next(batches)
            elif phase.name == "forward":
                with torch.set_grad_enabled(trains):
                    model(phase)
            elif phase.name == "backward":
                Backward.apply(leaf, phase).backward()
            elif phase in updates[-1:]:
                optimizer.step(phase)
            else:
                player.play(phase.actions)
torch.cuda.synchronize()
