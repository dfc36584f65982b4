"""Traces of torch.profiler, from their files to the report."""

import gzip
import json
import random
import tarfile
import zipfile

import numpy as np
import pytest
from gpuflow.dashboards.standalone import html_report
from support import answer, causes, gpuflow
from synthetic_traces import AUTOGRAD, MAIN, NCCL, OLD_CATEGORIES, Recording, loop

from gpuflow import GpuflowError, compare, load_report
from gpuflow.advice import questions
from gpuflow.advice.advise import advise_on
from gpuflow.importers import files
from gpuflow.importers.spans import SPAN, Nest
from gpuflow.importers.trace_json import TraceJson


@pytest.fixture
def report_of(tmp_path):
    def report(*traces):
        for number, trace in enumerate(traces):
            trace.save(tmp_path / "traces" / f"{number}.pt.trace.json")
        return load_report(tmp_path / "traces").to_dict()

    return report


def near(value, by=0.02):
    return pytest.approx(value, abs=by)


def shares(entries):
    return {entry["name"]: entry["share"] for entry in entries}


def test_import_makes_a_run_that_every_command_reads(tmp_path):
    loop(load=30_000).save(tmp_path / "slow.json.gz")
    imported = gpuflow("import", "slow.json.gz", "-o", "run", cwd=tmp_path)
    assert "DATA-BOUND" in imported.stderr
    report = answer("report", "run", cwd=tmp_path)
    assert (report["steps"], report["step_ms"], report["run"]["state"]) == (6, near(40.1, 0.1), "finished")
    assert report["breakdown"]["data"] == near(0.75)
    assert report["findings"][0]["paste"] == "DataLoader(..., num_workers=6)"
    assert report["findings"][0]["gain_basis"] == "assumed"
    assert shares(report["trace"]["kernels"])["gemm"] == shares(report["trace"]["operators"])["aten::mm"] == near(0.25)
    assert "Top kernels" in gpuflow("report", "slow.json.gz", cwd=tmp_path).stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "slow.json.gz"]


def test_compare_and_whatif(tmp_path):
    slow, fast = loop(load=30_000).save(tmp_path / "a.json"), loop(kind="MultiProcessing").save(tmp_path / "b.json")
    assert compare(slow, fast).speedup == near(3.96, 0.05)
    assert questions.what_if(advise_on([slow]), {"num_workers": 2}).step_ms == near(15, 0.1)
    assert questions.what_if(advise_on([slow]), {"num_workers": 8}, cores=1).step_ms == near(30, 0.1)
    assert questions.what_if(advise_on([fast]), {}, gpu_speed=2).predicted_speedup == near(2)
    with pytest.raises(GpuflowError, match="does not show a loader's settings"):
        questions.what_if(advise_on([fast]), {"num_workers": 8})


def test_old_categories_repeated_marks_and_a_stub_change_nothing(report_of):
    plain, trace = report_of(loop(load=5000)), loop(load=5000)
    with trace.inside("ProfilerStep#9"):
        trace.sync()
    trace.add("gpu_user_annotation", "ProfilerStep#3", 0, 90_000, (0, 7))
    for event in trace.events:
        event |= {"cat": OLD_CATEGORIES.get(event["cat"], event["cat"]), "tid": str(event["tid"])}
    old = report_of(trace)
    assert (old["steps"], old["breakdown"]) == (6, plain["breakdown"])


def test_a_host_that_runs_ahead_does_not_shorten_the_step_or_starve_the_gpu(report_of):
    trace = Recording()
    trace.work("kernel", "launched before the trace", 25_000)
    for _ in trace.steps(4):
        trace.fetch(3000)
        trace.kernel(10_000)
    report = report_of(trace)
    assert (report["verdict"], report["step_ms"], report["breakdown"]["data"]) == ("compute-bound", near(10), 0)


@pytest.mark.parametrize(
    ("dropped", "sign", "steps"), [("Profiler", "optimizer", 5), ("Step|step", "loader", 5), ("#", None, 0)]
)
def test_steps_without_marks(report_of, dropped, sign, steps):
    trace = loop(load=10_000)
    trace.events = [event for event in trace.events if not any(word in event["name"] for word in dropped.split("|"))]
    report = report_of(trace)
    assert (report["trace"]["steps_from"], report["steps"]) == (sign, steps)
    assert report["verdict"] == ("data-bound" if sign else "host-bound")


def test_idle_time_is_divided_by_cause(report_of):
    trace = Recording()
    for _ in trace.steps(5):
        for _ in range(100):
            trace.kernel(5)
            trace.wait(95)
        with trace.inside("aten::nonzero", "cpu_op"), trace.inside("aten::inner", "cpu_op"):
            trace.wait(6000)
        trace.call("cudaMalloc", 4000)
    report = report_of(trace)
    idle = shares(report["trace"]["idle"])
    assert (idle["launching"], idle["code"], idle["driver"]) == (near(0.475), near(0.3), near(0.2))
    assert shares(report["trace"]["host_work"])["aten::nonzero"] == near(0.3)
    assert set(causes(report["findings"])) == {"kernel-launch", "slow-host-code"}
    assert any("slows the host" in warning for warning in report["warnings"])


def test_stacks_name_the_users_function_and_no_file_is_read(report_of, tmp_path):
    (tmp_path / "train.py").write_text("private = 1\n")
    trace = Recording()
    for _ in trace.steps(5):
        with (
            trace.inside(f"{tmp_path}/train.py(1): log_images", "python_function"),
            trace.inside("PIL/Image.py(9): save", "python_function"),
        ):
            trace.wait(9000)
        trace.kernel(1000)
        trace.sync()
    finding = report_of(trace)["findings"][0]
    assert [(frame["function"], frame["source"]) for frame in finding["stack"]] == [("log_images", "")]
    assert finding["library_call"] == "PIL.Image.save"


@pytest.mark.parametrize(
    ("name", "verdict", "cause"),
    [
        ("Memcpy HtoD (Pageable -> Device)", "transfer-bound", ["pageable-copy"]),
        ("Memcpy HtoD (Pinned -> Device)", "transfer-bound", ["small-model"]),
        ("Memcpy DtoH (Device -> Pageable)", "transfer-bound", ["copy-to-host"]),
        ("Memcpy DtoD (Device -> Device)", "compute-bound", []),
    ],
)
def test_copies(report_of, name, verdict, cause):
    trace = Recording()
    for _ in trace.steps(5):
        trace.copy(6000, name)
        trace.kernel(4000)
    report = report_of(trace)
    assert (report["verdict"], causes(report["findings"])) == (verdict, cause)


def test_many_syncs(report_of):
    trace = Recording()
    for _ in trace.steps(5):
        for _ in range(10):
            trace.kernel(400)
            trace.sync()
            trace.wait(300)
    assert "host-sync" in causes(report_of(trace)["findings"])


@pytest.mark.parametrize(
    ("name", "share"),
    [
        (NCCL, 0.5),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", 0.5),
        ("void vllm::cross_device_reduce_1stage<half, 2>(int)", 0.5),
        ("triton_poi_fused_all_gather_into_tensor_0", 0),
        ("void at::native::reduce_kernel<512, 1, AllReduceOp>(int)", 0),
    ],
)
def test_only_a_collective_that_no_kernel_hides_is_communication(report_of, name, share):
    trace = Recording(world_size=2)
    for _ in trace.steps(5):
        trace.kernel(5000)
        trace.kernel(10_000, name, stream=9)
        trace.sync()
    report = report_of(trace)
    assert report["breakdown"]["communication"] == near(share)
    assert report["trace"]["waiting_for_ranks"] is None


def two_ranks(delays):
    """Each exchange takes 1 ms, once both have arrived."""
    traces = [Recording(rank, 2) for rank in range(2)]
    for rank, trace in enumerate(traces):
        for _ in trace.steps(5):
            for late in delays:
                trace.fetch(late[rank])
                trace.kernel(2000)
                trace.kernel(1000 + max(late) - late[rank], NCCL)
                trace.sync()
    return traces


@pytest.mark.parametrize(("delays", "straggler"), [([(0, 7000)], 1), ([(0, 7000), (7000, 0)], None)])
def test_a_wait_for_a_slower_rank_is_not_communication(report_of, delays, straggler):
    report = report_of(*two_ranks(delays))
    assert (report["verdict"], report["straggler_rank"]) == ("data-bound", straggler)
    assert report["breakdown"]["communication"] == near(0.1)
    assert (report["trace"]["exposed_communication"], report["trace"]["waiting_for_ranks"]) == (near(0.45), near(0.35))


def test_queued_work_that_does_not_start_is_not_blamed_on_the_host(report_of):
    trace = Recording()
    for _ in trace.steps(5):
        trace.kernel(3000, not_before=trace.now + 7000)
        trace.fetch(5000)
        trace.sync()
    report = report_of(trace)
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert "For 70% of the time" in report["reason"]


def test_lost_kernels_give_no_verdict_but_records_that_stop_are_left_out(report_of):
    trace = loop(10)
    stopped = trace.events[0]["ts"] + 55_000
    trace.events = [event for event in trace.events if event["cat"] != "kernel" or event["ts"] < stopped]
    assert (report_of(trace)["verdict"], report_of(trace)["steps"]) == ("compute-bound", 5)
    trace.events = [event for event in trace.events if event["name"] != "gemm"]
    assert "launches have no kernel" in report_of(trace)["reason"]


def test_start_up_inside_a_trace(report_of):
    trace = Recording()
    trace.call("cudaMalloc", 400_000)
    trace.kernel(10_000)
    assert "start-up" in report_of(trace)["reason"]
    trace = Recording()
    for step in trace.steps(6):
        trace.call("cudaMalloc", 400_000 * (step == 0))
        trace.kernel(10_000)
        trace.sync()
    report = report_of(trace)
    assert (report["verdict"], report["warmup_steps"]) == ("compute-bound", 1)


def with_backward(steps):
    trace = Recording()
    for step in trace.steps(steps):
        trace.correlation = step * 10_000 + 1
        for _ in range(12):  # torch makes many calls that are not recorded
            trace.kernel(250)
            trace.correlation += 800
        trace.thread = AUTOGRAD
        trace.kernel(7000, operator="MmBackward0")
        trace.thread = MAIN
        trace.sync()
    return trace


@pytest.mark.parametrize("order", ["time", "thread", [5, 6, 7, 0, 1, 2, 3, 4], [0, 1, 2, 5, 6, 7, 3, 4]], ids=str)
def test_a_cut_trace_is_refused_or_gives_the_same_verdict(tmp_path, order):
    trace, outcomes = with_backward(8), set()
    if isinstance(order, list):
        trace.events.sort(key=lambda event: order.index(event["args"].get("correlation", 0) // 10_000))
    elif order == "thread":
        late = {event["args"].get("correlation") for event in trace.events if event["tid"] == AUTOGRAD}
        trace.events.sort(key=lambda event: event["args"].get("correlation") in late)
    text = trace.text()
    for size in range(300, len(text) - 40, len(text) // 25):
        (tmp_path / "cut.json").write_text(text[:size])
        try:
            report = load_report(tmp_path / "cut.json")
            outcomes.add((report.verdict, "is cut short" in report.warnings[0]))
        except GpuflowError as error:
            outcomes.add("is cut short" in str(error))
    assert outcomes == ({True} if order == "thread" else {True, ("compute-bound", True)})


def zipped(text, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("notes.txt", "hello")
        archive.writestr("trace.json", text)
    return path.read_bytes()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text, path: text.encode("utf-8-sig"),
        lambda text, path: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text, path: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
        lambda text, path: json.dumps(json.loads(text)["traceEvents"]).encode(),
        lambda text, path: text.replace('"trace.json"', '"C:\\Users\\me\\trace.json"').encode(),
        lambda text, path: text.replace('"stream": 7', '"occupancy": N/A, "rate": inf, "group": , "s": 7').encode(),
        lambda text, path: text.encode().replace(b"aten::mm", b"aten::\xffmm"),
        lambda text, path: gzip.compress(gzip.compress(text.encode())),
        zipped,
    ],
)
def test_a_trace_as_it_is_really_saved(tmp_path, report_of, saved):
    clean, path = report_of(loop(load=5000)), tmp_path / "saved.json"
    path.write_bytes(saved(loop(load=5000).text(), path))
    report = load_report(path).to_dict()
    assert (report["breakdown"], report["warnings"]) == (clean["breakdown"], clean["warnings"])


def test_blocks_of_any_size_give_the_same_events():
    trace = loop(3)
    trace.kernel(1, 'looks like a cut }, {"ph": "X"}]}')
    text = trace.text()
    for size in (1, 7, 300, 10_000):
        reader = TraceJson("trace", (text[at : at + size] for at in range(0, len(text), size)))
        assert sum(map(len, reader.blocks())) == len(trace.events)
        assert (reader.skipped, reader.cut_short, reader.header.cards[0].name) == (0, False, "Test GPU")


def test_a_damaged_event_is_skipped_with_a_warning(tmp_path):
    (tmp_path / "trace.json").write_text(loop().text().replace('"aten::mm"', '"aten"::mm"', 1))
    report = load_report(tmp_path / "trace.json")
    assert report.verdict == "compute-bound"
    assert "1 event could not be read" in report.warnings[0]


def without(*categories):
    trace = loop()
    trace.events = [event for event in trace.events if event["cat"] not in categories]
    return trace.text().encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"loss 0.5\n", "it is not JSON"),
        (b'{"lr": 0.1}', 'no "traceEvents"'),
        (b"[1, 2]", "no operators or kernels"),
        (b"[" * 100_000 + b"]" * 100_000, "trace.json"),
        (b'{"traceEvents": []}', "no operators or kernels"),
        (without("kernel", "cuda_runtime"), "CPU-only"),
        (without("kernel"), "CUPTI"),
        (gzip.compress(without())[:30], "gzip file is cut short"),
        (b"\x28\xb5\x2f\xfd....", "Zstandard"),
    ],
    ids=range(10),
)
def test_bad_input_names_the_cause_and_leaves_nothing(tmp_path, data, message):
    from gpuflow.importers.run_folder import import_traces

    (tmp_path / "trace.json").write_bytes(data)
    with pytest.raises(GpuflowError, match=message):
        import_traces([loop().save(tmp_path / "good.json"), tmp_path / "trace.json"], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_too_large_a_trace_is_refused_before_it_is_read(tmp_path):
    with open(tmp_path / "huge.json", "wb") as file:
        file.truncate(files.LARGEST_TRACE + 1)
    with pytest.raises(GpuflowError, match=r"over 16\.0 GiB unpacked"):
        load_report(tmp_path / "huge.json")
    event = json.dumps({"ph": "i", "name": "x" * 5000}) + ","
    (tmp_path / "huge.gz").write_bytes(gzip.compress(b"[") + gzip.compress(event.encode() * 200) * 21_000)
    with pytest.raises(GpuflowError, match="would be about"):
        load_report(tmp_path / "huge.gz")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_tar_of_traces_gives_the_report_of_its_folder(tmp_path, mode):
    (tmp_path / "traces").mkdir()
    for rank, name in enumerate(("a.json", "b.json.gz")):
        loop(rank=rank, world_size=2, load=30_000 * rank).save(tmp_path / "traces" / name)
    with tarfile.open(tmp_path / "traces.tar", mode) as archive:
        archive.add(tmp_path / "traces", "traces")
    packed, plain = (load_report(tmp_path / name).to_dict() for name in ("traces.tar", "traces"))
    assert (packed["ranks"], len(packed["ranks"])) == (plain["ranks"], 2)
    (tmp_path / "cut.tar").write_bytes((whole := (tmp_path / "traces.tar").read_bytes())[: len(whole) // 2])
    with pytest.raises(GpuflowError, match="cut short"):
        load_report(tmp_path / "cut.tar")


def test_an_archive_of_two_jobs_is_refused_and_so_is_one_of_an_unknown_kind(tmp_path):
    with tarfile.open(tmp_path / "jobs.tar", "w") as archive:
        for size in (1, 2):
            archive.add(loop(world_size=size).save(tmp_path / f"{size}.json"))
    with pytest.raises(GpuflowError, match=r"jobs\.tar holds traces of different jobs"):
        load_report(tmp_path / "jobs.tar")
    (tmp_path / "jobs.ar").write_text("".join(f"{size}.json {loop(world_size=size).text()}" for size in (1, 2)))
    with pytest.raises(GpuflowError, match="not JSON"):
        load_report(tmp_path / "jobs.ar")


@pytest.mark.parametrize("memory", [8e9, "unknown"])
def test_an_odd_field_in_a_header_does_not_lose_the_rank(memory, tmp_path):
    for rank in range(2):
        trace = json.loads(loop(rank=rank, world_size=2).text()) | {"deviceProperties": [{"totalGlobalMem": memory}]}
        (tmp_path / f"{rank}.json").write_text(json.dumps(trace))
    assert [one.rank for one in load_report(tmp_path).ranks] == [0, 1]


def test_a_folder_may_hold_other_files_and_copies_but_not_two_jobs(tmp_path):
    for name in ("a.json", "a.json.gz"):
        loop().save(tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    assert load_report(tmp_path).steps == 6
    loop(world_size=2).save(tmp_path / "b.json")
    with pytest.raises(GpuflowError, match="different jobs"):
        load_report(tmp_path)


def test_names_stay_text(tmp_path):
    trace = Recording()
    for _ in trace.steps(5):
        trace.kernel(1000, "</script><img src=x>\x1b[2J", "login hf_" + "aB3" * 12)
    path = trace.save(tmp_path / "trace.json")
    assert "<img src=x>" not in html_report(advise_on([path]))
    text = str(load_report(path))
    assert "<img src=x>" in text
    assert "\x1b" not in text
    assert "aB3aB3" not in text


def test_the_innermost_span_is_found():
    def nested(start, end, chance=random.Random(0)):  # noqa: B008
        cuts = sorted(chance.sample(range(start, end), min(end - start, 6) // 2 * 2))
        return [span for a, b in zip(cuts[::2], cuts[1::2]) for span in [(a, b), *nested(a, b)]]

    spans, times = nested(0, 3000), np.arange(3000.0)
    nest = Nest(np.array([(start, end, number, 0) for number, (start, end) in enumerate(spans)], SPAN))
    expected = [max((n for n, (start, end) in enumerate(spans) if start <= time < end), default=-1) for time in times]
    assert nest.names_at(times).tolist() == expected


def test_light_steps_at_the_end_are_kept(report_of):
    trace = Recording()
    for step in trace.steps(10):
        trace.fetch(50_000 * (step >= 5))
        for _ in range(100 if step < 5 else 5):
            trace.kernel(100)
        trace.sync()
    assert [report_of(trace)[key] for key in ("verdict", "steps")] == ["data-bound", 10]


def test_a_gain_from_workers_is_for_the_rank_that_loads_longest(tmp_path):
    for rank, trace in enumerate(two_ranks([(0, 30_000)])):
        trace.save(tmp_path / f"{rank}.json")
    run = advise_on([tmp_path])
    assert questions.what_if(run, {"num_workers": 2}).step_ms == near(15, 0.2)
    assert questions.what_if(run, {}, gpu_speed=2).next_bottleneck == "data"


def test_every_cycle_of_one_profiler_counts(report_of):
    cycles = [loop(load=30_000 * (number == 2)) for number in range(3)]
    for number, trace in enumerate(cycles):
        for event in trace.events:
            event["ts"] += number * 10**6
    report = report_of(*cycles)
    assert (report["steps"], report["breakdown"]["data"], report["trace"]["kernels"][0]["kernels"]) == (
        18,
        near(0.5),
        18,
    )


def test_two_optimizers_without_marks_make_one_step(report_of):
    trace = Recording()
    for _ in range(8):
        trace.fetch(100)
        for _ in range(2):
            trace.update(20_000)
            trace.sync()
    assert report_of(trace)["step_ms"] == near(40, 0.5)
