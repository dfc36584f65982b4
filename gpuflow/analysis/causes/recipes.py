"""Known ways to make a sample cheaper, chosen by where its time was measured to go."""

from __future__ import annotations

import re
from collections import Counter
from typing import Literal, NamedTuple

from gpuflow.analysis.causes.feeding import Starved
from gpuflow.analysis.facts import lines
from gpuflow.analysis.facts.devices import largest
from gpuflow.analysis.thresholds import (
    CACHE_FITS,
    DECODING_A_PIXEL,
    LARGE_IMAGES,
    LEFT_IN_SHARDS,
    MOSTLY_CPU,
    RECIPE_MATTERS,
    SMALL_FILE,
)
from gpuflow.record import schema
from gpuflow.record.frames import module_of

# By what is beneath the user's line, or else by that line. Resizing an image decodes it first, so the order counts.
_WORK = {
    "decoding": (r"PIL\.(ImageFile|\w+Plugin)\.|PIL\.Image\.open|torchvision\.io\.|pil_loader", r"\bim(read|decode)\("),
    "resizing": (r"\.(resize|resize_image|resized_crop|thumbnail|convert)$", r"\bresize\("),
    "padding": (r"tokeniz.*\._?pad$|\.data_collator\.pad", r"\.pad\("),
    "tokenising": (r"tokeniz|tiktoken|sentencepiece", r"(?i)tokeni[sz]"),
    "augmenting": (r"^(torchvision\.transforms|albumentations|kornia|timm\.data)\.", r"\bcv2\.(warp|remap)"),
    "reading": (r"\.(load|read_bytes|read_text|open)$", r"\b(open|load|fromfile)\(|\.read\w*\("),
}
_IMAGE = re.compile(r"\[\d+, (?:[134], (\d+), (\d+)|(\d+), (\d+), [134])\]")


class Recipe(NamedTuple):
    name: Literal["resize-once", "cache-in-ram", "decode-on-gpu", "augment-on-gpu", "tokenise-once", "shards"]
    saved: float  # of loading
    measured: bool  # it takes away work that was timed, and adds none
    side: int = 0  # of the images that the model gets
    bytes: int = 0  # of the cache


def work_of(stack: lines.Stack) -> str | None:
    calls = [f"{module_of(frame.file)}.{frame.function}" for frame in stack if not frame.is_users]
    for name, (in_library, _) in _WORK.items():
        if any(
            re.search(in_library, call) for call in calls[: next((i for i, f in enumerate(stack) if f.is_users), None)]
        ):
            return name
    line = stack[0].source if stack[0].is_users else ""
    return next((name for name, (_, on_the_line) in _WORK.items() if re.search(on_the_line, line)), None)


def recipe_for(loader: Starved, stacks: lines.Weights) -> Recipe | None:
    """The one that saves most. Of those that save as much, the first is the easiest."""
    record, shares = loader.record, Counter[str | None]()
    for stack, weight in lines.rescaled(stacks, 1.0).items():
        shares.update({work_of(stack): weight})
    if not (batch := record.batch) or not (samples := record.samples_per_batch):
        return None
    found, on_gpu, cached = [], loader.evidence.on_gpu, batch.bytes * (loader.info.length or 0)
    sides = next(([int(side) for side in one.groups() if side] for one in map(_IMAGE.search, batch.shapes) if one), [])
    if (record.cpu_share or 0) < MOSTLY_CPU:
        waiting = min(shares["reading"] + shares["decoding"], 1 - (record.cpu_share or 0))
        found += [Recipe("shards", waiting * (1 - LEFT_IN_SHARDS), False)] * (batch.bytes / samples < SMALL_FILE)
    elif sides:
        pictures = shares["decoding"] + shares["resizing"]
        least = DECODING_A_PIXEL * sides[0] * sides[1] * samples / max(record.mean("load"), 1e-12)
        if pictures > LARGE_IMAGES * least:
            found.append(Recipe("resize-once", pictures - least, True, side=max(sides)))
        elif 0 < cached < CACHE_FITS * _free_ram(loader):
            found.append(Recipe("cache-in-ram", shares["decoding"], True, bytes=cached))
        elif on_gpu:
            found.append(Recipe("decode-on-gpu", pictures, False))
        found += [Recipe("augment-on-gpu", shares["augmenting"], False)] * on_gpu
    found.append(Recipe("tokenise-once", shares["tokenising"], True))
    best = max(found, key=lambda recipe: recipe.saved)
    return best if best.saved >= RECIPE_MATTERS else None


def _free_ram(loader: Starved) -> float:
    """For one rank."""
    source = loader.evidence.node_source
    least = largest(-source.read(schema.HOST)["ram_available"]) if source else None
    return -(least or 0.0) / loader.evidence.local_ranks
