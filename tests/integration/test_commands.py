"""Commands that need a real job, or a simulated GPU."""

import json
import stat
import sys

import pytest
from support import GPUFLOW, WORKLOADS, answer, call, record, script

from gpuflow.record import schema
from gpuflow.record.reader import Run

TRAINING = """
    import time, torch
    class Rows:
        def __len__(self): return 160
        def __getitem__(self, index): return time.sleep(0.01) or torch.ones(8)
    model = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(Rows(), 4):
        model(x.cuda()).sum().backward()
        optimizer.step()
"""


def test_a_run_is_private_and_holds_no_secret(tmp_path):
    options = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--token"), parser.parse_args()"""
    job = script(tmp_path, options + TRAINING)
    recorded = record(tmp_path, job, "--token", "swordfish", gpus=1, env={"MY_PASSWORD": "swordfish"})
    files = [path for path in recorded.folder.rglob("*") if path.is_file()]
    assert (recorded.report["steps"], recorded.report["run"]["command"][1:]) == (40, ["--token", "***"])
    assert stat.S_IMODE(recorded.folder.stat().st_mode) == 0o700
    assert [path for path in files if b"swordfish" in path.read_bytes()] == []


def test_beyond_the_cap_detail_thins_and_totals_stay_exact(tmp_path):
    job = """
        import time, torch
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(15000, 8))):
            model(x).sum().backward()
            optimizer.step()
            if not step:
                started = time.perf_counter()
        print(time.perf_counter() - started)
    """
    recorded = record(tmp_path, script(tmp_path, job), options=["--disk-cap", "100KiB"])
    steps = Run(recorded.folder).processes[0].read(schema.STEPS)
    assert len(steps) < 10_000
    assert (recorded.report["steps"], recorded.report["loaders"][0]["batches"]) == (15000, 15000)
    assert steps["duration"][1:].sum() == pytest.approx(float(recorded.result.stdout), rel=0.05)
    assert any("size cap" in warning for warning in recorded.report["warnings"])


def test_doctor_names_each_problem_with_its_fix(tmp_path):
    def problems(checks):
        return {check["name"] for check in checks if check["fix"]} - {"cores", "/dev/shm"}

    assert problems(answer("doctor", cwd=tmp_path, gpus=1)) == set()
    broken = call(
        "taskset", "-c", 0, sys.executable, WORKLOADS / "no_ptrace.py", GPUFLOW, "doctor", "--json", cwd=tmp_path
    )
    fixes = {check["name"]: check["fix"] for check in json.loads(broken.stdout)}
    assert "SYS_PTRACE" in fixes["ptrace"]
    assert "--cpus-per-task" in fixes["cores"]
    assert {"driver", "NVML"} <= problems(answer("doctor", cwd=tmp_path, gpus=1, env={"SIMGPU_NVML_NO_DRIVER": "1"}))
