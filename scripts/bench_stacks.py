"""Predicted against measured gain on real frameworks: records a job, pastes its advice, and records it again."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import webdataset
from benchmarking import GPUFLOW, ROOT, SIMULATOR, header, output_of, row
from PIL import Image

sys.path.insert(0, str(ROOT / "tests"))
from pasting import apply_edits

JOBS = ROOT / "scripts" / "stacks"
STACKS = {  # the script, and whether it runs on the simulator
    "plain": ("plain.py", True),
    "plain-cpu": ("plain.py", False),
    "trainer": ("hugging_face.py", True),
    "trainer-cpu": ("hugging_face.py", False),
    "lightning": ("lightning_module.py", True),
    "lightning-cpu": ("lightning_module.py", False),
    "ultralytics": ("yolo.py", True),
    "webdataset": ("tar_shards.py", True),
    "albumentations": ("albumentations_job.py", True),
    "monai": ("volumes.py", True),
    "torch-geometric": ("graphs.py", True),
}


def make_photos(folder: Path) -> None:
    blobs = np.random.default_rng(0).integers(0, 255, (72, 96, 3), np.uint8)
    Image.fromarray(blobs).resize((768, 576), Image.Resampling.BICUBIC).save(folder / "photo.jpg", quality=92)
    for part, count in (("train", 480), ("val", 64)):
        for number in range(count):
            (file := folder / part / str(number % 4) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(folder / "photo.jpg")
    with webdataset.ShardWriter(str(folder / "%02d.tar"), maxcount=60, verbose=0) as shards:
        for number in range(480):
            shards.write({"__key__": str(number), "jpg": (folder / "photo.jpg").read_bytes(), "cls": number % 4})


def record(command: list[str], on_gpu: bool, photos: Path, run: Path) -> dict:
    env = {"PHOTOS": str(photos), "PHOTO_SIDE": "224" if on_gpu else "48", "PYTHONPATH": str(JOBS)}
    env["NO_ALBUMENTATIONS_UPDATE"] = "1"
    env |= {"SIMGPU_TFLOPS": "30", "USE_HUB_KERNELS": "NO", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(run.parent)}
    output_of(
        *SIMULATOR * on_gpu, *GPUFLOW, "run", "--no-dashboard", "-o", run, "--", *command, cwd=run.parent, env=env
    )
    return json.loads(output_of(*GPUFLOW, "report", run, "--json"))


def steps_seconds(report: dict) -> float:
    return sum(part["seconds"] for part in (report["training"], report["evaluation"]) if part)


def one_round(name: str, photos: Path, folder: Path) -> tuple[float, bool, float, bool] | None:
    """The error of the gain in the steps and whether the range held it, and the same for the whole job."""
    script, on_gpu = STACKS[name]
    folder.mkdir(parents=True)
    command = [shutil.copy(JOBS / script, folder / "job.py")]
    before = record(command, on_gpu, photos, folder / "before")
    finding = next((one for one in before["findings"] if one["settings"] and one["predicted_speedup"]), None)
    if finding is None:
        row(name, "No setting is advised", "", "", "", "")
        return None
    after = record(apply_edits(finding, command), on_gpu, photos, folder / "after")
    gain, (low, high), job = steps_seconds(before) / steps_seconds(after), finding["speedup_range"], finding["job"]
    seconds, (least, most) = after["run"]["seconds"], job["seconds_range"]
    predicted = f"{finding['predicted_speedup']:.2f}x ({low:.2f} to {high:.2f})"
    whole = f"{job['seconds']:.1f} s ({least:.1f} to {most:.1f})", f"{seconds:.1f} s"
    row(name, finding["paste"], predicted, f"{gain:.2f}x", *whole)
    errors = abs(finding["predicted_speedup"] / gain - 1), abs(job["seconds"] / seconds - 1)
    return errors[0], low <= gain <= high, errors[1], least <= seconds <= most


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STACK", help=", ".join(STACKS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        make_photos(Path(scratch))
        header("Stack", "Advice", "Predicted", "Measured", "Whole job, predicted", "Measured")
        results = [
            one_round(name, Path(scratch), (options.keep or Path(scratch, "runs")).absolute() / f"{name}-{number}")
            for number in range(options.rounds)
            for name in options.names or STACKS
        ]
    columns = list(zip(*filter(None, results)))
    for title, errors, held in (("The gain in the steps", *columns[:2]), ("The whole job's time", *columns[2:])):
        print(f"\n{title}: median error {statistics.median(errors):.1%}, worst {max(errors):.1%};", end=" ")
        print(f"inside the range {sum(held)} times in {len(held)}")
