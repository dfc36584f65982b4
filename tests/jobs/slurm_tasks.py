"""DDP over gloo with a loader that computes, as tasks of Slurm or as ranks of torchrun."""

import os

import torch
import torch.distributed as dist


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        sum(number * number for number in range(150_000))
        return torch.zeros(8)


rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(Photos(), 4):
    model(x).sum().backward()
    optimizer.step()
dist.destroy_process_group()
