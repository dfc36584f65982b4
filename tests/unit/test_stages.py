"""Stages, comparisons of the whole job, hangs and endings, on synthetic runs."""

import json
import os
import shutil

import numpy as np
import pytest
from support import GPUFLOW, call
from synthetic import GIB, STARTUP, append_rows, tell, write_run

import gpuflow
from gpuflow.record import schema
from gpuflow.record.reader import dtype_of
from gpuflow.record.schema import Pause, Phase, StepKind
from gpuflow.record.writer import Writer


def writer_of(folder, rank=0):
    return Writer(str(folder), schema.PROCESSES, f"node0-{rank}")


def without_training(folder, rows, loader=1):
    file = folder / schema.PROCESSES / "node0-0" / schema.STEPS.file
    steps = np.fromfile(file, dtype_of(schema.STEPS))
    steps["kind"][rows], steps["loader"][rows] = StepKind.LOADER, loader
    steps.tofile(file)
    return folder


def test_every_second_belongs_to_a_stage_and_each_large_one_has_a_finding(tmp_path):
    saving = lambda rank, step: 1e-4 + 0.25 * (step == 150)  # noqa: E731
    folder = without_training(write_run(tmp_path, host=saving), slice(180, None))
    writer = writer_of(folder)
    writer.row(schema.PAUSES, STARTUP + 150.1 * 0.0102, 0.25, 0, Pause.SAVE)
    writer.flush()
    report = gpuflow.load_report(folder)
    stages = {stage.name: stage for stage in report.stages}
    expected = {"start-up": 3.01, "training": 1.83, "evaluation": 0.2, "checkpoints": 0.25, "after the last step": 1}
    assert {name: stage.seconds for name, stage in stages.items()} == pytest.approx(expected, abs=0.011)
    assert [stages[name].finding.cause for name in ("evaluation", "checkpoints")] == ["costly-stage", "checkpoint"]
    assert [finding.cause for finding in report.findings] == ["checkpoint"]
    assert report.findings[0].job.seconds == pytest.approx(report.run.seconds - 0.25, abs=0.02)


@pytest.mark.parametrize(
    "readings",  # step, phase, GiB held, GiB at the peak
    [
        pytest.param([(0, Phase.FORWARD, 1, 1), (1, Phase.FORWARD, 5, 5)], id="sanity check"),
        pytest.param([(5, Phase.END, 1, 1), (6, Phase.FORWARD, 5, 5)], id="evaluation during the warm-up"),
        pytest.param([(100, Phase.END, 1, 1), (101, Phase.END, 5, 5), (110, Phase.END, 1, 6)], id="unread steps"),
    ],
)
def test_a_peak_of_evaluation_is_not_laid_to_training(readings, tmp_path):
    folder = write_run(tmp_path, host=lambda rank, step: 1e-4 + 1.0 * (step == 10), machine={"mode": "trial"})
    without_training(folder, np.r_[:3, 6:9, 100:105])
    (folder / schema.PROCESSES / "node0-0" / schema.MEMORY.file).unlink()
    training = [(20, Phase.END, 1, 1), (20, Phase.FORWARD, 2, 2), (20, Phase.END, 0.5, 1)]
    step, phase, held, peak = np.array(sorted(readings + training, key=lambda reading: reading[0])).T
    writer = writer_of(folder)
    append_rows(
        writer, schema.MEMORY, time=STARTUP + step, step=step, phase=phase, allocated=held * GIB, peak=peak * GIB
    )
    writer.flush()
    peaks = {phase.phase: phase.peak for phase in gpuflow.load_report(folder).memory.phases}
    assert peaks == {"forward": 2 * GIB, "between steps": GIB, "evaluation": 5 * GIB}


def test_a_long_stage_before_training_decides_the_verdict(tmp_path):
    folder = write_run(tmp_path, data=lambda rank, step: 0.05 * (step < 150))
    report = gpuflow.load_report(without_training(folder, slice(150)))
    assert (report.verdict, report.steps, report.evaluation) == ("data-bound", 50, None)
    assert [(stage.name, stage.verdict) for stage in report.stages[1:3]] == [
        ("inference", "data-bound"),
        ("training", "compute-bound"),
    ]


@pytest.mark.parametrize(
    ("gaps", "verdict"), [([8], "data-bound"), ([7, 9], "data-bound"), (range(4, 12), "host-bound")]
)
def test_set_up_between_a_few_calls_before_training_is_start_up(tmp_path, gaps, verdict):
    folder = write_run(tmp_path, steps=40, data=0.02, host=lambda rank, step: 1e-4 + 2.0 * np.isin(step, gaps))
    assert gpuflow.load_report(without_training(folder, slice(12))).verdict == verdict


def test_compare_sees_evaluation_and_the_precision(tmp_path):
    model = {
        "name": "Net",
        "parameters": 1,
        "parameter_bytes": 4,
        "gradient_bytes": 4,
        "optimizer_bytes": 0,
        "device": "cuda",
    }
    before = tell(write_run(tmp_path / "a", steps=200), "model", **model, precision="bfloat16")
    after = tell(write_run(tmp_path / "b", steps=300), "model", **model, precision="float32")
    comparison = gpuflow.compare(before, without_training(after, slice(200, None)))
    assert (comparison.step.significant, comparison.slower_by(40)) == (False, True)
    assert comparison.samples_per_second == pytest.approx((32 / 0.0102, 32 / 0.0153), rel=0.01)
    assert comparison.settings == ["precision: bfloat16 to float32"]


def test_compare_takes_the_work_of_a_step_from_the_model_where_there_is_no_loader(tmp_path):
    def run(name, samples, compute):
        folder = write_run(tmp_path / name, compute=compute)
        tell(folder, "loader", id=0, site=0, type="generator", configurable=False)
        sizes = dict.fromkeys(("parameters", "parameter_bytes", "gradient_bytes", "optimizer_bytes"), 1)
        return tell(folder, "model", name="GPT", device="cuda", samples=samples, tokens=100 * samples, **sizes)

    comparison = gpuflow.compare(run("a", 8, 0.01), run("b", 16, 0.015))
    assert comparison.tokens_per_step == pytest.approx((800, 1600))
    assert comparison.speedup == pytest.approx(2 * 10.2 / 15.2, rel=0.01)


def test_a_hang_is_not_blamed_on_a_rank_that_was_never_recorded(tmp_path):
    folder = write_run(tmp_path, ranks=3, status=None)
    shutil.rmtree(folder / schema.PROCESSES / "node0-0")
    for rank in (1, 2):
        tell(folder, "stall", rank, step=200, backwards=201, seconds=30, site=0, time=40)
    hang = gpuflow.load_report(folder).hang
    assert hang.rank is None
    assert "1 rank of which there is no record" in hang.summary


@pytest.mark.parametrize(("ago", "state"), [(1, "running"), (60, "interrupted")])
def test_a_run_is_live_by_its_rows_and_not_by_the_times_of_its_files(tmp_path, ago, state, monkeypatch):
    folder = write_run(tmp_path, status=None)
    last_row = json.loads((folder / schema.MANIFEST).read_text())["started"] + STARTUP + 200 * 0.0102
    for file in folder.rglob("*"):
        os.utime(file, (last_row + 60 - ago,) * 2 if ago > 1 else (0, 0))
    monkeypatch.setattr("time.time", lambda: last_row + ago)
    assert gpuflow.load_report(folder).run.state == state


@pytest.mark.parametrize(
    ("message", "line"),
    [
        (
            "CUDA error: out of memory\nCUDA kernel errors might be reported later.\nCompile with X",
            "CUDA error: out of memory",
        ),
        (
            "Caught KeyError in worker 0.\nOriginal Traceback (most recent call last):\n  File\nKeyError: 3",
            "KeyError: 3",
        ),
        ("Too large. " + "word " * 100, "Too large."),
    ],
)
def test_a_crash_in_the_first_step_has_no_steps_and_a_whole_error_line(tmp_path, message, line):
    folder = without_training(write_run(tmp_path, steps=20, status=1), slice(None))
    tell(folder, "origin", loader=0, role="training")
    report = gpuflow.load_report(tell(folder, "crash", type="RuntimeError", message=message, site=0))
    assert (report.steps, report.verdict, report.run.error) == (0, "inconclusive", f"RuntimeError: {line}")


def test_the_list_says_how_many_runs_it_leaves_out(tmp_path):
    for name in "abc":
        write_run(tmp_path / name, steps=20)
    listed = call(GPUFLOW, "list", tmp_path, "--last", 2, cwd=tmp_path)
    assert (listed.stdout.count("compute-bound"), "the last 2 of 3 runs" in listed.stderr) == (2, True)


@pytest.mark.parametrize("command", ["report", "export", "whatif"])
def test_a_full_disk_under_the_output_gives_a_plain_error(tmp_path, command):
    result = call("sh", "-c", f'"$0" {command} "$1" > /dev/full', GPUFLOW, write_run(tmp_path / "run"), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (2, "gpuflow: Cannot write the output: No space left on device.\n")
