"""Frameworks and loops of unusual shapes, unmodified, each once healthy and once starved."""

import numpy as np
import pytest
from expectations import check_loop, check_steps_of_loop
from recordings import LOOPS, recorders
from support import JOBS, TORCHRUN, causes, functions, record, script, variant

from gpuflow.record import schema
from gpuflow.record.reader import Run

# Other tests record these kinds too.
COVERED = ("endless", "no_loader", "inference", "timm_multi_epoch", "trainer", "lightning", "fsdp", "accumulation")


@pytest.mark.parametrize("shape", [variant(shape) if shape in COVERED else shape for shape in LOOPS])
def test_the_steps_of_a_loop_are_recorded(shape, tmp_path):
    recorders()[f"starved-{shape}"](tmp_path)
    check_steps_of_loop(shape, tmp_path)


@pytest.mark.variant
@pytest.mark.alone
@pytest.mark.parametrize("state", ["starved", "healthy"])
@pytest.mark.parametrize("shape", LOOPS)
def test_loop_recorded_now(shape, state, tmp_path):
    recorders()[f"{state}-{shape}"](tmp_path)
    check_loop(shape, state, tmp_path)


def test_steps_that_gradscaler_skips_still_count(tmp_path):
    job = """
        import torch
        model = torch.nn.Linear(8, 8)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(120, 8), 4)):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * (float("inf") if step % 3 == 0 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    report = record(tmp_path, script(tmp_path, job)).report
    assert (report["steps"], report["skipped_steps"], report["gpu_used"]) == (30, 10, False)


def test_two_cpu_ranks_over_gloo(tmp_path):
    job = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")

        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 240
            def __getitem__(self, index):
                time.sleep(0.01 * dist.get_rank())
                return torch.randn(64)

        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(Rows(), 4):
            model(x).square().mean().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    report = record(tmp_path, *TORCHRUN, script(tmp_path, job)).report
    assert (report["verdict"], report["straggler_rank"], report["steps"]) == ("data-bound", 1, 60)
    assert report["ranks"][0]["breakdown"]["data"] > 0.6
    assert "No GPU was used" in report["model"]["answer"]


@pytest.mark.parametrize("method", ["fork", "spawn", variant("forkserver")])
def test_workers_are_timed_under_each_start_method(method, tmp_path):
    job = """
        import sys, time, torch
        from torch.utils.data import DataLoader, IterableDataset
        from torchvision import transforms
        from torchvision.transforms import v2

        class Blur:
            def __call__(self, x):
                time.sleep(0.004)
                return x

        class Rows:
            def __init__(self, compose):
                self.transform = compose([transforms.RandomHorizontalFlip(), Blur()])
            def __len__(self): return 96
            def __getitem__(self, index):
                time.sleep(0.15 * (index == 57))
                return self.transform(torch.zeros(3, 4, 4))

        class Stream(IterableDataset):
            def __iter__(self):
                return (time.sleep(0.004) or torch.zeros(3, 4, 4) for _ in range(48))

        if __name__ == "__main__":
            model = torch.nn.Linear(4, 4)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            options = {"num_workers": 1, "multiprocessing_context": sys.argv[1]}
            compose = v2.Compose if sys.argv[1] == "fork" else transforms.Compose
            for loader in (DataLoader(Rows(compose), 4, **options), DataLoader(Stream(), 4, **options)):
                for x in loader:
                    model(x).sum().backward()
                    optimizer.step()
    """
    report = record(tmp_path, script(tmp_path, job), method).report
    rows, stream = report["loaders"]
    assert (rows["batches"], rows["iterable"], stream["batches"], stream["iterable"]) == (24, False, 12, True)
    for loader in (rows, stream):
        assert loader["settings"]["start_method"] == method
        assert loader["load_ms"] >= 16
        assert min(loader["collate_ms"], loader["worker_startup_ms"]) > 0
        assert (loader["batch_bytes"], loader["batch_shapes"]) == (768, ["float32[4, 3, 4, 4]"])
        assert "DataLoader(Rows" in loader["created_at"]["source"]
    assert rows["transforms"][0]["name"] == "Blur"
    assert rows["slowest_samples"][0]["index"] == 57


@pytest.mark.variant
def test_a_library_call_is_shown_beneath_the_line(tmp_path):
    demo = script(tmp_path, (JOBS.parents[1] / "gpuflow/demo/train.py").read_text())
    report = record(tmp_path, demo, tmp_path / "photos").report
    assert causes(report["findings"])[0] in ("too-few-workers", "slow-getitem")
    assert functions(report["findings"][0])[0] == "__getitem__"
    assert report["findings"][0]["library_call"].startswith("PIL.")
    assert report["loaders"][0]["cpu_share"] > 0.7


@pytest.mark.parametrize("trains", [True, False])
def test_a_loop_on_another_thread_gets_its_advice(trains, tmp_path):
    job = f"""
        import threading, time, torch
        class Rows:
            def __len__(self): return 120
            def __getitem__(self, index): return time.sleep(0.01) or torch.ones(8)
        def loop():
            model = torch.nn.Linear(8, 8).requires_grad_({trains})
            for x in torch.utils.data.DataLoader(Rows(), 4):
                if (loss := model(x).sum()).requires_grad:
                    loss.backward()
        threading.Thread(target=loop).start()
    """
    report = record(tmp_path, script(tmp_path, job)).report
    assert report["verdict"] == "data-bound"
    assert report["findings"][0]["settings"]["num_workers"] > 1


def test_autograd_grad_is_compute_and_a_helper_process_is_not_the_job(tmp_path):
    job = """
        import multiprocessing, time, torch
        torch.set_num_threads(1)
        def act():
            policy = torch.nn.Linear(4, 2).eval()
            while True:
                policy(torch.ones(4)), time.sleep(0.02)
        multiprocessing.Process(target=act, daemon=True).start()
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        for _ in range(30):
            torch.autograd.grad(model(torch.ones(512, 512)).sum(), list(model.parameters()))
            optimizer.step()
        time.sleep(2)
    """
    report = record(tmp_path, script(tmp_path, job)).report
    assert (report["verdict"], len(report["ranks"]), report["steps"]) == ("compute-bound", 1, 30)
    assert "1 other process also ran" in report["warnings"][0]


def test_the_gpu_is_idle_while_a_read_builds_its_list(tmp_path):
    job = """
        import torch
        from harness import Samples, train
        boxes = torch.zeros(60_000, 8, device="cuda")
        train(torch.utils.data.DataLoader(Samples(24)), ms=3, after=lambda step, loss: boxes.tolist())
    """
    report = record(tmp_path, script(tmp_path, job), gpus=1).report
    assert report["verdict"] == "host-bound"
    assert report["breakdown"]["compute"] < 0.5


def test_no_workers_are_pasted_for_a_dataset_that_uses_the_gpu(tmp_path):
    job = """
        import time, torch
        from harness import Samples, train
        train(torch.utils.data.DataLoader(Samples(120, lambda _: time.sleep(0.01) or torch.ones(8).cuda()), 4), ms=5)
    """
    findings = record(tmp_path, script(tmp_path, job), gpus=1).report["findings"]
    assert not [finding for finding in findings if finding["settings"]]
    assert "CPU tensors" in findings[0]["fixes"][0]


def test_the_sampler_in_a_worker_is_not_taken_for_a_thread_of_the_job(tmp_path):
    job = """
        import time, torch
        def deep(levels): return deep(levels - 1) if levels else time.sleep(1) or 0
        class Rows:
            def __len__(self): return 5
            def __getitem__(self, index): return deep(120)
        for batch in torch.utils.data.DataLoader(Rows(), collate_fn=list, num_workers=1):
            pass
    """
    (process,) = Run(record(tmp_path, script(tmp_path, job), options=("--stacks", "in-process")).folder).processes
    (worker,) = process.workers
    assert len(worker.read(schema.STACKS)) > 50
    assert np.nanmedian(worker.read(schema.BATCHES)["other_cpu"]) < 0.005


def test_one_hiccup_does_not_turn_on_costly_timing_for_good(tmp_path):
    job = """
        import time, torch
        class Rows:
            def __len__(self): return 160_000
            def __getitem__(self, index): return time.sleep(0.02) or 0 if index == 800 else index
        for batch in torch.utils.data.DataLoader(Rows(), 16):
            pass
    """
    (process,) = Run(record(tmp_path, script(tmp_path, job)).folder).processes
    watched = ~np.isnan(process.read(schema.BATCHES)["cpu"])
    assert watched[51:200].all()
    assert watched.mean() < 0.7
