"""On real frameworks, the advice can be pasted as it is printed, and the stall then shrinks."""

import shutil

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from pasting import apply_edits
from PIL import Image
from support import JOBS, answer, record, script, variant

ENVIRONMENT = {"USE_HUB_KERNELS": "NO", "HF_HUB_OFFLINE": "1", "KERAS_BACKEND": "torch", "YOLO_OFFLINE": "true"}


def stall_ms(report):
    return report["training"]["breakdown"]["data"] * report["step_ms"]


def before_and_after(folder, *command, gpus=1, env=None):
    """The first report. The second, with its first finding applied, must wait less than half as long."""
    env = {**ENVIRONMENT, "YOLO_CONFIG_DIR": str(folder), "KERAS_HOME": str(folder), **(env or {})}
    before = record(folder, *command, gpus=gpus, env=env).report
    assert (before["verdict"], before["warnings"]) == ("data-bound", [])
    after = record(folder, *apply_edits(before["findings"][0], command), gpus=gpus, env=env).report
    assert stall_ms(after) < stall_ms(before) / 2
    return before


def test_hugging_face(tmp_path):
    report = before_and_after(tmp_path, shutil.copy(JOBS / "hugging_face.py", tmp_path))
    finding = report["findings"][0]
    assert finding["paste"].startswith(f"dataloader_num_workers={finding['settings']['num_workers']}")
    assert "TrainingArguments(" in finding["change_at"]["source"]
    assert (finding["framework"], finding["gain_basis"]) == ("transformers", "replayed")


@pytest.mark.variant
def test_hugging_face_from_the_command_line(tmp_path):
    options = ["--output_dir", "out", "--num_train_epochs", "1", "--save_strategy", "no"]
    report = before_and_after(tmp_path, shutil.copy(JOBS / "hugging_face.py", tmp_path), *options)
    assert report["findings"][0]["paste"].startswith("--dataloader_num_workers ")


@pytest.mark.alone  # waits for a core make the replay of its 15 steps unsure, and an unsure gain is not shown
def test_hugging_face_with_arguments_that_are_changed_later_and_set_two_loaders(tmp_path):
    source = (JOBS / "hugging_face.py").read_text().replace("return 320", "return 120")
    source = source.replace("    config = ", "    arguments = arguments.set_dataloader(8)\n    config = ")
    source = source.replace("report_to=[]", "eval_strategy='steps', eval_steps=10")
    job = script(tmp_path, source.replace("=Reviews()", "=Reviews(), eval_dataset=Reviews()"))
    finding = record(tmp_path, job, gpus=1, env=ENVIRONMENT).report["findings"][0]
    assert finding["paste"].startswith("arguments.dataloader_num_workers = ")
    assert "set_dataloader" in finding["change_at"]["source"]
    assert "reaches 2 slow loaders" in finding["evidence"][-1]
    assert finding["predicted_speedup"] > 2.5  # each loader alone holds about half of the time


@pytest.mark.parametrize(("batch", "rows", "paste"), [(64, 64, "per_device_eval_batch_size=32, "), variant(4, 400, "")])
def test_hugging_face_out_of_memory_in_evaluation(batch, rows, paste, tmp_path):
    job = f"""
        import torch
        from transformers import Trainer, TrainingArguments

        class Wide(torch.nn.Linear):
            def forward(self, x, labels):
                logits = super().forward(x[:, None].expand(-1, 1024, -1))
                return {{"loss": logits.sum(), "logits": logits if {not paste} else logits.exp().sum(1)}}

        def rows(count): return [{{"x": torch.ones(8), "labels": 0}}] * count
        arguments = TrainingArguments("out", per_device_train_batch_size=2, per_device_eval_batch_size={batch})
        arguments.save_strategy, arguments.num_train_epochs = "no", 1
        model = Wide(8, {4096 if paste else 1024})
        trainer = Trainer(model, arguments, None, rows(20), rows({rows}), compute_metrics=lambda _: {{}})
        trainer.train()
        trainer.evaluate()
    """
    command, env = [script(tmp_path, job)], {**ENVIRONMENT, "SIMGPU_MEMORY_GIB": "2"}
    report = record(tmp_path, *command, gpus=1, env=env, status=1).report
    finding = report["memory"]["findings"][0]
    assert report["headline"].startswith("The job ran out of GPU memory in evaluation.")
    assert finding["cause"] != "eval-with-grad"
    assert finding["paste"].startswith(paste)
    assert finding["paste"].endswith("eval_accumulation_steps=1")
    assert not [fix for fix in finding["fixes"] if "accumulate gradients" in fix]
    assert record(tmp_path, *apply_edits(finding, command), gpus=1, env=env).report["memory"]["oom"] is None


def test_lightning(tmp_path):
    finding = before_and_after(tmp_path, shutil.copy(JOBS / "lightning_module.py", tmp_path))["findings"][0]
    assert (finding["framework"], finding["change_at"]["function"]) == ("lightning", "train_dataloader")
    assert "builds this loader" not in str(finding)


@pytest.mark.variant
def test_lightning_is_told_of_its_trainers_argument(tmp_path):
    source = (JOBS / "lightning_module.py").read_text().replace("max_epochs=1", "max_epochs=1, detect_anomaly=True")
    findings = record(tmp_path, script(tmp_path, source)).report["findings"]
    (finding,) = (one for one in findings if one["cause"] == "anomaly-detection")
    assert (finding["paste"], finding["edits"][0]["where"]) == ("detect_anomaly=False", "the call of lightning.Trainer")


def test_keras(tmp_path):
    report = before_and_after(tmp_path, shutil.copy(JOBS / "keras_fit.py", tmp_path))
    finding = report["findings"][0]
    assert finding["paste"].startswith("workers=")
    assert finding["change_at"]["source"] == "training = Scans(48)"
    assert "shard" not in " ".join(finding["fixes"]).lower()
    assert any(fact.startswith("A batch of 8 ") for fact in finding["evidence"])
    assert report["loaders"][0]["settings"]["batch_size"] == 8


@pytest.mark.parametrize("constructor", ["super().__init__()", variant("pass")])
def test_keras_with_a_dataset_that_passes_no_arguments_on(constructor, tmp_path):
    source = (
        (JOBS / "keras_fit.py").read_text().replace(", **kwargs", "").replace("super().__init__(**kwargs)", constructor)
    )
    env = {**ENVIRONMENT, "KERAS_HOME": str(tmp_path)}
    finding = record(tmp_path, script(tmp_path, source.replace("48", "16")), env=env).report["findings"][0]
    assert finding["change_at"]["function"] == "__init__"
    assert finding["paste"].startswith("super().__init__(workers=" if constructor == "pass" else "workers=")


@pytest.mark.alone
@pytest.mark.variant
def test_keras_threads_that_compute_are_told_to_be_processes_in_the_class_that_can_take_it(tmp_path):
    source = (JOBS / "keras_fit.py").read_text().replace("time.sleep(0.1)", "sum(n * n for n in range(1_500_000))")
    source = source.replace(", **kwargs", "").replace("**kwargs", "workers=2").replace("= Scans(", "= More(")
    source = source.replace("model = ", "class More(Scans):\n    def __init__(self, n): super().__init__(n)\nmodel = ")
    env = {**ENVIRONMENT, "KERAS_HOME": str(tmp_path)}
    findings = record(tmp_path, script(tmp_path, source), env=env).report["findings"]
    assert "slow-host-code" not in [finding["cause"] for finding in findings]
    assert (findings[0]["paste"], findings[0]["change_at"]["source"]) == (
        "use_multiprocessing=True",
        "super().__init__(workers=2)",
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Large enough that decoding outlasts a small model, in the layouts for detection and for classification."""
    root = tmp_path_factory.mktemp("photos")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (1800, 1800, 3), np.uint8)).save(root / "photo.jpg")
    for part, count in (("train", 96), ("val", 4)):
        for number in range(count):
            for name in (f"images/{part}/{number}.jpg", f"classes/{part}/{number % 2}/{number}.jpg"):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).hardlink_to(root / "photo.jpg")
            (root / "labels" / part).mkdir(parents=True, exist_ok=True)
            (root / "labels" / part / f"{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (root / "data.yaml").write_text(f"path: {root}\ntrain: images/train\nval: images/val\nnames: [thing]\n")
    return root


SMALL = {"epochs": 1, "batch": 4, "imgsz": 64, "plots": False, "amp": False, "nbs": 4, "workers": 0}


@pytest.mark.alone
@pytest.mark.parametrize("entry", ["api", variant("command")])
@pytest.mark.variant
def test_ultralytics_on_a_cpu_is_told_to_cache_since_it_ignores_workers(entry, photos, tmp_path):
    settings = {**SMALL, "data": str(photos / "data.yaml"), "project": str(tmp_path)}
    command = ["yolo", "train", "model=yolo11n.yaml", *(f"{name}={value}" for name, value in settings.items())]
    if entry == "api":
        arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        command = [
            script(tmp_path, f"from ultralytics import YOLO\nmodel = YOLO('yolo11n.yaml')\nmodel.train({arguments})")
        ]
    finding = before_and_after(tmp_path, *command, gpus=0)["findings"][0]
    assert finding["paste"] == ('cache="ram"' if entry == "api" else "cache=ram")
    assert "ignores workers=" in finding["notes"][0]


@pytest.mark.alone
@pytest.mark.variant
def test_ultralytics_on_a_gpu_gets_its_workers(photos, tmp_path):
    settings = {**SMALL, "data": photos / "classes", "project": tmp_path}
    command = ["yolo", "train", "model=yolo11n-cls.yaml", *(f"{name}={value}" for name, value in settings.items())]
    env = {**ENVIRONMENT, "YOLO_CONFIG_DIR": str(tmp_path)}
    findings = record(tmp_path, *command, gpus=1, env=env).report["findings"]
    (finding,) = (one for one in findings if one["cause"] == "too-few-workers")
    assert finding["paste"] == f"workers={finding['settings']['num_workers']}"
    # How much it gains depends on the cores that are free, so the check is that Ultralytics takes it.
    loader = record(tmp_path, *apply_edits(finding, command), gpus=1, env=env).report["loaders"][0]
    assert loader["settings"]["num_workers"] == finding["settings"]["num_workers"]


def test_a_notebook_shows_the_report_and_names_the_cell_that_built_the_loader(tmp_path):
    cells = [
        "import time, torch, gpuflow\nfrom torch.utils.data import DataLoader",
        "class Rows:\n    def __len__(self): return 240\n    def __getitem__(self, index):\n"
        "        time.sleep(0.01) or dict(password='hunter2')\n        return torch.ones(8)",
        "loader = DataLoader(Rows(), 2)",
        "held_out = DataLoader(Rows(), 8)\nloader = DataLoader(Rows(), 4)",
        "model = torch.nn.Linear(8, 8)\ndef train(batches):\n    for step, x in enumerate(batches):\n"
        "        model(x).sum().backward()",
        "with gpuflow.profile('run'):\n    train(loader)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    (shown,) = (output["data"] for output in notebook.cells[-1].outputs if output["output_type"] == "display_data")
    assert "Change cell In[4], line 2 to:" in shown["text/html"]
    assert "DATA-BOUND" in shown["text/plain"]
    line = answer("report", "run", cwd=tmp_path)["findings"][0]["stack"][0]
    assert (line["cell"], line["line"], line["source"]) == (2, 4, 'time.sleep(0.01) or dict(password="***")')
    assert not [file for file in (tmp_path / "run").rglob("*.*") if b"hunter2" in file.read_bytes()]
