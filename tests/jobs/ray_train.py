"""Two workers of Ray Train on this machine, with a slow loader. It needs ray[train], which the tests do not install."""

import os
import time

import ray
import torch
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, prepare_data_loader, prepare_model


class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 800

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.zeros(8)


def train():
    model = prepare_model(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in prepare_data_loader(torch.utils.data.DataLoader(Photos(), 4)):
        model(x).sum().backward()
        optimizer.step()
    ray.train.report({})


ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
settings = RunConfig(storage_path=os.path.abspath("results"))
TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=settings).fit()
