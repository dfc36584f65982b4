import os
from pathlib import Path

import albumentations
import cv2
import torch
import torchvision
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.files = sorted(Path(os.environ["PHOTOS"], "train").glob("*/*.jpg"))
        steps = [albumentations.RandomCrop(224, 224), albumentations.ElasticTransform(p=1), albumentations.Normalize()]
        self.transform = albumentations.Compose([*steps, ToTensorV2()])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(image=cv2.imread(str(self.files[index])))["image"], index % 4


model = torchvision.models.resnet18(num_classes=4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(Photos(), 16, shuffle=True)
for _ in range(2):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
