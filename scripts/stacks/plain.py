import torch
import torchvision
from photos import BATCH, CLASSES, EPOCHS, photos
from torch.utils.data import DataLoader

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torchvision.models.resnet18(num_classes=CLASSES) if device == "cuda" else torchvision.models.squeezenet1_1()
optimizer = torch.optim.SGD(model.to(device).parameters(), 0.01, momentum=0.9)
training = DataLoader(photos("train"), BATCH, shuffle=True)
held_out = DataLoader(photos("val"), BATCH)
for _ in range(EPOCHS):
    model.train()
    for x, y in training:
        loss = torch.nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
    model.eval()
    with torch.no_grad():
        print(sum(model(x.to(device)).sum().item() for x, _ in held_out))
