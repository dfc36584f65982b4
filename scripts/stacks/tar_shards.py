import io
import os
from pathlib import Path

import torch
import torchvision
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

augment = transforms.Compose([transforms.RandomCrop(224), transforms.ColorJitter(0.4, 0.4), transforms.ToTensor()])


def decode(sample):
    return augment(Image.open(io.BytesIO(sample["jpg"])).convert("RGB")), int(sample["cls"])


shards = sorted(map(str, Path(os.environ["PHOTOS"]).glob("*.tar")))
dataset = webdataset.WebDataset(shards, shardshuffle=False).map(decode)
model = torchvision.models.resnet18(num_classes=4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(dataset, 16)
for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
