"""On real data libraries, the first remedy makes the job faster and leaves what it trains on as it was."""

import json
import shutil
import tarfile
import textwrap

import numpy as np
import pytest
import torch
from pasting import apply_edits
from PIL import Image
from support import JOBS, answer, gpuflow, record

pytestmark = pytest.mark.alone
ENVIRONMENT = {"NO_ALBUMENTATIONS_UPDATE": "1"}


@pytest.fixture(autouse=True)
def generated_files(tmp_path):
    dice = np.random.default_rng(0)
    blobs = Image.fromarray(dice.integers(0, 255, (72, 96, 3), np.uint8))
    blobs.resize((768, 576), Image.Resampling.BICUBIC).save(tmp_path / "photo.jpg", quality=92)
    for shard in range(8):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as archive:
            for number in range(40 * shard, 40 * shard + 40):
                archive.add(tmp_path / "photo.jpg", f"{number}.jpg")
    np.save(tmp_path / "scan.npy", dice.random((1, 64, 64, 64), np.float32))
    graph = {"pos": torch.rand(200, 3), "edge_index": torch.from_numpy(dice.integers(0, 200, (2, 2000)))}
    torch.save(graph, tmp_path / "graph.pt")
    shutil.copy(JOBS / "libraries" / "tally.py", tmp_path)


def paste(finding, job):
    apply_edits(finding, [job])


def follow_the_first_remedy(folder, library, apply=paste):
    job = folder / "job.py"
    shutil.copy(JOBS / "libraries" / f"with_{library}.py", job)
    before = record(folder, job, gpus=1, env=ENVIRONMENT)
    assert before.report["verdict"] == "data-bound"
    apply(finding := before.report["findings"][0], job)
    after = record(folder, job, gpus=1, env=ENVIRONMENT)

    first, second = (json.loads(run.result.stdout.splitlines()[-1]) for run in (before, after))
    assert second["epochs"] == first["epochs"]
    assert second["distinct"] == first["distinct"] == sum(map(len, first["epochs"]))
    comparison = answer("compare", before.folder, after.folder, cwd=folder)
    assert comparison["same_work"]
    assert comparison["samples_per_epoch"] == [len(first["epochs"][0])] * 2
    assert comparison["speedup"] > 1
    assert comparison["job"]["significant"]
    return finding, before.report["loaders"][0]


def test_webdataset_is_given_workers_and_is_not_divided_again(tmp_path):
    finding, _ = follow_the_first_remedy(tmp_path, "webdataset")
    assert 0 < finding["settings"]["num_workers"] <= 8
    assert "get_worker_info" not in " ".join(finding["fixes"])


def test_albumentations_is_given_workers_that_reseed_it(tmp_path):
    finding, _ = follow_the_first_remedy(tmp_path, "albumentations")
    assert "worker_init_fn" in finding["paste"]


@pytest.mark.variant
def test_monai_is_told_to_cache_before_it_is_given_workers(tmp_path):
    def use_the_cache(finding, job):
        assert "CacheDataset" in finding["fixes"][0]
        job.write_text(job.read_text().replace("data.Dataset(", "data.CacheDataset("))

    finding, loader = follow_the_first_remedy(tmp_path, "monai", use_the_cache)
    assert "NormalizeIntensityd" in finding["fixes"][0]
    assert "RandGaussianNoised" not in finding["fixes"][0]
    assert loader["batch_bytes"] >= 4 * 4 * 32**3


@pytest.mark.variant
def test_torch_geometric_is_told_to_cache_and_keeps_its_own_batching(tmp_path):
    def use_the_recipe(finding, job):
        assert (finding["remedies"][0], "(AddRandomWalkPE)" in finding["fixes"][0]) == ("cache-transforms", True)
        printed = gpuflow("help", "cache-transforms", cwd=tmp_path).stdout
        recipe = textwrap.dedent(printed[printed.index("    import") :])
        cached = "Prepared(Graphs(), steps.transforms[0], transforms.Compose(steps.transforms[1:]))"
        job.write_text(recipe + job.read_text().replace("Graphs(transform=steps)", cached))

    finding, loader = follow_the_first_remedy(tmp_path, "torch_geometric", use_the_recipe)
    assert "BatchSampler" not in " ".join(finding["fixes"])
    assert loader["batch_bytes"] > 8 * 2 * 2000 * 8
