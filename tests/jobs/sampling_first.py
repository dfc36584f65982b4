"""After each early update, the model also runs for a sample: once without gradients, and once with unused ones."""

import torch
from torch import nn

model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).cuda(), torch.zeros(2048, 2048, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(80):
    loss = model(x).sum()
    loss.backward()
    optimizer.step()
    if step < 3:
        with torch.no_grad():
            model(x[:1])
        model(x[:1])
