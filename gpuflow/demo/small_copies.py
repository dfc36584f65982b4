"""Follows the advice that the demo gets: the recipe resize-once."""

from pathlib import Path

from PIL import Image, ImageOps

SIDE = 37  # as the report gives it, for a model that takes 32 pixels


def save_small_copies(photos: Path, copies: Path) -> Path:
    copies.mkdir(exist_ok=True)
    for file in photos.glob("*.jpg"):
        with Image.open(file) as image:
            ImageOps.cover(image.convert("RGB"), (SIDE, SIDE)).save(copies / file.name, quality=92)
    return copies
