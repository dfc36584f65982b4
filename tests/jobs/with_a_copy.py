"""A module that holds its network and a copy of it: with_a_copy.py averaged|teaching. Only a teaching copy runs."""

import copy
import sys
import time

import torch
from torch import nn


class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))
        self.other = copy.deepcopy(self.network)

    def forward(self, x):
        with torch.no_grad():
            target = self.other(x) if sys.argv[1] == "teaching" else 0
        return (self.network(x) - target).sum()


task, x = Task().cuda(), torch.zeros(4, 8, device="cuda")
optimizer = torch.optim.SGD(task.network.parameters(), 0.1)
for step in range(60):
    task(x).backward()
    optimizer.step()
    if step % 10 == 9:
        with torch.no_grad():
            task.other(x)
    time.sleep(0.01)
