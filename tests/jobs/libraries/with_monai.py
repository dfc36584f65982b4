import monai
import torch
from monai import transforms
from tally import Tally

steps = [
    transforms.LoadImaged("image"),
    transforms.GaussianSmoothd("image", sigma=2),
    transforms.Resized("image", (32, 32, 32), mode="trilinear"),
    transforms.NormalizeIntensityd("image"),
    transforms.RandGaussianNoised("image", prob=1),
]
scans = [{"image": "scan.npy", "number": number} for number in range(48)]
dataset = monai.data.Dataset(scans, transforms.Compose(steps))
model = torch.nn.Conv3d(1, 8, 3).cuda()
optimizer, tally = torch.optim.SGD(model.parameters(), 0.01), Tally()
loader = monai.data.DataLoader(dataset, batch_size=4, shuffle=True)
for epoch in range(8):
    for batch in loader:
        tally.add(epoch, batch["number"], batch["image"].as_tensor())
        optimizer.zero_grad()
        model(batch["image"].cuda()).mean().backward()
        optimizer.step()
tally.print()
