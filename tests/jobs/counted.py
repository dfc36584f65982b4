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
    """Its small head is used so often that, counted each time, it would seem to explain all the weights."""
    return nn.Sequential(nn.Linear(256, 64).requires_grad_(False), *[nn.Linear(64, 64)] * 8), torch.zeros(2, 256)


def step():
    for _ in range(3):
        model(x).sum().backward()
    optimizer.step()


ids = torch.zeros(2, 64, dtype=torch.long)
builders = {"resnet": resnet, "vit": vit, "frozen": frozen, "gpt": lambda: (Gpt(), ids)}
builders["recomputed"] = lambda: (Recomputed(), ids)
model, x = (part.to("cuda" if torch.cuda.is_available() else "cpu") for part in builders[sys.argv[1]]())
optimizer = torch.optim.SGD(model.parameters(), 0.0)
for _ in range(10):
    step()
print(Recomputed.runs)
with FlopCounterMode(display=False) as counter:
    step()
print(counter.get_total_flops())
