"""A range of a run, and a large run read piece by piece, give what reading the whole run gives."""

import json
import shutil

import numpy as np
import pytest
from growing import Growing
from support import TESTS
from synthetic import GIB, STARTUP, write_run

from gpuflow.advice.advise import advise
from gpuflow.analysis.evidence import Evidence
from gpuflow.analysis.over_time import choosing, ledger
from gpuflow.analysis.over_time.ledger import folded
from gpuflow.analysis.over_time.readings import readings_of
from gpuflow.analysis.rows.track import EVALUATION, MAIN
from gpuflow.live import reading
from gpuflow.live.reading import Reader
from gpuflow.live.snapshots import Snapshot
from gpuflow.record import events, schema
from gpuflow.record.reader import Run, Source, dtype_of
from gpuflow.record.writer import Writer
from gpuflow.report.phrases import device_line


def during(first, last, seconds, at_rank=0):
    return lambda rank, steps: np.where((rank == at_rank) & (steps >= first) & (steps < last), seconds, 1e-5)


def steps_window(snapshot, first, last):
    ends = snapshot.analysis.evidence.overall.cohort[0].end
    return float(ends[first - 1]) + 1e-4, float(ends[last - 1]) + 1e-4


def latest(reader):
    return [*reader.snapshots()][-1]


def evaluate_in(run, rows):
    for file in run.glob(f"{schema.PROCESSES}/*/{schema.STEPS.file}"):
        steps = np.fromfile(file, dtype_of(schema.STEPS))
        steps["kind"][rows] = schema.StepKind.LOADER
        steps.tofile(file)
    return run


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(reading, "ROWS_OF_A_LIVE_RUN", 0)
    monkeypatch.setattr(reading, "ROWS_OF_AN_ENDED_RUN", 0)
    monkeypatch.setattr(ledger, "ROWS_OF_A_PROCESS", 1500)
    monkeypatch.setattr(ledger, "MOST_SPANS", 256)


@pytest.mark.parametrize("skew", [0, 30])
def test_the_verdict_the_straggler_and_the_fix_follow_the_range(tmp_path, skew):
    costs = {"data": during(1000, 2000, 0.02, at_rank=8), "host": during(2000, 3000, 0.01, at_rank=1)}
    snapshot = Snapshot(advise(write_run(tmp_path / "run", 9, 3000, clock_skew=skew, **costs)))
    calm, starved, held = (snapshot.within(steps_window(snapshot, at, at + 500)).report for at in (300, 1300, 2300))
    assert (calm.verdict, calm.straggler_rank, calm.findings, calm.steps) == ("compute-bound", None, [], 500)
    assert (starved.verdict, starved.straggler_rank, starved.findings[0].cause) == ("data-bound", 8, "too-few-workers")
    assert starved.breakdown.data == pytest.approx(2 / 3, abs=0.01)
    assert starved.findings[0].predicted_speedup == pytest.approx(3, rel=0.1)
    assert (starved.loaders[0].wait_ms, starved.loaders[0].batches) == (pytest.approx(20, rel=0.01), 500)
    assert starved.ranks[8].others_wait_for_it > 0.6 and starved.ranks[1].others_wait_for_it < 0.01
    assert (held.verdict, held.straggler_rank, held.findings[0].stack[0].function) == ("host-bound", 1, "log_metrics")


def test_a_range_of_a_few_steps_or_none_gets_no_verdict(tmp_path):
    snapshot = Snapshot(advise(write_run(tmp_path / "run", steps=600, data=0.02)))
    assert snapshot.within(steps_window(snapshot, 400, 402)).report.reason.startswith("Only 2 steps end in this range")
    for window in ((0.0, 1.0), (500.0, 600.0), (-20.0, -10.0)):
        assert snapshot.within(window).report.reason.startswith("No step ends in this range")


def test_a_range_inside_an_evaluation_is_evaluation(tmp_path):
    snapshot = Snapshot(advise(evaluate_in(write_run(tmp_path / "run", steps=3000, data=0.02), slice(1000, 2000))))
    report = snapshot.within(steps_window(snapshot, 1500, 1800)).report
    assert (report.steps, report.evaluation.steps, report.verdict) == (0, 300, "data-bound")
    assert report.loaders[0].role == "evaluation"


def test_memory_follows_the_range(tmp_path):
    run = write_run(tmp_path / "run", steps=2000, allocated=lambda step: GIB + GIB * (step > 1000))
    snapshot = Snapshot(advise(run))
    held = [snapshot.within(steps_window(snapshot, at, at + 300)).report.memory.allocated for at in (300, 1500)]
    assert held == [GIB, 2 * GIB]


@pytest.mark.parametrize("name", sorted(path.name for path in (TESTS / "runs").iterdir()))
def test_a_range_around_a_recorded_run_gives_its_verdict_and_every_other_range_a_report(name):
    snapshot = Snapshot(advise(TESTS / "runs" / name))
    start, end = snapshot.timeline.extent
    around = snapshot.within((start - 100, end + 100)).report
    assert around.verdict == snapshot.report.verdict
    assert [one.cause for one in around.findings] == [one.cause for one in snapshot.report.findings]
    edges = np.linspace(start, end, 4).tolist()
    steps = sum(snapshot.within(window).report.training.steps for window in zip(edges, [*edges[1:-1], end + 1]))
    assert steps == snapshot.report.training.steps


@pytest.mark.parametrize(("ranks", "skew"), [(1, 0), (3, 0), (24, 30)])
def test_a_run_read_piece_by_piece_has_the_figures_of_the_whole(tmp_path, everything_is_large, ranks, skew):
    def data(rank, steps):
        return np.random.default_rng(rank).exponential(0.008 if rank == ranks - 1 else 0.0005, len(steps))

    leak = {"allocated": lambda step: GIB + step * 5e5}
    run = write_run(tmp_path / "run", ranks, 5000, data=data, clock_skew=skew, **leak)
    whole = advise(evaluate_in(run, np.arange(5000) % 100 >= 90)).report
    snapshot = latest(Reader(run))
    report = snapshot.report
    assert len(snapshot.analysis.evidence.overall.cohort[0].end) < 400
    assert (report.verdict, report.steps, report.straggler_rank) == (whole.verdict, 4500, whole.straggler_rank)
    assert report.breakdown.shares() == pytest.approx(whole.breakdown.shares(), abs=0.01)
    assert report.samples_per_second == pytest.approx(whole.samples_per_second, rel=0.005)
    assert [one.share for one in report.stages] == pytest.approx([one.share for one in whole.stages], abs=0.01)
    waits = [[rank.others_wait_for_it or 0 for rank in one.ranks] for one in (report, whole)]
    assert waits[0] == pytest.approx(waits[1], abs=0.01)
    assert report.findings[0].cause == whole.findings[0].cause
    assert device_line(report) == device_line(whole) == f"{ranks} x " * (ranks > 1) + "Test GPU"
    assert report.memory.leaks[0].bytes_per_step == pytest.approx(5e5, rel=0.02)


def test_an_update_of_a_large_run_reads_no_more_when_the_run_is_longer(tmp_path, monkeypatch):
    read, stored = [], Source.stored
    monkeypatch.setattr(Source, "stored", lambda *args: read.append((rows := stored(*args)).nbytes) or rows)

    def bytes_of_an_update(steps):
        growing = Growing(write_run(tmp_path / str(steps), 2, steps, data=0.02, status=None), 100)
        reader = Reader(growing.folder)
        before = latest(reader).report.steps
        read.clear()
        growing.grow(30.2)
        assert latest(reader).report.steps == pytest.approx(before + 1000, abs=1)
        cost = sum(read)
        growing.finish()
        assert latest(reader).report.steps == steps and not list(reader.snapshots())
        return cost

    assert bytes_of_an_update(400_000) < 2 * bytes_of_an_update(100_000)


def test_a_range_that_has_passed_is_kept_across_updates_and_a_recent_one_is_not(tmp_path, everything_is_large):
    growing = Growing(write_run(tmp_path / "run", 2, 8000, data=0.02, status=None), 100)
    reader = Reader(growing.folder)
    before = latest(reader)
    passed, recent = (10.0, 11.0), (growing.now - 5, growing.now + 5)
    close_up, report = before.close_up(passed), before.within(passed).report
    steps = before.within(recent).report.steps
    growing.grow(2)
    after = latest(reader)
    assert after.close_up(passed) is close_up and after.within(passed).report.loaders is report.loaders
    assert after.within(passed).report.run == after.report.run != report.run
    assert after.within(recent).report.steps == pytest.approx(steps + 66, abs=2)
    growing.finish(status=1)
    assert latest(reader).within(passed).report.loaders is not report.loaders


def test_one_slow_step_of_a_folded_run_can_be_zoomed_to(tmp_path, everything_is_large):
    snapshot = latest(Reader(write_run(tmp_path / "run", 24, 5000, data=during(3210, 3211, 0.5, at_rank=20))))
    window = snapshot.timeline.extent
    assert np.nanmax(snapshot.timeline.steps(window).longest) == pytest.approx(0.51, abs=0.01)
    close_up = snapshot.close_up(window := snapshot.timeline.around_slowest(window))
    spans = close_up.lanes.spans(close_up.lanes.rows_in(window))
    assert (close_up.lanes.track.rank, max(spans, key=lambda span: span.seconds).step) == (20, 3210)


def test_folding_keeps_totals_and_order_where_roles_take_turns(tmp_path):
    run = evaluate_in(write_run(tmp_path / "run", steps=2000, data=0.01), np.arange(2000) % 5 == 4)
    track = advise(run).evidence.track
    small = folded(folded(track, 1.0), 4.0)
    assert len(small.end) < 30 and (np.diff(small.end) > 0).all() and small.end[-1] == pytest.approx(track.end[-1])
    assert small.steady_span == pytest.approx(track.steady_span)
    for role in (MAIN, EVALUATION):
        assert small.totals(small.role == role) == pytest.approx(track.totals(track.role == role), rel=1e-4)


def test_a_run_that_is_damaged_and_then_restored_is_read_again(tmp_path, everything_is_large):
    reader = Reader(run := write_run(tmp_path / "run", steps=3000))
    shutil.copytree(run, tmp_path / "copy")
    assert latest(reader).report.steps == 3000
    steps = next(run.glob(f"{schema.PROCESSES}/*/{schema.STEPS.file}"))
    steps.write_bytes(steps.read_bytes()[: 1000 * schema.STEPS.width])
    damaged = latest(reader).report
    assert damaged.steps == 1000 and any("is damaged" in warning for warning in damaged.warnings)
    shutil.copytree(tmp_path / "copy", run, dirs_exist_ok=True)
    restored = latest(reader).report
    assert restored.steps == 3000 and not any("is damaged" in warning for warning in restored.warnings)


def test_the_clock_of_a_hang_runs_on_between_its_records(tmp_path):
    growing = Growing(run := write_run(tmp_path / "run", steps=10_000, status=None), 60)
    process = next((run / schema.PROCESSES).iterdir())
    stall = {"event": "stall", "time": growing.now + 10, "step": 9, "backwards": 9, "seconds": 10, "site": 0}
    growing.stop(process)
    with open(process / schema.EVENTS, "a") as events:
        events.write(json.dumps(stall) + "\n")
    growing.grow(17)
    assert advise(run).report.hang.seconds == pytest.approx(17, abs=1)


def test_a_live_run_keeps_its_causes_only_while_its_shares_stay_the_same(tmp_path):
    def data(rank, steps):
        return np.where(steps < 2100, 0.01, 0.2)

    growing = Growing(write_run(tmp_path / "run", steps=2200, data=data, status=None), 23)
    reader = Reader(growing.folder)
    first = latest(reader)
    growing.grow(1)
    second = latest(reader)
    assert second.report.steps > first.report.steps and second.analysis.diagnoses is first.analysis.diagnoses
    growing.grow(8)
    assert latest(reader).report.findings[0].ceiling > 1.1 * first.report.findings[0].ceiling


def test_a_large_run_that_mostly_evaluates_keeps_its_verdict(tmp_path, everything_is_large, monkeypatch):
    monkeypatch.setattr(choosing, "MOST_ROWS_OF_A_PROCESS", 500)
    report = latest(Reader(evaluate_in(write_run(tmp_path / "run", steps=5000, data=0.02), slice(300, None)))).report
    assert (report.verdict, report.steps) == ("data-bound", 300)


def test_a_wide_job_is_judged_on_all_of_its_ranks_from_its_first_seconds(tmp_path):
    growing = Growing(write_run(tmp_path / "run", 24, 400, data=during(0, 400, 0.02, at_rank=20), status=None), 10)
    report = latest(Reader(growing.folder)).report
    assert (report.verdict, report.straggler_rank, len(report.ranks)) == ("data-bound", 20, 24)


def test_a_range_of_a_trace_keeps_the_shares_of_its_kernels():
    snapshot = Snapshot(advise(TESTS / "runs" / "format-1-trace"))
    start, end = snapshot.timeline.extent
    assert snapshot.within(((start + end) / 2, end)).report.trace.kernels == snapshot.report.trace.kernels


def test_the_stages_of_a_folded_run_hold_its_checkpoints(tmp_path, everything_is_large):
    run = write_run(tmp_path / "run", steps=5000, host=lambda rank, step: 1e-4 + 2.0 * (step % 1000 == 500))
    writer = Writer(str(run), schema.PROCESSES, "node0-0")
    for number in range(5):
        writer.row(schema.PAUSES, STARTUP + 5.101 + 12.2 * number, 2.0, 0, schema.Pause.SAVE)
    writer.flush()
    for report in (advise(run).report, latest(Reader(run)).report):
        assert {one.name: one.seconds for one in report.stages}["checkpoints"] == pytest.approx(10, abs=0.01)


def test_the_charts_of_a_requeued_job_have_every_attempt_on_a_host(tmp_path):
    write_run(tmp_path)
    node = Writer(str(tmp_path), schema.NODES, "node0-again")
    first = Run(tmp_path).nodes[0].last(events.Node)
    node.event("node", time=500, host="node0", wall_offset=first.wall_offset, cores=64, machine_cores=64, ram=first.ram)
    node.event("device", time=500, index=0, uuid="GPU-00000000")
    for second in (501, 502):
        node.row(schema.HOST, second, 0.5, 1 << 30, 0, 0, 0, 0)
        node.row(schema.UTILISATION, second, 70, 0)
    node.flush()
    evidence = Evidence(Run(tmp_path))
    readings = readings_of(evidence.run, evidence.gpus, evidence.tracks)
    for key in (("utilisation", "GPU 0"), ("cpu", "node0"), ("ram", "node0")):
        assert readings[key][0][0] < 100 < 500 < readings[key][0][-1], key
