"""Trains a small CNN to tell shapes apart, on JPEG photos that it draws itself. It knows nothing of gpuflow."""

import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader

PHOTOS, SIDE, INPUT = 96, 768, 32


def draw_photos(folder: Path) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{index % 3}-{index}.jpg" for index in range(PHOTOS)]
    for index, path in enumerate(paths):
        if not path.exists():
            rng = random.Random(index)
            image = Image.effect_noise((SIDE // 8, SIDE // 8), 40).resize((SIDE, SIDE)).convert("RGB")
            left, top, width = rng.randrange(SIDE // 3), rng.randrange(SIDE // 3), rng.randrange(SIDE // 3, SIDE // 2)
            box, colour = (left, top, left + width, top + width), tuple(rng.choices((0, 255), k=3))
            draw = ImageDraw.Draw(image)
            if index % 3 == 2:
                draw.pieslice(box, 0, 90, colour)
            else:
                (draw.rectangle if index % 3 else draw.ellipse)(box, colour)
            image.save(path, quality=85)
    return paths


class Photos:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return 12 * len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path = self.paths[index % len(self.paths)]
        image = Image.open(path).convert("RGB")
        image = image.resize((INPUT, INPUT), Image.Resampling.LANCZOS)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, int(path.name[0])


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        torch.set_num_threads(1)  # a model this small gains nothing from more
    loader = DataLoader(Photos(draw_photos(Path(sys.argv[1]))), batch_size=16, shuffle=True)
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 3)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    started = time.perf_counter()
    for images, labels in loader:
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"trained on {device} in {time.perf_counter() - started:.1f} s, last loss {loss.item():.2f}")


if __name__ == "__main__":
    main()
