"""Every labelled workload gets its verdict, cause and line, and agrees with what the simulated GPU really did."""

import json
import subprocess
import sys

import pytest
import score
from support import ENV, GPUFLOW, WORKLOADS, answer, call, functions, on_gpus, variant
from truth import kernel_share

LABELS = {
    name: (WORKLOADS / file, label)
    for file in ("cases.py", "more_cases.py", "reported.py", "premises.py", "platforms.py")
    for name, label in json.loads(subprocess.check_output([sys.executable, WORKLOADS / file], env=ENV)).items()
}
# Another process's kernels, or none at all, leave nothing to compare.
NOT_COMPARABLE = (
    "busy_neighbour",
    "forgot_to_move_the_model",
    "teacher_on_another_gpu",
    "neighbour_in_another_container",
)
# The GPU waits a little in each step, which a busy core would stretch into a finding or a wrong share.
WAIT_FOR_THE_HOST = (
    "sync_inside_forward", "unseen_sync_inside_forward", "teacher_on_another_gpu", "evaluation_without_a_loader",
    "kernels_between_steps", "loading_hidden_behind_the_gpu", "waits_inside_the_copy", "at_its_normal_power_cap",
    "sampler_scans_the_dataset", "evaluation_that_keeps_the_gpu_waiting", "workers_slower_than_none",
)  # fmt: skip
VARIANTS = (
    "no_workers", "no_dataloader", "kernels_inside_the_fetch", "item_on_a_busy_gpu", "steps_of_varying_length",
    "waits_inside_the_copy", "ddp_oscillating_109m", "ddp_waits_in_forward", "pandas_rows",
    "thread_pool_in_each_worker",
)  # fmt: skip


def run_case(folder, name, *before):
    script, label = LABELS[name]
    wrapper = (*before, GPUFLOW, "run", "--no-dashboard", "-o", str(folder / "run"), "--")
    result = score.launch(script, name, label, wrapper=wrapper, truth=folder / "truth.json", env=ENV)
    assert bool(result.returncode) == bool(label.get("oom")), result.stderr[-2000:]
    return result, answer("report", folder / "run", cwd=folder), json.loads((folder / "truth.json").read_text())


def needs_every_core(label):
    busy = ("kernel-launch", "per-row-indexing", "batch-handover", "many-small-copies", "host-sync")
    return "cores" in label or "gpus" in label or label.get("cause") in busy


def marks_of(name):
    alone = needs_every_core(LABELS[name][1]) or name in WAIT_FOR_THE_HOST
    return [pytest.mark.alone] * alone + [pytest.mark.variant] * (name in VARIANTS)


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in LABELS])
def test_workload(name, tmp_path):
    label = LABELS[name][1]
    result, report, truth = run_case(tmp_path, name)
    assert score.misses(report, label, causes=True) == []
    assert not [warning for warning in report["warnings"] if "turned itself off" in warning]
    summary = result.stderr[result.stderr.rindex("\ngpuflow: ") :].strip().splitlines()
    assert len(summary) <= 24
    assert max(map(len, summary)) <= 80
    if "verdict" in label and "gpus" not in label and name not in NOT_COMPARABLE:
        launch_bound = label.get("cause") in ("kernel-launch", "anomaly-detection", "many-small-copies")
        expected = kernel_share(tmp_path / "run", truth)
        assert report["breakdown"]["compute"] == pytest.approx(expected, abs=0.15 if launch_bound else 0.1)
    if label.get("predict"):
        assert report["findings"][0]["predicted_speedup"] > 1.5
    if label.get("memory") == "leak":
        assert "GPU memory grows by 32.0 MiB a step, and will run out" in result.stderr


@pytest.mark.parametrize("name", [variant("busy_gpu"), "sync_inside_forward"])
def test_adds_no_sync_context_or_kernel(name, tmp_path):
    script, label = LABELS[name]
    score.launch(script, name, label, truth=tmp_path / "plain.json", env=ENV)
    plain = json.loads((tmp_path / "plain.json").read_text())["devices"][0]
    profiled = run_case(tmp_path, name)[2]["devices"][0]
    assert profiled["event_records"] > plain["event_records"]
    for counter in ("syncs", "contexts", "kernels", "pinned_bytes", "pageable_bytes"):
        assert profiled[counter] == plain[counter]


@pytest.mark.parametrize(
    ("name", "culprit"), [("costly_collate", "pad_batch"), variant("blocking_logger", "upload_metrics")]
)
def test_names_the_line_when_ptrace_is_refused(name, culprit, tmp_path):
    """The culprits run for much longer than the 5 ms that a sampler inside the job may wait for the GIL."""
    _, report, _ = run_case(tmp_path, name, sys.executable, str(WORKLOADS / "no_ptrace.py"))
    assert culprit in functions(report["findings"][0])[:2]
    assert report["run"]["stack_source"] == "in-process"
    assert any("sampled from inside the job" in warning for warning in report["warnings"])


@pytest.mark.alone
def test_the_simulator_behaves_as_cuda_is_documented_to(tmp_path):
    check = [*on_gpus(2), sys.executable, WORKLOADS.parent / "simgpu" / "selfcheck.py"]
    result = call(*check, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
