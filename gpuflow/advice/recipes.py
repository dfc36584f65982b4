"""The words for each way to make a sample cheaper. docs/fixes/recipes.md has its code under the same name."""

from __future__ import annotations

from gpuflow import units
from gpuflow.advice.words import Words
from gpuflow.analysis.causes.recipes import Recipe

_RECIPES = {  # the fix, and its side effect
    "resize-once": (
        "The images are far larger than the model needs. Save copies with a shorter side of {stored} pixels, once. "
        'For JPEG, image.draft("RGB", ({stored}, {stored})) just after Image.open() gives part of the gain.',
        "Small crops lose detail.",
    ),
    "cache-in-ram": (
        "Decode every image once, before training, and keep them in one uint8 tensor. They fit in RAM: at the size "
        "that the model gets, they take {bytes} at most.",
        "Filling the cache takes about one epoch of loading, so it pays from the second.",
    ),
    "decode-on-gpu": (
        "If the files are JPEG, return their bytes, and decode a batch on the GPU with torchvision.io.decode_jpeg.",
        "The transforms must then run on the GPU too, and take some of its time.",
    ),
    "augment-on-gpu": (
        "Return uint8 images, and run the augmentations on the GPU after the copy, with torchvision.transforms.v2.",
        "A batch that is transformed in one call shares its random parameters, and takes some of the GPU's time.",
    ),
    "tokenise-once": (
        "Tokenise all texts once, before training, and have the dataset return the stored ids.",
        "The stored ids must be made again when the tokenizer changes.",
    ),
    "shards": (
        "Pack the small files into a few large ones, so that reading a sample opens no file.",
        "The packs must be made again when the data changes.",
    ),
}
STORED_OVER_USED = 8 / 7  # as 256 pixels are for a crop of 224


def where_to_find(name: str) -> str:
    return f"`gpuflow help {name}` prints the code."


def with_recipe(words: Words, recipe: Recipe) -> Words:
    fix, side_effect = _RECIPES[recipe.name]
    fix = fix.format(stored=round(recipe.side * STORED_OVER_USED), bytes=units.size(recipe.bytes))
    words.fixes = [fix, where_to_find(recipe.name)]
    words.side_effects.append(side_effect)
    words.evidence.append(
        f"The gain is for this fix, which takes away {recipe.saved:.0%} of the time to load a sample."
    )
    return words
