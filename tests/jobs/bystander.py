"""Trains, and on every step looks at what a profiler could disturb. It must print the same with gpuflow."""

import collections
import copy
import inspect
import pickle
import random
import sys
import traceback
import typing
import warnings

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Subset, dataloader

DEVICE = sys.argv[1]
calls = collections.Counter()  # of the job's own code
seen = collections.defaultdict(set)
ORIGINALS = [torch.Tensor.to, torch.Tensor.item, nn.Module.__call__, torch.autograd.backward, torch.tensor]
CONTAINER = ("__iter__", "__len__", "__getitem__", "__repr__", "__eq__", "__contains__", "keys", "values", "items")


def counting(base, names=CONTAINER):
    """A subclass that counts each of these calls, and each attribute that is asked of it."""

    def counted(name):
        def method(self, *args, **kwargs):
            calls[base.__name__, name, args[0] if name == "__getattribute__" else ""] += 1
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type(base.__name__, (base,), {n: counted(n) for n in (*names, "__getattribute__") if hasattr(base, n)})


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


class Rows:
    def __init__(self):
        self.order = [torch.sin, torch.exp, torch.neg]
        self.compose, self.samples, self.lazy = Compose(self.order), counting(list)(range(120)), counting(object)()

    def __len__(self):
        calls["len of the dataset"] += 1
        return 120

    def __getitem__(self, index):
        random.shuffle(self.order)  # the Compose's list, under another name
        seen["frames under a sample"].add(frames())
        return self.compose(torch.full((8,), index / 120))


class Tree(nn.Linear):
    def forward(self, x, depth=0):
        seen["frames under a module"].add(frames() if depth == 1 else None)
        return self(x, depth - 1) if depth else super().forward(x)


class Doubled(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


class Listening(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        calls["mode", function.__name__, function in ORIGINALS] += 1
        return function(*args, **(kwargs or {}))


class Registered:
    def __init_subclass__(cls, /, label=None, **options):
        super().__init_subclass__(**options)
        seen["label"].add(label)


class Typed(dataloader._SingleProcessDataLoaderIter, Registered, typing.Generic[typing.AnyStr], label="typed"):
    pass


def frames():
    return tuple((frame.f_code.co_name, line) for frame, line in traceback.walk_stack(sys._getframe(1)))


def collate(rows):
    x = torch.stack(rows)
    return random.choice([counting(list)([x]), counting(tuple)([x]), Batch({0: x}), counting(dict)({0: x})])


Batch = counting(collections.UserDict)


def failure_of(action):
    try:
        action()
    except Exception as error:
        return type(error).__name__, *(frame[:3] for frame in traceback.extract_tb(error.__traceback__))


def look_around(x, plain, iterator):
    now = [torch.Tensor.to, torch.Tensor.item, nn.Module.__call__, torch.autograd.backward]
    seen["same objects"].add((*(one is first for one, first in zip(now, ORIGINALS)), torch.tensor in set(ORIGINALS)))
    seen["described"].add((repr(torch.tensor)[:30], inspect.isbuiltin(torch.tensor), x.to.__name__, x.to == x.to))
    seen["signatures"].update(str(inspect.getfullargspec(one)) for one in (DataLoader.__init__, torch.save))
    seen["copies"].add((pickle.loads(pickle.dumps(plain._wrapped_call_impl))(x).shape, copy.copy(x.cpu)().shape))
    seen["fields"].add((*vars(iterator), *vars(iterator._dataset_fetcher), *vars(plain)))
    spare = iter(DataLoader([1, 2]))._dataset_fetcher
    seen["fetcher"].add((*copy.deepcopy(spare).fetch([0]).tolist(), len(pickle.dumps(spare))))
    for action in (lambda: x.item(), lambda: x.to("nowhere"), lambda: plain(x.T), lambda: x.backward()):
        seen["tracebacks"].add(failure_of(action))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.tensor(x, device=DEVICE)
        DataLoader([1], num_workers=999)
    seen["warnings"].update((warning.filename, warning.lineno) for warning in caught)


def main():
    torch.manual_seed(0), random.seed(0)
    plain, tree, doubled = nn.Linear(8, 8).to(DEVICE), Tree(8, 8).to(DEVICE), Doubled(8, 8).to(DEVICE)
    watched = counting(nn.Sequential, (*CONTAINER[:4], "parameters", "modules"))(nn.Linear(8, 8)).to(DEVICE)
    compiled = torch.compile(lambda x: doubled(x), backend="eager", fullgraph=True)
    broken = torch.compile(lambda x: x.to(torch._dynamo.graph_break() or DEVICE) * bool(x.sum() < 1e9), backend="eager")
    optimizer = torch.optim.SGD([p for part in (plain, tree, doubled, watched) for p in part.parameters()], 0.01)
    deepest = (sys.getrecursionlimit() - 60) // 4
    indices = counting(list)([counting(list)([i, i + 1]) for i in range(0, 20, 2)])
    loaders = [
        DataLoader(Subset(Rows(), range(60)), 2),
        DataLoader(Rows(), 4),
        DataLoader(Rows(), batch_sampler=indices),
    ]
    for loader in loaders:
        loader.collate_fn = collate
        for step, batch in enumerate(iterator := Typed[str](loader)):
            x = batch[0].to(DEVICE)
            seen["data"].add(batch[0].sum().item())
            look_around(x, plain, iterator)
            with Listening():
                loss = watched(x.to(DEVICE)).sum() + len(next(iter(DataLoader(torch.ones(2)))))
            if step > 2:  # so that the probes are on by the first compile
                loss = loss + compiled(broken(x)).sum()
            (loss + tree(x, deepest).sum()).backward()
            optimizer.step()
    print(
        random.random(),
        *(dict(torch._dynamo.utils.counters[name]) for name in ("stats", "frames")),
        *sorted(calls.items(), key=str),
        sep="\n",
    )
    print(*(f"{name}: {value}" for name, values in seen.items() for value in sorted(map(str, values))), sep="\n")


main()
