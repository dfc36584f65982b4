"""Trials run the real edit, and `tune` hands it over."""

import py_compile
import sys

import pytest
from support import TORCHRUN, answer, call, gpuflow, record, script, variant

from gpuflow.trials.runner import Trials

TUNE = ("tune", "--yes", "--seconds", 0.5, "--rounds", 2, "--trials", 2)
TRAINS = """
    import time, torch, yaml
    torch.set_num_threads(1)
    class Rows:
        def __len__(self): return 240
        def __getitem__(self, index): return time.sleep(0.01) or torch.full([8], index / 240)
    def train(**options):
        model = torch.nn.Linear(8, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in torch.utils.data.DataLoader(Rows(), 4, **options):
            optimizer.zero_grad()
            (model(x) - x[:, :1]).square().mean().backward()
            optimizer.step()
"""


@pytest.mark.parametrize("kind", ["", "stop-before-write"])
def test_a_trial_finds_the_edited_text_wherever_it_looks_and_leaves_no_bytecode_of_it(kind, tmp_path, monkeypatch):
    job = """
        import inspect, pathlib, subprocess, sys, module
        child = subprocess.check_output([sys.executable, "-m", "module"], text=True).strip()
        print("old", module.word, inspect.getsource(module)[8:11], pathlib.Path("c.json").read_text(), child, __file__)
    """
    files = [
        script(tmp_path, job),
        script(tmp_path, 'word = "old"\nif __name__ == "__main__": print(word)', "module.py"),
        script(tmp_path, "old", "c.json"),
    ]
    py_compile.compile(files[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUFLOW_GUARD_KIND", kind)
    with Trials(print, 60) as trials:
        outcome = trials.run(
            [sys.executable, "job.py"], {}, files={str(one): one.read_text().replace("old", "new") for one in files}
        )
    assert (outcome.status, outcome.log) == (0, f"{'new ' * 5}{files[0]}")
    assert call(sys.executable, "job.py", cwd=tmp_path).stdout == f"{'old ' * 5}{files[0]}\n"


def test_trials_share_what_was_compiled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = "import os; os.makedirs(d := os.environ['TORCHINDUCTOR_CACHE_DIR'], exist_ok=True)\n"
    job += "print(os.listdir(d)); open(d + '/kernel', 'w')"
    with Trials(print, 60) as trials:
        logs = [trials.run([sys.executable, "-c", job], {}, variables=trials.compile_caches).log for _ in range(2)]
    assert logs == ["[]", "['kernel']"]


def test_tune_finds_the_file_that_takes_effect_and_stores_no_secret(tmp_path):
    config = "workers: 0  # keep this\r\napi_key: FAKEkey12345678\r\n"
    for name in ("base.yaml", "site.yaml"):
        (tmp_path / name).write_bytes(config.encode())
    job = """
    settings = yaml.safe_load(open("base.yaml")) | yaml.safe_load(open("site.yaml"))
    train(num_workers=settings["workers"])"""
    tuning = answer(*TUNE, "--apply", script(tmp_path, TRAINS + job), cwd=tmp_path)
    changed = config.replace("0 ", f"{tuning['settings']['num_workers']} ")
    assert [(tmp_path / name).read_bytes().decode() for name in ("base.yaml", "site.yaml")] == [config, changed]
    assert (tuning["applied"], tuning["patch_file"], tuning["trials"][1]["loss_difference"]) == (True, None, 0)
    assert call("git", "apply", "-R", "--check", cwd=tmp_path, input=tuning["patch"]).returncode == 0
    assert not [file for file in tmp_path.glob("gpuflow-runs/**/*.*") if b"FAKEkey" in file.read_bytes()]


def test_a_plain_run_names_the_line_of_the_configuration_even_after_that_is_gone(tmp_path):
    (tmp_path / "run1.yaml").write_text("seed: 0\nloader:\n  num_workers: 0\n")
    (tmp_path / "other.yaml").write_text("num_workers: 0\n")
    job = script(tmp_path, TRAINS + '    train(**yaml.safe_load(open(f"run{1}.yaml"))["loader"])')
    run = record(tmp_path, job)
    (tmp_path / "run1.yaml").unlink()
    finding = run.report["findings"][0]
    assert finding["paste"] == f"num_workers: {finding['settings']['num_workers']}"
    assert (finding["change_at"]["file"], finding["change_at"]["line"]) == (str(tmp_path / "run1.yaml"), 3)


def test_a_computed_value_gets_advice_in_words(tmp_path):
    job = script(
        tmp_path,
        TRAINS.replace("**options):\n            opt", "num_workers=len(options)):\n            opt") + "    train()",
    )
    said = " ".join(gpuflow(*TUNE, job, cwd=tmp_path).stdout.split())
    assert "because num_workers is computed, at job.py:10. Set num_workers=" in said
    assert "No change was tried" in said


ACCUMULATES = """
    import time, torch
    torch.set_num_threads(1)
    BATCH_SIZE, ACCUMULATE = 4, 4
    model, rows = torch.nn.Linear(8, 1), torch.randn(1600, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, x in enumerate(torch.utils.data.DataLoader(rows, BATCH_SIZE)):
        time.sleep(0.005)
        loss = (model(x) - x[:, :1]).square().mean() / DIVISOR
        loss.backward()
        if (step + 1) % ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize("divisor", ["ACCUMULATE", "4"])
def test_a_larger_micro_batch_is_kept_only_if_the_update_stays_the_same(divisor, tmp_path):
    tuning = answer(*TUNE, script(tmp_path, ACCUMULATES.replace("DIVISOR", divisor)), cwd=tmp_path)
    if divisor == "4":
        assert (tuning["patch"], "Its loss differed" in tuning["rejected"][0]["reason"]) == (None, True)
    else:
        assert (
            "+BATCH_SIZE, ACCUMULATE = 16, 1" in tuning["patch"],
            tuning["trials"][1]["loss_difference"] < 1e-5,
        ) == (True, True)


@pytest.mark.variant
def test_ranks_exchange_once_for_each_update(tmp_path):
    job = """
        import torch
        from harness import Samples
        torch.distributed.init_process_group("nccl")
        torch.cuda.set_device(torch.distributed.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8192, 8192).cuda())
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(8, 8192, device="cuda")
        for step in range(10**6):
            loss = model(x).sum()
            loss.backward()
            if step % 4 == 3:
                optimizer.step()
    """
    tuning = answer(*TUNE, "--", *TORCHRUN, script(tmp_path, job), cwd=tmp_path, gpus=2)
    assert "+    model.require_backward_grad_sync = bool(step % 4 == 3)" in tuning["patch"]


@pytest.mark.variant
def test_a_checkpoint_that_is_saved_in_the_background_is_whole(tmp_path):
    job = """
        import sys, time, torch
        from harness import Model, on_gpu, update
        class SlowDisk:
            def __deepcopy__(self, _): return self
            def __reduce__(self): return time.sleep(0.15) or (set, ())
        (model, optimizer), x, table = on_gpu(Model(20)), torch.zeros(8, 8, device="cuda"), torch.zeros(8)
        for step in range(int(sys.argv[1])):
            update(model, optimizer, x).item()
            table[-1] = step
            if step % 10 == 5:
                torch.save({"disk": SlowDisk(), "table": table}, "last.pt")
    """
    tuning = answer(*TUNE[:3], 3, "--apply", script(tmp_path, job), 10**6, cwd=tmp_path, gpus=1)
    assert tuning["settings"] == {"background_saving": True}
    gpuflow("run", "--no-dashboard", "job.py", 18, cwd=tmp_path, gpus=1, check=True)
    assert (
        call(sys.executable, "-c", "import torch; print(torch.load('last.pt')['table'][-1])", cwd=tmp_path).stdout
        == "tensor(15.)\n"
    )


@pytest.mark.parametrize(("batches", "status"), [(10**6, 1), variant(20, 0)])
def test_a_rehearsal_forecasts_the_ram_that_evaluation_keeps(batches, status, tmp_path):
    job = f"""
        import torch
        from torch.utils.data import DataLoader
        model, kept = torch.nn.Linear(8, 1 << 19), []
        for x in DataLoader(torch.ones(64, 8), 4):
            model(x).sum().backward()
        model.eval()
        with torch.no_grad():
            for x in DataLoader(torch.ones(4 * {batches}, 8), 4):
                kept.append(model(x))
    """
    rehearsal = answer("rehearse", "--yes", script(tmp_path, job), cwd=tmp_path, status=status)
    assert rehearsal["forecast_host_peak"] == pytest.approx(batches * (8 << 20), rel=0.05)
