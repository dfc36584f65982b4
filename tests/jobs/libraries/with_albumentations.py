import albumentations
import cv2
import torch
from albumentations.pytorch import ToTensorV2
from tally import Tally
from torch.utils.data import DataLoader


class Photos(torch.utils.data.Dataset):
    """All show the same, so that only their augmentations tell them apart."""

    def __init__(self):
        steps = [albumentations.RandomCrop(224, 224), albumentations.ElasticTransform(p=1), albumentations.Normalize()]
        self.transform = albumentations.Compose([*steps, ToTensorV2()])

    def __len__(self):
        return 320

    def __getitem__(self, index):
        return self.transform(image=cv2.imread("photo.jpg"))["image"], index


model = torch.nn.Conv2d(3, 8, 3).cuda()
optimizer, tally = torch.optim.SGD(model.parameters(), 0.01), Tally()
loader = DataLoader(Photos(), 8, shuffle=True)
for epoch in range(3):
    for x, numbers in loader:
        tally.add(epoch, numbers, x)
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
tally.print()
