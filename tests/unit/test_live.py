"""The frames of `top`, the settled verdict, the figures for trackers, and what a run costs."""

import itertools
import json
import re

import numpy as np
import pytest
import recordings
from growing import Growing
from support import TESTS, answer, gpuflow
from synthetic import GIB, STARTUP, write_run
from synthetic_attached import STARVED, write_attached

from gpuflow import units
from gpuflow.advice.advise import advise
from gpuflow.cli.main import app
from gpuflow.live.frame import ASCII, Screen, frame_of
from gpuflow.live.reporter import Settling, Stretches
from gpuflow.live.snapshots import Latest, Snapshot
from gpuflow.record import environment, schema
from gpuflow.report import phrases
from gpuflow.report.summary import summary_lines

ESCAPES = "\x1b]0;title\x07\x1b[2J[bold]名前\n"


def frame(run, width=80, height=24, **options):
    return [line.plain for line in frame_of(Latest(snapshot=Snapshot(advise(run))), Screen(width, height, **options))]


def test_a_frame_of_80_by_24_has_every_section_and_the_dashboards_figures(tmp_path):
    run = write_run(tmp_path / "run", 2, data=lambda rank, steps: 0.03 * rank + 0 * steps)
    lines, report = frame(run, footer="Press q"), advise(run).report
    text = " ".join(" ".join(lines).split())
    wanted = [report.headline, "GPU 0", "GPU 1", report.findings[0].paste, "wait for rank 1", "train.py:", "Press q"]
    wanted += [f"{value} {name}" for name, value in phrases.key_figures(report).items()]
    assert len(lines) <= 24 and [one for one in wanted if one not in text] == []


@pytest.mark.parametrize("kind", ["ranks", "cpu", "attached", "trace", "empty"])
def test_a_frame_fits_any_terminal_and_names_from_the_job_stay_text(kind, tmp_path):
    hostile = {"host": 0.02, "host_function": ESCAPES}
    run = {
        "ranks": lambda: write_run(tmp_path / "run", 16, **hostile),
        "cpu": lambda: write_run(tmp_path / "run", cpu_threads=1, **hostile),
        "attached": lambda: write_attached(tmp_path / "run", STARVED),
        "trace": lambda: TESTS / "runs" / "format-1-trace",
        "empty": lambda: write_run(tmp_path / "run", steps=2),
    }[kind]()
    latest = Latest(snapshot=Snapshot(advise(run)), problem=ESCAPES)
    for width, height in itertools.product((1, 9, 30, 80, 200), (1, 3, 10, 24, 70)):
        lines = frame_of(latest, Screen(width, height))
        assert 0 < len(lines) <= height and max(line.cell_len for line in lines) <= width
        assert all(line.plain == units.printable(line.plain) for line in lines)
    assert ("]0;title" in "".join(frame(run))) == (kind in ("ranks", "cpu"))
    assert latest.snapshot.report.verdict.upper() in frame_of(latest, Screen(30, 1))[0].plain


def test_without_colour_or_unicode_the_classes_and_the_charts_still_show(tmp_path):
    lines = frame(write_run(tmp_path / "run", data=0.02), glyphs=ASCII, has_colour=False)
    assert "".join(lines).isascii() and re.search("d{20,}t?#{8,}", lines[2])


def test_an_edit_is_never_shown_without_its_notes_or_a_word_of_them(tmp_path):
    run = write_attached(tmp_path / "run", STARVED)
    for height in range(1, 40):
        text = " ".join(frame(run, height=height))
        assert "num_workers" not in text or "read its notes" in text or "could not see all" in text


def test_a_leak_and_a_hang_are_shown_beside_the_verdict(tmp_path):
    run = write_run(tmp_path / "run", steps=3000, data=0.02, allocated=lambda step: GIB + step * 2**20, status=None)
    growing, process = Growing(run, 20), next((run / schema.PROCESSES).iterdir())
    stall = {"event": "stall", "time": growing.now, "step": 9, "backwards": 9, "seconds": 10, "site": 0}
    with open(process / schema.EVENTS, "a") as events:
        events.write(json.dumps(stall) + "\n")
    text = "\n".join(frame(run))
    assert "\nHang     No step has ended" in text and "[leak]" in text and "live" in text and "HANGING" in text


def test_the_verdict_has_settled_once_two_looks_agree(tmp_path):
    run = write_run(tmp_path / "run", steps=3000, data=lambda rank, steps: 0.04 * (steps > 1000), status=None)
    growing, settling, said = Growing(run, 102), Settling(run), []
    for seconds in (0, 30, 30):
        growing.grow(seconds)
        growing.set_clock()
        said.append(settling.line())
    assert said[:2] == [None, None] and re.fullmatch(r"DATA-BOUND so far\. The GPU waits \d+% .*gpuflow top.*", said[2])


def test_a_trackers_figures_are_for_the_steps_since_the_last_ones(tmp_path):
    run = write_run(tmp_path / "run", steps=3000, data=lambda rank, steps: 0.04 * (steps > 1000), status=None)
    growing, stretches = Growing(run, 99.4), Stretches(run)
    first = stretches.figures(2)
    assert stretches.figures(2) is None
    growing.grow(60)
    second = stretches.figures(2)
    assert [one["verdict"] for one in (first, second)] == ["compute-bound", "data-bound"]
    assert [one["values"]["gpuflow/step_ms"] for one in (first, second)] == pytest.approx([10.2, 50.2], rel=0.03)
    assert second["step"] == pytest.approx(1000 + (growing.now - 1 - STARTUP - 10.2) / 0.0502, abs=25)
    assert second["values"]["gpuflow/memory/allocated"] == GIB and "gpuflow/findings" not in second["values"]


def test_the_cost_is_the_time_in_which_the_gpus_did_not_compute(tmp_path):
    run = write_run(tmp_path / "run", 4, 2000, data=0.03, compute=0.01, host=0, transfer=0)
    report = answer("report", run, "--gpu-price", "2.5", cwd=tmp_path)
    cost, seconds = report["cost"], report["run"]["seconds"]
    lost = 4 * (seconds - 2000 * 0.01) / 3600
    expected = {
        "gpus": 4,
        "gpu_hours": 4 * seconds / 3600,
        "lost_gpu_hours": lost,
        "lost_gpu_hours_a_day": 4 * 24 * 0.75,
    }
    expected |= {
        "energy_kwh": 4 * 250 * seconds / 3.6e6,
        "price": 2.5,
        "lost_money": 2.5 * lost,
        "lost_money_a_day": 180,
    }
    assert cost == pytest.approx(expected, rel=0.005)
    plain = advise(run).report
    assert plain.cost.lost_money is None and any(line.startswith("Cost") for line, _ in summary_lines(plain))
    assert "a day of the same steps would lose" in " ".join(
        gpuflow("report", run, cwd=tmp_path, env={"GPUFLOW_GPU_PRICE": "2"}).stdout.split()
    )


def test_what_is_not_known_to_be_lost_has_no_price(tmp_path):
    assert advise(write_run(tmp_path / "cpu", cpu_threads=1)).report.cost is None
    brief = advise(write_run(tmp_path / "brief", steps=3)).report.cost
    assert brief.gpu_hours > 0 and brief.lost_gpu_hours is None
    trace = advise(TESTS / "runs" / "format-1-trace").report
    assert trace.cost.energy_kwh is None
    assert trace.cost.lost_gpu_hours / trace.cost.gpu_hours == pytest.approx(1 - trace.breakdown.compute)


def test_a_gpu_that_was_given_and_never_used_is_lost_all_day(tmp_path):
    recordings.unpack("given_three_gpus_and_uses_one", tmp_path)
    cost = advise(tmp_path / "run").report.cost
    assert cost.gpus == 3 and 48 < cost.lost_gpu_hours_a_day < 48 + 24 * 0.15


def test_the_exports_have_tokens_mfu_and_every_finding(tmp_path):
    recordings.unpack("padded_to_the_model_limit", tmp_path)
    report = advise(tmp_path / "run").report
    flat, metrics = (gpuflow("export", "run", "-f", kind, cwd=tmp_path).stdout for kind in ("flat", "prometheus"))
    flat = json.loads(flat)
    assert not report.findings and flat["gpuflow/findings"] == len(report.efficiency.findings) > 0
    assert (flat["gpuflow/tokens_per_second"], flat["gpuflow/mfu"]) == (report.tokens_per_second, report.efficiency.mfu)
    for name, value in (("tokens_per_second", report.tokens_per_second), ("mfu_ratio", report.efficiency.mfu)):
        assert float(re.search(rf"^gpuflow_{name} (.*)", metrics, re.M)[1]) == pytest.approx(value)


@pytest.mark.parametrize(
    ("value", "text"), [(4.6e-8, "0.000000046"), (0.5, "0.5"), (12.34, "12.3"), (1200, "1,200"), (0, "0"), (100, "100")]
)
def test_a_number_has_no_exponent(value, text):
    assert units.number(np.float64(value)) == text


def test_every_option_of_run_has_a_variable_that_no_launcher_sets_for_its_job():
    options = [one for one in app.commands["run"].params if one.name != "command"]
    names = {one.envvar for one in options}
    assert len(names) == len(options) and {"GPUFLOW_LOG_TO", "GPUFLOW_NO_DASHBOARD", "GPUFLOW_SET"} <= names
    assert not names & {value for value in vars(environment).values() if isinstance(value, str)}
