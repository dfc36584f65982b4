"""FLOPs as torch counts them, and tune's changes to how a model computes."""

import json
import signal

import pytest
from support import GPUFLOW, JOBS, TORCHRUN, answer, causes, record, script, start

FITS_A_LINE = """
    import sys, time, torch
    class Net(torch.nn.Linear):
        def forward(self, x):
            time.sleep(0.005 if torch.is_autocast_enabled("cpu") else 0.03)
            return super().forward(x + OFFSET) - OFFSET * self.weight.sum()
    torch.compile = None  # a script that cannot take that change
    torch.set_num_threads(1)  # on a busy machine, a pool's wait for its members would outlast the sleeps
    model, x = Net(8, 1), torch.randn(64, 8)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    while True:
        optimizer.zero_grad()
        loss = (model(x).float() - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
"""
TUNE = ("tune", "--yes", "--numerics", "--seconds", 0.5, "--rounds", 2)


@pytest.mark.parametrize("name", ["resnet", "vit", "gpt", "frozen", "mixed", "compiled"])
def test_flops_are_within_5_percent_of_torchs_counter(tmp_path, name):
    run = record(tmp_path, JOBS / "counted.py", name, gpus=1)
    assert run.report["efficiency"]["flops_per_step"] == pytest.approx(int(run.result.stdout.split()[-1]), rel=0.05)


def test_counting_recomputes_nothing_and_does_not_guess_at_a_recurrent_part(tmp_path):
    recomputed = record(tmp_path, JOBS / "counted.py", "recomputed")
    assert (recomputed.result.stdout.split()[0], bool(recomputed.report["efficiency"]["tflops"])) == ("60", True)
    assert record(tmp_path, JOBS / "counted.py", "recurrent").report["efficiency"]["flops_per_step"] is None


def test_ranks_that_split_a_layer_share_its_flops(tmp_path):
    report = record(tmp_path, *TORCHRUN, JOBS / "split_layers.py").report
    assert report["efficiency"]["flops_per_step"] == 3 * 2 * 32 * 64 * 256 / 2


def test_a_float32_gpt_on_a_hopper_card(tmp_path):
    card = {"SIMGPU_NAME": "NVIDIA H100 PCIe", "SIMGPU_CAPABILITY": "90", "SIMGPU_TFLOPS": "20"}
    report = record(tmp_path, JOBS / "networks.py", "gpt", 60, gpus=1, env=card).report
    efficiency, found = report["efficiency"], {one["cause"]: one for one in report["efficiency"]["findings"]}
    assert (report["verdict"], report["findings"], efficiency["peak_tflops"]) == ("compute-bound", [], 51)
    assert causes(efficiency["findings"])[0] == "full-precision"
    assert "cross_entropy" in found["full-precision"]["change_at"]["source"]
    assert "softmax" in found["eager-attention"]["change_at"]["source"]
    assert found["not-compiled"]["paste"] == "model.compile()"
    assert 0.2 < efficiency["mfu"] < 20 / 51
    assert (efficiency["sm_activity"] > 0.8, efficiency["tensor_core_activity"]) == (True, None)


def test_tune_keeps_a_change_that_trains_the_same_and_survives_one_that_fails(tmp_path):
    tuning = answer(*TUNE, script(tmp_path, FITS_A_LINE.replace("OFFSET", "0")), cwd=tmp_path)
    assert (tuning["settings"], tuning["paste"]) == (
        {"bfloat16": True},
        'with torch.autocast("cpu", dtype=torch.bfloat16):',
    )
    assert '+    with torch.autocast("cpu", dtype=torch.bfloat16):\n+        loss = ' in tuning["patch"]
    assert (tuning["speedup_range"][0] > 1, tuning["changes"][0]["alters_numerics"]) == (True, True)
    assert tuning["trials"][1]["loss"] == "same"
    assert ["NoneType" in one["reason"] for one in tuning["rejected"]] == [True]
    assert any("cannot prove" in note for note in tuning["notes"])
    assert tuning["efficiency"]["flops_per_step"] == 2 * 2 * 64 * 8


def test_tune_rejects_a_faster_change_whose_loss_diverges(tmp_path):
    tuning = answer(*TUNE, script(tmp_path, FITS_A_LINE.replace("OFFSET", "3000")), cwd=tmp_path)
    assert (tuning["settings"], tuning["rejected"][0]["settings"]) == ({}, {"bfloat16": True})
    assert "Its loss differed" in tuning["rejected"][0]["reason"]


@pytest.mark.variant
def test_ctrl_c_prints_the_best_so_far(tmp_path):
    tune = start(GPUFLOW, *TUNE, "--json", script(tmp_path, FITS_A_LINE.replace("OFFSET", "0")), cwd=tmp_path)
    while "bfloat16, compile" not in (line := tune.stderr.readline()):
        assert line
    tune.send_signal(signal.SIGINT)
    tuning = json.loads(tune.communicate()[0])
    assert "autocast" in tuning["patch"]
    assert (tune.returncode, tuning["interrupted"], tuning["settings"]) == (130, True, {"bfloat16": True})


def test_a_trial_times_a_host_that_runs_ahead_by_the_devices_clock(tmp_path):
    job = """
        import torch
        from harness import Model, on_gpu, update
        (model, optimizer), x = on_gpu(Model(50)), torch.zeros(8, 8, device="cuda")
        while True:
            update(model, optimizer, x)
    """
    tuning = answer(*TUNE[:3], "--seconds", 4, "--budget", 1, script(tmp_path, job), cwd=tmp_path, gpus=1)
    assert (tuning["trials"][0]["verdict"], tuning["trials"][0]["step_ms"]) == (
        "compute-bound",
        pytest.approx(50, rel=0.04),
    )
    assert any("--budget" in note for note in tuning["notes"])


def test_advice_names_no_part_of_the_model_and_nothing_that_would_fail(tmp_path):
    job = """
        import torch
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.attention, self.head = torch.nn.MultiheadAttention(1024, 16), torch.nn.Linear(1024, 8)
            def forward(self, x):
                return self.head(self.attention(x, x, x)[0]).softmax(-1)
        model, x = Net().cuda(), torch.zeros(1024, 8, 1024, device="cuda")
        optimizer = torch.optim.Adam(model.head.parameters(), foreach=True)
        for _ in range(25):
            model(x).sum().backward()
            optimizer.step()
    """
    run = record(tmp_path, script(tmp_path, job), gpus=1)
    pastes = {finding["cause"]: finding["paste"] for finding in run.report["efficiency"]["findings"]}
    assert (pastes["not-compiled"], pastes["eager-attention"]) == ("model.compile()", "need_weights=False")
    assert '"fused":null' in next(run.folder.glob("processes/*/events.jsonl")).read_text()


@pytest.mark.parametrize(("kind", "passes"), [("averaged", 0), ("teaching", 1)])
def test_a_copy_inside_the_model_is_not_counted_unless_it_runs(kind, passes, tmp_path):
    report = record(tmp_path, JOBS / "with_a_copy.py", kind, gpus=1).report
    assert report["model"]["parameters"] == 9 * 16 + 17 * 2
    assert report["efficiency"]["flops_per_step"] == 2 * 4 * 16 * ((2 + passes) * 8 + (3 + passes) * 2)


def test_autocast_goes_around_the_pass_that_trains_and_not_one_that_samples(tmp_path):
    run = record(tmp_path, JOBS / "sampling_first.py", gpus=1)
    finding = next(one for one in run.report["efficiency"]["findings"] if one["cause"] == "full-precision")
    assert finding["change_at"]["source"].startswith("loss = ")
