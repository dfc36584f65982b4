"""The recording of workloads. Their verdicts are tested on stored runs, and here only among the variants."""

import json
import sys

import expectations
import pytest
import score
from recordings import labels, read_labels, run_workload
from support import ENV, WORKLOADS, call, functions, on_gpus, variant


def test_the_stored_labels_are_those_of_the_workloads():
    assert labels() == read_labels()


@pytest.mark.variant
@pytest.mark.alone
@pytest.mark.parametrize("name", labels())
def test_workload_recorded_now(name, tmp_path):
    run_workload(name, tmp_path)
    expectations.check_workload(name, tmp_path)


@pytest.mark.parametrize(
    "name", ["outputs_kept", "dies_in_evaluation", "shared_gpu", "one_long_sample", "capped_by_a_fraction"]
)
def test_a_death_on_the_gpu_is_recorded_with_its_cause(name, tmp_path):
    result = run_workload(name, tmp_path)
    expectations.check_workload(name, tmp_path)
    assert ("GPU memory grows by 32.0 MiB a step, and will run out" in result.stderr) == (name == "outputs_kept")


def sampled_functions(report):
    return [functions(line)[0] for line in report["lines"] if line["stack"]]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("rank_zero_watches_gradients", "histogram"),
        variant("one_worker", "read_remote"),
        ("a_polled_queue", "a_polled_queue"),
    ],
)
def test_stacks_are_sampled_inside_backward_in_workers_and_at_queues(name, function, tmp_path):
    run_workload(name, tmp_path)
    assert function in sampled_functions(expectations.report_in(tmp_path))


def test_a_crash_in_a_worker_has_the_workers_line(tmp_path):
    run_workload("a_worker_raises", tmp_path)
    run = expectations.report_in(tmp_path)["run"]
    assert (run["error"], run["error_at"]["function"]) == ("KeyError: 400", "parse_label")
    assert run["error_at"]["source"].startswith("return {number")


def test_the_sampler_inside_the_job_takes_over_when_ptrace_is_refused(tmp_path):
    run_workload("costly_transform", tmp_path, sys.executable, str(WORKLOADS / "no_ptrace.py"))
    report = expectations.report_in(tmp_path)
    assert report["run"]["stack_source"] == "in-process"
    assert "elastic_warp" in functions(next(line for line in report["lines"] if line["kind"] == "data"))
    assert any("sampled from inside the job" in warning for warning in report["warnings"])


@pytest.mark.parametrize("name", [variant("busy_gpu"), "sync_inside_forward"])
def test_adds_no_sync_context_or_kernel(name, tmp_path):
    file, label = labels()[name]
    score.launch(WORKLOADS / file, name, label, truth=tmp_path / "plain.json", env=ENV)
    plain = json.loads((tmp_path / "plain.json").read_text())["devices"][0]
    run_workload(name, tmp_path)
    profiled = expectations.truth_in(tmp_path)["devices"][0]
    assert profiled["event_records"] > plain["event_records"]
    for counter in ("syncs", "contexts", "kernels", "pinned_bytes", "pageable_bytes"):
        assert profiled[counter] == plain[counter]


@pytest.mark.alone
def test_the_simulator_behaves_as_cuda_is_documented_to(tmp_path):
    check = [*on_gpus(2), sys.executable, WORKLOADS.parent / "simgpu" / "selfcheck.py"]
    result = call(*check, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
