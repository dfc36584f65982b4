"""The analysis, on synthetic runs whose answers are known."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import GIB, edited, write_run

from gpuflow.advice.advise import advise
from gpuflow.advice.questions import compare, what_if
from gpuflow.analysis.thresholds import TAKING_TURNS
from gpuflow.errors import GpuflowError
from gpuflow.growth import GrowthWatch
from gpuflow.record.schema import MARKS, NO_LOADER, NODES, STEPS, MarkFlag, Phase
from gpuflow.record.writer import Writer

MIB = 1 << 20


def report_of(folder, **costs):
    return advise(write_run(folder, **costs)).report


@pytest.mark.parametrize(
    ("costs", "verdict", "share"),
    [
        ({}, "compute", 0.98),
        ({"data": 0.0014}, "compute", 0.86),
        ({"data": 0.0018}, "data", 0.15),
        ({"data": 0.03}, "data", 0.75),
        ({"transfer": 0.02}, "transfer", 0.66),
        ({"host": 0.005, "data": 0.002}, "host", 0.29),
        ({"ranks": 2, "communication": 0.02}, "communication", 0.66),
    ],
)
def test_verdict_and_share(costs, verdict, share, tmp_path):
    report = report_of(tmp_path, **costs)
    assert report.verdict == f"{verdict}-bound"
    assert report.breakdown.shares()[verdict] == pytest.approx(share, abs=0.01)
    assert report.step_classes[report.verdict] == 199
    assert report.straggler_rank is None


def test_a_healthy_run_has_no_finding_and_says_so(tmp_path):
    report = report_of(tmp_path)
    assert (report.findings, report.memory.findings, report.patterns) == ([], [], [])
    assert "Nothing is holding it up" in report.headline
    assert (report.model.too_small, report.model.parameters) == (False, 10**7)


def test_a_model_that_copies_longer_than_it_computes_is_too_small(tmp_path):
    assert report_of(tmp_path, transfer=0.02).model.answer.startswith("Yes")


def test_too_few_steps_are_inconclusive(tmp_path):
    report = report_of(tmp_path, steps=4, data=0.1, detail_every=1)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "Only 3 steps" in report.reason


def test_nvml_that_disagrees_withholds_the_verdict(tmp_path):
    report = report_of(tmp_path, steps=1000, utilisation=0.3)
    assert report.verdict == "inconclusive"
    assert "disagree" in report.reason


def test_kernels_that_only_nvml_saw_count_as_compute(tmp_path):
    assert report_of(tmp_path, steps=500, host=0.02, utilisation=0.97).verdict == "compute-bound"


@pytest.mark.parametrize(("flags", "compute"), [(MarkFlag.READ, 0.33), (0, 0.98)])
def test_a_late_return_from_a_read_is_idle_time_but_another_sync_may_wait_for_other_streams(flags, compute, tmp_path):
    write_run(tmp_path, compute=0.03, utilisation=0.34 if flags else 1)
    with edited(tmp_path, MARKS) as marks:
        marks["lag"] = np.minimum(marks["lag"], 0.01)
        marks["flags"][marks["phase"] == Phase.SYNC] = flags
    assert advise(tmp_path).report.breakdown.compute == pytest.approx(compute, abs=0.02)


def test_a_wait_on_a_queue_is_data_although_the_detailed_steps_were_held_up_elsewhere(tmp_path):
    write_run(tmp_path, host=0.02, host_calls=[("/usr/lib/python3.11/queue.py", 171, "get")])
    with edited(tmp_path, STEPS) as steps:
        steps["loader"] = NO_LOADER
    with edited(tmp_path, MARKS) as marks:
        marks["phase"][(marks["phase"] == Phase.BETWEEN) & (marks["step"] % 3 > 0)] = Phase.BACKWARD
    report = advise(tmp_path).report
    assert (report.verdict, report.breakdown.data) == ("data-bound", pytest.approx(0.66, abs=0.02))


def test_a_rare_stall_counts_although_no_detailed_step_saw_it(tmp_path):
    report = report_of(tmp_path, steps=3000, detail_every=64, host=lambda rank, step: 1e-4 + 6.0 * (step % 1000 == 501))
    assert report.breakdown.host == pytest.approx(18.3 / 48.6, abs=0.01)
    assert (report.findings[0].cause, report.findings[0].stack[0].function) == ("slow-host-code", "log_metrics")
    assert report.patterns[0].period_steps == 1000


def test_the_phases_of_a_long_run_are_not_those_of_its_first_steps(tmp_path):
    report = report_of(tmp_path, steps=400, data=lambda rank, step: np.where(step < 20, 0.06, 0.02))
    assert report.phases_ms["fetch"] == pytest.approx(20)


def test_slow_first_steps_are_warm_up(tmp_path):
    report = report_of(tmp_path, host=lambda rank, step: 1e-4 + 2.0 * (step < 3))
    assert (report.verdict, report.warmup_steps) == ("compute-bound", 3)
    assert report.step_ms == pytest.approx(10.2, rel=0.01)


@pytest.mark.parametrize(("ranks", "skew"), [(2, 0.0), (24, 37.5)])
def test_a_wait_is_charged_to_what_the_straggler_was_doing(ranks, skew, tmp_path):
    late = ranks - 1
    analysis = advise(
        write_run(tmp_path, ranks, data=lambda rank, step: 0.2 * (rank == late) * (step % 7 == 0), clock_skew=skew)
    )
    report = analysis.report
    assert (report.verdict, report.straggler_rank, report.straggler_doing) == (
        "data-bound",
        late,
        "waiting for its loader",
    )
    assert report.breakdown.communication < 0.01
    assert (report.patterns[0].period_steps, report.patterns[0].lines_up_with) == (7, [f"rank {late}"])
    assert np.ptp([track.end[-1] + track.time_shift for track in analysis.evidence.tracks]) < 1e-3


@pytest.mark.parametrize("kind", ["data", "host"])
@pytest.mark.parametrize("steps", [200, 20_000])
def test_a_single_stall_of_one_rank_is_not_the_others_compute(kind, steps, tmp_path):
    stall = {kind: lambda rank, step: steps / 100 * (rank == 2) * (step == 100)}
    report = report_of(tmp_path, ranks=3, steps=steps, detail_every=7, **stall)
    assert [rank.breakdown.shares()[kind] for rank in report.ranks] == pytest.approx([0.5] * 3, abs=0.03)
    assert report.straggler_rank == 2


def test_ranks_that_take_turns_have_no_straggler(tmp_path):
    report = report_of(tmp_path, ranks=2, compute=lambda rank, step: 0.01 + 0.02 * (step % 2 == rank), detail_every=3)
    assert (report.straggler_rank, report.findings[0].cause) == (None, "uneven-work")
    assert report.findings[0].predicted_speedup == pytest.approx(1.5, rel=0.05)
    assert "uneven" in report.headline


def test_a_change_of_bottleneck_and_a_slowdown(tmp_path):
    changed = report_of(tmp_path / "a", steps=600, data=lambda rank, step: 0.02 * (step >= 300))
    (change,) = [pattern for pattern in changed.patterns if pattern.kind == "change"]
    assert [stretch.verdict for stretch in change.stretches] == ["compute-bound", "data-bound"]
    slowing = report_of(tmp_path / "b", steps=600, compute=lambda rank, step: 0.01 + step * 2e-5)
    assert [(pattern.kind, "compute" in pattern.summary) for pattern in slowing.patterns] == [("slowdown", True)]


@pytest.mark.parametrize("steps", [200, 5000])
def test_advises_the_fewest_workers_that_keep_up(steps, tmp_path):
    analysis = advise(write_run(tmp_path, steps=steps, data=0.045))
    finding = analysis.report.findings[0]
    assert (finding.settings, finding.paste) == ({"num_workers": 5}, "DataLoader(..., num_workers=5)")
    assert (finding.change_at.line, finding.next_bottleneck) == (20, "compute")
    assert finding.predicted_speedup == pytest.approx(55.2 / 10.5, rel=0.05)
    assert what_if(analysis, {"num_workers": 2}).step_ms == pytest.approx((45 + 1.8) / 2, rel=0.04)  # with the handover
    assert what_if(analysis, {}, gpu_speed=2).step_ms == pytest.approx(50.2, rel=0.02)
    assert what_if(analysis, {}, cores=128).predicted_speedup == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("steps", [40, 72, 5000])
def test_a_queue_that_fills_during_warm_up_is_no_gain(steps, tmp_path):
    analysis = advise(write_run(tmp_path, steps=steps, data=0.5, data_cpu_share=1.0, compute=0.001))
    assert what_if(analysis, {"num_workers": 32}, cores=2).predicted_speedup == pytest.approx(
        2 / TAKING_TURNS, rel=0.03
    )
    assert what_if(analysis, {"num_workers": 32}).predicted_speedup < 32.2


@pytest.mark.parametrize(
    ("physical", "cpu", "workers", "doubted"), [(4, 1, 8, True), (4, 1, 4, False), (4, 0, 8, False), (8, 1, 8, False)]
)
def test_a_gain_that_needs_hyper_threads_may_be_that_of_the_physical_cores(physical, cpu, workers, doubted, tmp_path):
    machine = {"cores": 8, "machine_cores": 8, "physical_cores": physical}
    analysis = advise(write_run(tmp_path, data=0.5, data_cpu_share=cpu, compute=0.001, machine=machine))
    answer = what_if(analysis, {"num_workers": workers})
    assert answer.predicted_speedup == pytest.approx(workers, rel=0.05)
    kept = 0.83 if cpu and workers == 8 else 0.94  # cores that are all busy slow one another
    assert answer.speedup_range[0] == pytest.approx(physical if doubted else kept * workers, rel=0.05)
    assert ("hyper-threads of 4 physical" in (answer.note or "")) == doubted
    if doubted:
        assert answer.note in analysis.report.findings[0].evidence


@pytest.mark.parametrize(("cores", "threads", "kept"), [(2, 2, 1), (8, 8, 4), (16, 4, None)])
def test_a_model_on_the_cpu_gives_up_the_threads_whose_cores_the_workers_need(cores, threads, kept, tmp_path):
    """On eight cores, a step of 0.2 + 0.025 s becomes 0.05 s: four workers load, and four threads compute."""
    job = {"data": 0.1 * (cores > 2) + 0.1, "data_cpu_share": 1.0, "compute": 0.025, "cpu_threads": threads}
    analysis = advise(write_run(tmp_path, machine={"cores": cores, "machine_cores": cores}, **job))
    finding = next(one for one in analysis.report.findings if one.cause == "too-few-workers")
    assert [edit.paste for edit in finding.edits[1:]] == [f"torch.set_num_threads({kept})"] * bool(kept)
    if kept:
        assert what_if(analysis, finding.settings).speedup_range[0] < finding.speedup_range[0]
    if cores == 8:
        assert finding.predicted_speedup == pytest.approx(0.225 / 0.05, rel=0.1)


def test_workers_make_the_loop_pay_for_mapping_a_large_batch(tmp_path):
    def gain(size):
        run = write_run(tmp_path / str(size), data=0.4, compute=0.001, host=0.02, batch_bytes=size)
        return what_if(advise(run), {"num_workers": 64}).predicted_speedup

    assert gain(MIB) == pytest.approx(0.421 / 0.0215, rel=0.05)
    assert gain(50 * MIB) == pytest.approx(0.421 / (0.0215 + 0.02), rel=0.1)


@pytest.mark.parametrize(
    ("status", "remedy"), [(0, "Run for longer."), (-2, "Run for longer."), (1, "Fix its error first.")]
)
def test_too_few_steps_call_for_a_longer_run_only_if_the_job_did_not_fail(status, remedy, tmp_path):
    assert report_of(tmp_path, steps=3, status=status).headline.endswith(remedy)


def test_a_periodic_stall_is_no_slowdown(tmp_path):
    report = report_of(tmp_path, steps=1200, compute=0.005, host=lambda rank, step: 0.15 * (step % 150 == 0))
    assert [pattern.kind for pattern in report.patterns] == ["oscillation"]


def test_no_number_when_the_model_cannot_reproduce_the_run(tmp_path):
    folder = write_run(tmp_path / "run", data=0.045)
    (theirs,) = write_run(tmp_path / "other", data=0.01).glob("processes/*/batches.bin")
    theirs.replace(next(folder.glob("processes/*/batches.bin")))
    analysis = advise(folder)
    assert [finding.predicted_speedup for finding in analysis.report.findings] == [None]
    assert "predicts nothing" in what_if(analysis, {"num_workers": 4}).note


def test_compare_is_for_the_same_number_of_samples(tmp_path):
    one, two = advise(write_run(tmp_path / "one")), advise(write_run(tmp_path / "two", ranks=2, compute=0.015))
    comparison = compare(one, two)
    assert comparison.samples_per_step == pytest.approx((32, 64))
    assert (comparison.speedup, comparison.slower_by(0)) == (pytest.approx(2 * 10.2 / 15.2, rel=0.01), False)


def test_compare_allows_for_noise(tmp_path):
    def noisy(name, mean):
        rng = np.random.default_rng(len(name))
        costs = rng.uniform(0, 2 * mean, 200)
        return advise(write_run(tmp_path / name, data=lambda rank, step: costs))

    base, same, slower = noisy("a", 0.01), noisy("bb", 0.01), noisy("ccc", 0.02)
    assert not compare(base, same).slower_by(0)
    worse = compare(base, slower)
    assert (worse.slower_by(20), worse.slower_by(80)) == (True, False)
    assert [change.name for change in worse.classes if change.significant] == ["data"]
    with pytest.raises(GpuflowError, match="cannot be compared"):
        compare(base, advise(write_run(tmp_path / "short", steps=3, detail_every=1)))


def test_a_leak_gets_its_rate_and_its_steps_left(tmp_path):
    memory = report_of(tmp_path, steps=2000, allocated=lambda step: GIB + step * MIB).memory
    assert [finding.cause for finding in memory.findings] == ["leak"]
    assert memory.leaks[0].bytes_per_step == pytest.approx(MIB, rel=0.01)
    assert memory.leaks[0].steps_left == pytest.approx((8 - 0.3 - 1.5) * 1024 - 2000, rel=0.02)


@pytest.mark.parametrize(
    "allocated",
    [
        lambda step: GIB + np.minimum(step, 500) * MIB,
        lambda step: GIB + (step % 450) * MIB,
        lambda step: GIB + (step * 7919 % 97) * 8 * MIB,
        lambda step: GIB * (2 - np.exp(-step / 200)),
    ],
    ids=["warm-up", "freed each epoch", "varying shapes", "a cache that fills"],
)
def test_growth_that_ends_is_no_leak(allocated, tmp_path):
    assert report_of(tmp_path, steps=2000, allocated=allocated).memory.findings == []


def test_a_leak_that_starts_late_is_seen_early():
    watch, rng = GrowthWatch(), np.random.default_rng(0)
    for step in range(60_000):
        watch.add(step, 1000 + max(0, step - 50_000) * 0.01 + rng.uniform(0, 3))
        if (growth := watch.growth()) and growth.grown > 20:
            break
    assert 51_000 < step < 56_000
    assert growth.slope == pytest.approx(0.01, rel=0.2)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.integers(1, 3),
    st.integers(2, 80),
    st.integers(0, 1000),
    st.lists(st.sampled_from([0, 1e-5, 1e-2, 3]), min_size=4, max_size=4),
)
def test_shares_always_sum_to_one(tmp_path_factory, ranks, steps, seed, scales):
    noise = np.random.default_rng(seed).exponential(size=(4, ranks, steps))
    costs = {
        name: lambda rank, step, index=index: 1e-4 + scales[index] * noise[index, rank]
        for index, name in enumerate(("data", "transfer", "compute", "host"))
    }
    report = report_of(tmp_path_factory.mktemp("run"), ranks=ranks, steps=steps, **costs)
    for breakdown in (report.breakdown, *(rank.breakdown for rank in report.ranks)):
        assert sum(breakdown.shares().values()) == pytest.approx(1)
        assert min(breakdown.shares().values()) >= 0


@pytest.mark.parametrize(
    ("late", "communication", "straggler"), [(0.002, 0.0, 1), (0.003, 0.03, None), (0.02, 0.03, 1)]
)
def test_a_straggler_must_matter_beside_the_other_stalls(late, communication, straggler, tmp_path):
    write_run(
        tmp_path,
        2,
        400,
        host=lambda rank, step: 1e-4 + late * rank + 0 * step,
        compute=0.004,
        communication=communication,
    )
    assert advise(tmp_path).report.straggler_rank == straggler


@pytest.mark.parametrize(
    ("workers", "cpu", "queued", "gain"),
    [(2, 0.74, 0.14, 1), (3, 0.55, 0.34, 1), (2, 0.55, 0.0, 1 / 0.55), (2, 0.8, 0.01, 1 / 0.8)],
    ids=["stolen", "stolen from more workers than cores", "much I/O", "a little I/O on idle cores"],
)
def test_stolen_time_on_full_cores_is_no_reason_for_more_workers(workers, cpu, queued, gain, tmp_path):
    loading = {"workers": workers, "data": 0.05, "data_cpu_share": cpu, "data_queued_share": queued}
    analysis = advise(write_run(tmp_path, steps=400, machine={"cores": 2, "machine_cores": 2}, **loading))
    assert what_if(analysis, {"num_workers": 8}).predicted_speedup == pytest.approx(gain, rel=0.04)
    assert analysis.report.findings[0].cause == ("too-few-workers" if gain > 1 else "slow-getitem")


@pytest.mark.parametrize(
    ("costs", "batch", "causes"),
    [
        ({"data": 0.02}, {"load": 0.06, "cpu": 0.015, "queued": 0.045, "other_cpu": 0.04}, ["cpu-oversubscribed"]),
        ({"host": 0.3}, {"load": 0.002, "cpu": 0.001, "queued": 0.001, "other_cpu": 0.008}, ["slow-host-code"]),
        ({"host": 0.3}, {"load": 0.002, "cpu": 0.001, "queued": 0.001, "other_cpu": 0.3}, ["slow-host-code"]),
    ],
    ids=["thread pools", "threads that use little", "threads that delay nothing"],
)
def test_a_workers_threads_are_blamed_only_for_what_they_can_delay(costs, batch, causes, tmp_path):
    report = report_of(tmp_path, workers=2, batch=batch, machine={"cores": 2, "machine_cores": 2}, **costs)
    assert [finding.cause for finding in report.findings] == causes


def gain_from_workers(folder, calibration=None):
    write_run(folder, data=0.04, data_cpu_share=1.0, compute=0.001, machine={"cores": 4, "machine_cores": 64})
    if calibration:
        node = Writer(str(folder), NODES, "node0")
        node.event("calibration", time=900, **calibration)
        node.flush()
    return what_if(advise(folder), {"num_workers": 4}).predicted_speedup


def test_cores_that_slow_each_other_down_lower_the_gain_from_workers(tmp_path):
    apart, crowded = (gain_from_workers(tmp_path / str(slowdown), {"slowdown": slowdown}) for slowdown in (1, 1.5))
    assert apart / crowded == pytest.approx(1.5, rel=0.05)


def test_a_costly_handover_lowers_the_gain_from_workers(tmp_path):
    rates = {"slowdown": 1, "exchange": 1e-4, "mapping_rate": 1e10}
    quick, slow = (gain_from_workers(tmp_path / str(rate), {**rates, "writing_rate": rate}) for rate in (1e10, 1e8))
    assert slow < 0.8 * quick


def test_a_faster_gpu_leaves_the_other_waits_as_they_are(tmp_path):
    run = advise(write_run(tmp_path / "run", host=0.01, compute=0.04))
    twice, tenfold = (what_if(run, {}, gpu_speed=speed) for speed in (2, 10))
    assert (twice.predicted_speedup, twice.next_bottleneck) == (pytest.approx(50 / 30, rel=0.03), "host")
    assert tenfold.predicted_speedup == pytest.approx(50 / 14, rel=0.03)


def test_a_rare_reading_of_a_workers_other_threads_is_shared_by_the_batches_before_it(tmp_path):
    read = np.where(np.arange(200) % 50 == 49, 1.0, np.nan)
    run = advise(write_run(tmp_path / "run", workers=2, batch={"cpu": 1e-5 * read, "other_cpu": 0.1 * read}))
    assert run.evidence.feeds[0].record.mean("other_cpu") == pytest.approx(0.002)


@pytest.mark.parametrize(
    ("costs", "probe", "verdict"),
    [
        ({"host": 0.006}, 0.002, "inconclusive"),
        ({"host": 0.006}, 0.0005, "host-bound"),
        ({"host": 0.03}, 0.004, "host-bound"),
        ({"data": 0.006}, 0.002, "data-bound"),
    ],
)
def test_a_host_stall_that_may_be_the_probes_own_gets_no_verdict(costs, probe, verdict, tmp_path):
    with edited(write_run(tmp_path, **costs), STEPS) as steps:
        steps["probe"] = probe
    report = advise(tmp_path).report
    assert (report.verdict, "own measuring" in (report.reason or "")) == (verdict, verdict == "inconclusive")
