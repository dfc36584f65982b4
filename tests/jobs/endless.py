"""Trains on the CPU until the file `stop` appears, and prints its process, its worker and every step."""

import os
import time

import torch


class Rows:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.full((8,), float(os.getpid()))


model = torch.nn.Linear(8, 8)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
for step, x in enumerate(torch.utils.data.DataLoader(Rows(), 2, num_workers=1), 1):
    model(x).sum().backward()
    optimizer.step()
    os.write(1, f"{os.getpid()} {x[0, 0]:.0f} {step}\n".encode())
    if os.path.exists("stop"):
        break
