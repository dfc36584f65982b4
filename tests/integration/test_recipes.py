"""Each recipe in the docs runs and does what it says, and the advice for a real loader names the one that fits."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import ROOT, record, script

from gpuflow.advice.remedies import REMEDIES

SECTIONS = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", (ROOT / "docs/fixes/recipes.md").read_text(), re.M | re.S))


def save_photos(folder, count):
    blobs = Image.fromarray(np.random.default_rng(0).integers(0, 255, (90, 120, 3), np.uint8))
    for number in range(count):
        blobs.resize((1600, 1200), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg")
    return sorted(folder.glob("*.jpg"))


def test_every_recipe_runs(tmp_path, monkeypatch):
    import torch
    from transformers import BertTokenizer

    monkeypatch.chdir(tmp_path)
    files, names = save_photos(tmp_path, 4), {}
    tokenizer = BertTokenizer(
        vocab={word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"])}
    )
    given = {"root": tmp_path, "files": files, "device": "cpu", "tokenizer": tokenizer, "texts": ["a b", "b"]}
    assert set(SECTIONS) == {remedy.name for remedy in REMEDIES if remedy.recipe}
    for name, text in SECTIONS.items():
        names[name] = {**given, "loader": [torch.zeros(2, 3, 32, 32, dtype=torch.uint8)]}
        for code in re.findall(r"```python\n(.*?)```", text, re.S):
            exec(code, names[name])
    assert (Image.open(Path("small", "0.jpg")).size, names["resize-once"]["image"].size) == ((341, 256), (400, 300))
    assert names["cache-in-ram"]["Cached"](files, torch.Tensor.float)[3].mean() > 50
    prepared = names["cache-transforms"]["Prepared"]([torch.ones(1)], torch.neg, lambda x: x.mul_(2))
    assert [prepared[0].item(), prepared[0].item()] == [-2, -2]
    assert names["decode-on-gpu"]["batch"].shape == (4, 3, 224, 224)
    assert names["augment-on-gpu"]["batch"].dtype == torch.float32
    assert next(iter(names["tokenise-once"]["loader"]))["input_ids"].tolist() == [[2, 5, 6, 3], [2, 6, 3, 0]]
    assert names["shards"]["read_sample"](2) == files[2].read_bytes()


@pytest.mark.alone
def test_large_images_on_busy_cores_are_told_to_be_resized_once(tmp_path):
    save_photos(tmp_path, 1)
    job = """
        from harness import Samples, train
        from PIL import Image
        from torch.utils.data import DataLoader
        from torchvision.transforms.v2.functional import pil_to_tensor

        def load(index):
            return pil_to_tensor(Image.open("0.jpg").convert("RGB").resize((112, 112)))

        train(DataLoader(Samples(480, load), 8, num_workers=2), ms=2)
    """
    pinned = ("taskset", "-c", "0,1", "python")
    findings = record(tmp_path, *pinned, script(tmp_path, job), gpus=1).report["findings"]
    finding = next(one for one in findings if one["cause"] == "slow-getitem")
    assert 'image.draft("RGB", (128, 128))' in finding["fixes"][0]
    assert (finding["gain_basis"], finding["predicted_speedup"] > 2) == ("replayed", True)
