import io
from pathlib import Path

import torch
import webdataset
from PIL import Image
from tally import Tally
from torch.utils.data import DataLoader
from torchvision import transforms

steps = [transforms.RandomResizedCrop(96), transforms.ColorJitter(0.4, 0.4), transforms.ToTensor()]
augment = transforms.Compose(steps)


def decode(sample):
    return augment(Image.open(io.BytesIO(sample["jpg"])).convert("RGB")), int(sample["__key__"])


dataset = webdataset.WebDataset(sorted(map(str, Path().glob("*.tar"))), shardshuffle=False).map(decode)
model = torch.nn.Conv2d(3, 8, 3).cuda()
optimizer, tally = torch.optim.SGD(model.parameters(), 0.01), Tally()
loader = DataLoader(dataset, 8)
for epoch in range(3):
    for x, numbers in loader:
        tally.add(epoch, numbers, x)
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
tally.print()
