"""The data that the jobs of bench_stacks.py share: JPEG files, decoded and augmented as ImageNet's are."""

import os

from torchvision import datasets, transforms

CLASSES, EPOCHS, BATCH = 4, 2, 16
SIDE = int(os.environ["PHOTO_SIDE"])


def photos(part):
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(f"{os.environ['PHOTOS']}/{part}", transforms.Compose(steps))
