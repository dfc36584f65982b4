"""Memory during a run: what the labelled workloads do not cover."""

import re

import pytest
from support import call, causes, functions, record, script, variant

MIB = 1 << 20
LOOP = """
    import sys, time, torch
    from harness import Model, Samples, on_gpu, update
    from torch.utils.data import DataLoader
    model, optimizer = on_gpu(Model(2))
    kept = []
"""


def test_a_slow_leak_is_announced_before_half_of_the_free_memory_is_gone(tmp_path):
    job = """
    def keep():
        kept.append(torch.empty(1 << 19, dtype=torch.uint8, device="cuda"))
    for step, x in enumerate(DataLoader(Samples(10**6), 8)):
        update(model, optimizer, x.cuda())
        keep()
        if step % 50 == 0:
            print("free", torch.cuda.mem_get_info()[0], file=sys.stderr)
    """
    recorded = record(tmp_path, script(tmp_path, LOOP + job), gpus=1, status=1, env={"SIMGPU_MEMORY_GIB": "1.5"})
    before, warning = recorded.result.stderr.split("gpuflow: GPU memory grows by 512 KiB a step")
    free = [int(figure) for figure in re.findall(r"free (\d+)", before)]
    assert free[-1] > free[0] / 2
    assert "job.py:" in warning.splitlines()[0]
    memory = recorded.report["memory"]
    assert (causes(memory["findings"]), functions(memory["findings"][0])[0]) == (["leak"], "keep")
    assert "kept" in [holder["variable"] for holder in memory["holders"]]
    assert "torch.OutOfMemoryError: CUDA out of memory" in warning


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise KeyError", 1)])
def test_an_error_that_the_script_catches_is_not_fatal(ending, status, tmp_path):
    job = f"""
    for x in DataLoader(Samples(160), 8):
        update(model, optimizer, x.cuda())
    try:
        torch.empty(99 << 30, device="cuda")
    except torch.OutOfMemoryError:
        {ending}
    """
    memory = record(tmp_path, script(tmp_path, LOOP + job), gpus=1, status=status).report["memory"]
    assert (memory["findings"], memory["oom"]["fatal"], memory["caught_ooms"]) == ([], False, 1)


def test_the_peak_is_split_and_the_users_counter_is_left_alone(tmp_path):
    job = """
    from torch import nn
    model = nn.Sequential(nn.Linear(4096, 4096, bias=False), *(nn.Sigmoid() for _ in range(20))).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for x in DataLoader(Samples(30, lambda _: torch.zeros(1024, 4096)), None):
        update(model, optimizer, x.cuda())
    print(torch.cuda.max_memory_allocated())
    """
    recorded = record(tmp_path, script(tmp_path, LOOP + job), gpus=1, options=["--memory-trace"])
    memory = recorded.report["memory"]
    assert memory["peak_allocated"] == pytest.approx(int(recorded.result.stdout), rel=1e-6)
    split = {name: round(size / MIB) for name, size in memory["split"].items()}
    assert split.pop("activations") > 20 * 16 - 64
    assert split == {"parameters": 64, "gradients": 64, "optimizer_state": 128, "batch": 16}
    assert memory["holders"][0]["stack"][0]["function"] in ("update", "<module>")
    assert memory["findings"] == []


@pytest.mark.parametrize("where", [variant("host"), "workers"])
def test_a_leak_in_ram(where, tmp_path):
    job = f"""
        import time, torch
        kept = []
        class Rows:
            def __len__(self): return 500
            def __getitem__(self, index):
                kept.append(bytearray(b"x") * (2 << 20))
                time.sleep(0.02)
                return index
        for batch in torch.utils.data.DataLoader(Rows(), num_workers={int(where == "workers")}):
            pass
    """
    memory = record(tmp_path, script(tmp_path, job)).report["memory"]
    assert (causes(memory["findings"]), memory["leaks"][0]["where"]) == (["leak"], where)
    assert memory["leaks"][0]["bytes_per_step"] == pytest.approx(2 * MIB, rel=0.4)


def test_a_host_allocation_that_fails(tmp_path):
    report = record(tmp_path, script(tmp_path, "import torch; torch.zeros(1 << 44)"), status=1).report
    assert causes(report["memory"]["findings"]) == ["host-ram"]


def test_a_worker_that_fills_shared_memory(tmp_path):
    if call("unshare", "-Urm", "true", cwd=tmp_path).returncode:
        pytest.skip("a small /dev/shm needs a mount namespace")
    job = (
        "import torch; kept = list(torch.utils.data.DataLoader([torch.ones(1 << 20)] * 99, 2, num_workers=1, "
        "timeout=20))"
    )
    script(tmp_path, job)
    shell = "mount -t tmpfs -o size=32m none /dev/shm; gpuflow run job.py; gpuflow report"
    report = call("unshare", "-Urm", "sh", "-c", shell, cwd=tmp_path).stdout
    assert "1. shared-memory" in report
    assert "/dev/shm holds 32.0 MiB" in report
