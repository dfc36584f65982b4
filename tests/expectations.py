"""What the report of each workload and loop must say, whether it was recorded just now or is stored."""

import json

import pytest
import score
from msgspec import to_builtins
from recordings import LOOPS, labels
from support import causes, functions
from truth import kernel_share

from gpuflow.advice.advise import advise
from gpuflow.report.summary import summary_lines

POINTS = 0.05  # by which compute may differ from what the simulated GPU really did
STEPS_OF_A_LOOP = 24
ONE_SLOW_RANK = ("spawn", "fsdp", "fsdp2")


def report_in(folder):
    report = advise(folder / "run").report
    summary = [line for line, _ in summary_lines(report)]
    assert len(summary) <= 24 and max(map(len, summary)) <= 80
    assert not [warning for warning in report.warnings if "turned itself off" in warning]
    return json.loads(json.dumps(to_builtins(report)))


def truth_in(folder):
    return json.loads((folder / "truth.json").read_text())


def check_each_card(report, folder):
    """Its seconds are the whole run, and it computes for as long as it really did."""
    for device in (device for device in report["devices"] if device["time"]):
        time = device["time"]
        assert sum(time.values()) == pytest.approx(report["run"]["seconds"], rel=0.01)
        if steps := time["computing"] + time["waiting_for_others"] + time["stalled"]:
            really = kernel_share(folder / "run", truth_in(folder), device["index"])
            assert time["computing"] / steps == pytest.approx(really, abs=POINTS)


def check_workload(name, folder):
    label, report = labels()[name][1], report_in(folder)
    assert score.misses(report, label, causes=True) == []
    # Another process's kernels, or none at all, leave nothing to compare.
    if "verdict" in label and report["gpu_used"] and "neighbour_gib" not in label:
        check_each_card(report, folder)
        if not {"gpus", "devices"} & set(label):
            really = kernel_share(folder / "run", truth_in(folder))
            assert report["breakdown"]["compute"] == pytest.approx(really, abs=POINTS)
    if label.get("predict"):
        assert report["findings"][0]["predicted_speedup"] > 1.5
    return report


def check_steps_of_loop(shape, folder):
    report = report_in(folder)
    assert [rank["steps"] for rank in report["ranks"]] == [STEPS_OF_A_LOOP] * (2 if LOOPS[shape] else 1)
    if shape == "validation":
        assert report["evaluation"]["steps"] == 20
    return report


def check_loop(shape, state, folder):
    report = check_steps_of_loop(shape, folder)
    if state == "healthy":
        assert (report["verdict"], report["straggler_rank"]) == ("compute-bound", None)
        return
    assert report["verdict"] == ("host-bound" if shape == "inference_without_loader" else "data-bound")
    assert report["straggler_rank"] == (1 if shape in ONE_SLOW_RANK else None)
    assert functions(report["findings"][0])[0] == "__getitem__"
    if shape in ("endless", "timm_multi_epoch"):
        assert all("persistent_workers" not in finding["settings"] for finding in report["findings"])
    if shape == "accelerate":
        assert "DataLoader(" in report["findings"][0]["change_at"]["source"]
    if shape == "validation":
        assert (report["training"]["verdict"], report["evaluation"]["verdict"]) == ("compute-bound", "data-bound")
        assert report["loaders"][report["findings"][0]["loader"]]["role"] == "evaluation"


def check_one_process_on_two_gpus(shape, folder):
    report = report_in(folder)
    assert report["verdict"] == "compute-bound"
    assert causes(report["findings"]) == ["idle-gpu"] * (shape != "data_parallel")
    check_each_card(report, folder)
