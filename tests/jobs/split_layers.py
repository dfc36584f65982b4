"""Two ranks share each layer, of which the first is frozen. A step has 3 x 2 x 32 x 64 x 256 FLOPs on both together."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

model = nn.Sequential(nn.Linear(64, 256).requires_grad_(False), nn.ReLU(), nn.Linear(256, 64))
parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model[2].parameters(), 0.0)
for _ in range(12):
    model(torch.zeros(32, 64)).sum().backward()
    optimizer.step()
torch.distributed.destroy_process_group()
