"""Trains a small network with accumulation: counted.py NAME. Last, it prints what torch counts for a step."""

import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode


def resnet():
    from torchvision.models import resnet18

    return resnet18(), torch.zeros(2, 3, 64, 64)


def vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(64, 8, 2, 4, 64, 256), torch.zeros(2, 3, 64, 64)


class Gpt(nn.Module):
    def __init__(self):
        from networks import Block

        super().__init__()
        self.embedding, self.block, self.head = nn.Embedding(500, 64), Block(64, 4), nn.Linear(64, 500)

    def forward(self, ids):
        return self.head(self.block(self.embedding(ids)))


class Recomputed(Gpt):
    runs = 0

    def forward(self, ids):
        return self.head(checkpoint(self.counted, self.embedding(ids), use_reentrant=False))

    def counted(self, x):
        Recomputed.runs += 1
        return self.block(x)


def frozen():
    """Before the layer that trains, and after it."""
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(8, 8, 3, 1, 1), nn.Linear(16, 64)]
    model = nn.Sequential(*layers).requires_grad_(False)
    model[1].requires_grad_()
    return model, torch.zeros(2, 3, 32, 32)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def recurrent():
    """Its small head is used so often that, counted each time, it would seem to explain all the weights."""
    return nn.Sequential(Recurrent(256, 64), *[nn.Linear(64, 64)] * 32), torch.zeros(4, 2, 256)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.saved_tensors[0], None


class Mixed(Gpt):
    """A block under reentrant checkpointing, and a frozen head in a function of its own."""

    def forward(self, ids):
        x = self.embedding(ids)
        x = checkpoint(self.block, x, use_reentrant=True) if trains else self.block(x)
        return Product.apply(x, self.head.weight.requires_grad_(False))


def step():
    for _ in range(3):
        model(x).sum().backward()
    optimizer.step()


ids = torch.zeros(2, 64, dtype=torch.long)
builders = {"resnet": resnet, "vit": vit, "frozen": frozen, "gpt": lambda: (Gpt(), ids)}
builders |= {"recomputed": lambda: (Recomputed(), ids), "mixed": lambda: (Mixed(), ids), "recurrent": recurrent}
builders["compiled"] = builders["gpt"]
model, x = (part.to("cuda" if torch.cuda.is_available() else "cpu") for part in builders[sys.argv[1]]())
optimizer = torch.optim.SGD(model.parameters(), 0.0)
plain, trains = model, True
if sys.argv[1] == "compiled":
    model = torch.compile(model, backend="aot_eager")
for _ in range(10):
    step()
print(Recomputed.runs)
model, trains = plain, False  # torch's counter would count what is computed twice
with FlopCounterMode(display=False) as counter:
    step()
print(counter.get_total_flops())
