"""Uses the parts of torch that a profiler can break, inside a training loop, and prints what it sees."""

import copy
import inspect
import io
import os
import pickle
import random
import sys
import threading
import warnings

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, TensorDataset

DEVICE = sys.argv[1]
seen, kept = set(), []


class Tagged(torch.Tensor):
    overrides = frozenset({torch.Tensor.to, torch.Tensor.item})

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function.__name__ in ("to", "item"):
            seen.add(("override found", function in cls.overrides))
        return super().__torch_function__(function, types, args, kwargs)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))

    def forward(self, x):
        return self.layers(x.to(torch.float32)) + torch.tensor(1.0, device=x.device)


def scripted(x: torch.Tensor) -> torch.Tensor:
    torch.autograd.backward([x.sum()])
    torch.save(x, "/dev/null")
    return torch.tensor(len(torch.autograd.grad([x.sum()], [x])))


def use_features(step, x, plain, loader):
    kept.append(torch.tensor)
    functions = [kept[step // 2], torch.as_tensor, torch.Tensor.to, torch.cuda.empty_cache, torch.save]
    seen.add(("pickled", *(function.__name__ for function in pickle.loads(pickle.dumps(functions)))))
    if step == 2:
        seen.add(("arguments", *inspect.getfullargspec(DataLoader.__init__).args, torch.jit.script(scripted).name))
    if step == 3:
        seen.add(("lazy", nn.LazyLinear(3).to(DEVICE)(x).shape))
    if step == 4:
        seen.add(("subclass", type(torch.ones(1).as_subclass(Tagged).to(DEVICE))))
    if step == 5:
        seen.add(("script", torch.jit.script(plain)(x).shape, torch.jit.trace(plain, x, check_trace=False)(x).shape))
    if step == 6:
        clones = pickle.loads(pickle.dumps((plain, loader))), copy.deepcopy((plain, loader))
        seen.add(("copies", *(sorted(vars(clone[1])) == sorted(vars(loader)) for clone in clones), len(iter(loader))))
        torch.save(plain, io.BytesIO())
    if step == 7 and DEVICE == "cpu":
        with torch.profiler.profile() as profiler:
            plain(x)
        seen.add(("profiler", len(profiler.events())))
    if step == 8:
        seen.add(
            (
                "export",
                len(torch.fx.symbolic_trace(plain.layers).graph.nodes),
                len(torch.export.export(plain, (x,)).graph.nodes),
            )
        )
    if step == 9:
        with torch.device(DEVICE):
            seen.add(("device mode", torch.tensor([1]).device.type))
        os.chdir("/")


def main():
    warnings.simplefilter("ignore")
    random.seed(0)
    plain = Net().to(DEVICE)
    models = [torch.compile(Net().to(DEVICE), backend="aot_eager", fullgraph=True), Net().to(DEVICE)]
    models[1].compile(backend="aot_eager", fullgraph=True)
    models.append(torch.compile(nn.Sequential(nn.Linear(8, 8)).to(DEVICE), backend="eager", fullgraph=True))
    loss_of = torch.compile(lambda x: plain(x).square().mean(), backend="aot_eager", fullgraph=True)
    optimizer = torch.optim.SGD([p for model in (plain, *models) for p in model.parameters()], 0.01)
    loader = DataLoader(TensorDataset(torch.zeros(400, 8)), 4)
    for step, (x,) in enumerate(loader):
        x = x.to(DEVICE)
        use_features(step, x, plain, loader)
        # One model is first compiled in a later step, when the probes are on.
        (loss_of(x) + sum(model(x).sum() for model in models[: 2 + (step > 10)])).backward()
        optimizer.step()
    print(sorted(map(str, seen)), random.random(), threading.active_count())
    print({name: dict(counters[name]) for name in ("stats", "graph_break")}, counters["aot_autograd"]["total"])
    if DEVICE == "cuda":
        print(torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated())


main()
