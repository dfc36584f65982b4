"""Trains ResNet-50 or a transformer on the GPU: sized_model.py MODEL BATCH SIZE. It prints its peak memory."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

name, batch, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if name == "resnet":
    from torchvision.models import resnet50

    model, sample = resnet50(), torch.zeros(3, size, size, dtype=torch.uint8)
else:
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True), 6)
    model, sample = nn.Sequential(nn.Embedding(8000, 512), layers, nn.Linear(512, 8000)), torch.zeros(size).long()
optimizer = torch.optim.AdamW(model.cuda().parameters())
for step, x in enumerate(DataLoader([sample] * 100_000, batch_size=batch)):
    optimizer.zero_grad()
    model(x.cuda() / 255 if name == "resnet" else x.cuda()).square().mean().backward()
    optimizer.step()
    if step == 11:
        break
print(torch.cuda.max_memory_allocated())
