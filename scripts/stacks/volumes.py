import numpy as np
import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.networks.nets import UNet

np.save("scan.npy", np.random.default_rng(0).random((1, 256, 256), np.float32))
steps = [
    transforms.LoadImaged("image"),
    transforms.RandRotated("image", 0.3, prob=1),
    transforms.RandGaussianSmoothd("image", prob=1),
    transforms.RandSpatialCropd("image", (128, 128)),
]
model = UNet(2, 1, 1, (16, 32, 64), (2, 2)).cuda()
optimizer = torch.optim.Adam(model.parameters())
loader = DataLoader(Dataset([{"image": "scan.npy"}] * 480, transforms.Compose(steps)), batch_size=8)
for _ in range(2):
    for batch in loader:
        optimizer.zero_grad()
        loss = model(batch["image"].cuda()).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
