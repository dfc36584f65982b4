"""The commands that read runs, and what every command does with bad input."""

import json
import os
import shutil
import sys

import pytest
from support import ROOT, TESTS, answer, call, gpuflow
from synthetic import write_run

import gpuflow as package
from gpuflow.samplers.limits import Limits

STORED = TESTS / "runs" / "format-1"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run"], 2, "Name a command"),
        (["run", "missing.py"], 127, "no such file"),
        (["run", "--", "no-such-program"], 127, "no such command"),
        (["run", "notes/keep.txt"], 126, "cannot be executed"),
        (["run", "-o", "old", "true"], 2, "already holds a run"),
        (["run", "-o", "notes", "true"], 2, "is not empty"),
        (["run", "-o", "notes/keep.txt", "true"], 2, "Cannot make the run folder"),
        (["run", "-o", "newer", "--join", "true"], 2, "Upgrade gpuflow"),
        (["run", "--source", "nowhere", "true"], 2, "cannot be a source"),
        (["run", "--join", "true"], 2, "--join needs -o"),
        (["run", "--set", "workers=2", "true"], 2, "the settings are"),
        (["run", "--set", "num_workers=-1", "true"], 2, "whole number"),
        (["fit", "--points", "32=1GB,64=4GB"], 2, "grow faster than the batch"),
        (["fit", "--points", f"32=1GB,64={'9' * 400}GB"], 2, "is not a size"),
        (["report"], 2, "No run in"),
        (["report", "nowhere"], 2, "No run at nowhere"),
        (["report", "notes"], 2, "is not a gpuflow run"),
        (["report", "newer"], 2, "has format 2"),
        (["report", "old", "--json", "--markdown"], 2, "Choose one"),
        (["report", "old", "--html", "nowhere/x.html"], 2, "Cannot write"),
        (["dashboard", "nowhere"], 2, "No run at"),
        (["merge", "old", "-o", "old"], 2, "already holds a run"),
        (["attach", "4194000"], 2, "There is no process"),
        (["top", "nowhere"], 2, "No run at nowhere"),
        (["top", "newer"], 2, "has format 2"),
        (["report", "old", "--gpu-price", "-1"], 2, "--gpu-price"),
        (["run", "--gpu-price", "nan", "true"], 2, "is not a number"),
        (["run", "--log-to", "comet", "true"], 2, "is not one of"),
        (["explain", "nowhere.log"], 2, "Cannot read"),
        (["explain", "notes/keep.txt"], 1, "memory"),
        (["tune", "true"], 2, "Pass --yes"),
        (["fit", "--points", "32=3GB"], 2, "different batch sizes"),
        (["fit", "--points", "32=3,0GB,64=4GB"], 2, "not a size"),
        (["fit", "--points", "32=4GB,64=3GB"], 2, "do not grow"),
        (["fit", "--gpu-memory", "24", "true"], 2, "not a size"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(arguments, status, message, tmp_path):
    shutil.copytree(STORED, tmp_path / "old")
    for name, text in (("notes/keep.txt", "mine"), ("newer/run.json", '{"format": 2}')):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before, result = contents(), gpuflow(*arguments, cwd=tmp_path, input="")
    assert (result.returncode, result.stdout, contents()) == (status, "", before)
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_names_from_the_job_stay_text(tmp_path):
    hostile = "<img src=x>|`\x1b[2J[bold]"
    folder = write_run(tmp_path / "run", host=0.02, host_function=hostile, command=["python", hostile])
    text, markdown = (gpuflow("report", folder, *option, cwd=tmp_path).stdout for option in ([], ["--markdown"]))
    assert "<img src=x>|` [2J[bold]" in text
    assert "\x1b" not in text + markdown
    assert "<img" not in "".join(markdown.split("```")[::2]).replace("\\<", "")
    assert "<img" not in package.load_report(folder)._repr_html_()


def test_report_and_list_default_to_the_stored_runs(tmp_path):
    write_run(tmp_path / "gpuflow-runs" / "b")
    write_run(tmp_path / "gpuflow-runs" / "a", data=0.05)
    assert answer("report", cwd=tmp_path)["verdict"] == "data-bound"
    assert answer("report", "b", cwd=tmp_path)["verdict"] == "compute-bound"
    assert [line.split()[:3] for line in gpuflow("list", cwd=tmp_path).stdout.splitlines()[1:]] == [
        ["b", "finished", "compute-bound"],
        ["a", "finished", "data-bound"],
    ]


def test_whatif_and_compare(tmp_path):
    fast, slow = write_run(tmp_path / "fast"), write_run(tmp_path / "slow", data=0.02)
    assert (
        "would not help"
        in gpuflow("whatif", fast, "--num-workers", 8, "--pin-memory", "--cores", 99, cwd=tmp_path).stdout
    )
    assert answer("whatif", fast, "--gpu-speed", 2, cwd=tmp_path)["predicted_speedup"] == pytest.approx(1.96, rel=0.03)
    assert gpuflow("compare", fast, slow, "--fail-if-slower", 10, cwd=tmp_path).returncode == 1
    better = gpuflow("compare", slow, fast, "--fail-if-slower", 10, cwd=tmp_path)
    assert (better.returncode, better.stdout.splitlines()[0]) == (0, "B is 2.96x as fast as A.")


def test_fit_from_points(tmp_path):
    points = ["--points", "32=3.0GB,64=4.0GB", "--predict", "128,256", "--gpu-memory", "8GiB", "--batch", 512]
    fit = answer("fit", *points, cwd=tmp_path)
    assert [peak / 2**30 for peak in fit["predictions"].values()] == pytest.approx([6.1, 10.4], rel=0.05)
    assert (fit["largest"], fit["micro_batch"], fit["accumulation_steps"]) == (181, 128, 4)
    assert "2.00 GiB fixed + 32.0 MiB for each sample" in gpuflow("fit", *points, cwd=tmp_path).stdout


def test_explain_and_help_import_nothing_heavy(tmp_path):
    error = "CUDA out of memory. Tried to allocate 300.00 GiB"
    for arguments in (["explain", "--json"], ["--help"]):
        result = call(sys.executable, "-X", "importtime", "-m", "gpuflow", *arguments, cwd=tmp_path, input=error)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0
        assert not imported & {"torch", "numpy", "dash", "psutil", "rich.console"}
    assert answer("explain", cwd=tmp_path, input=error)["cause"] == "single-huge-allocation"


def test_the_flat_dict_holds_numbers_only():
    flat = package.load_report(STORED).to_flat_dict()
    assert flat["gpuflow/steps"] == 60
    assert {type(value) for value in flat.values()} == {float}


def test_the_published_schema_is_current(tmp_path):
    published = json.loads((ROOT / "docs/report.schema.json").read_text())
    assert json.loads(gpuflow("report", "--schema", cwd=tmp_path).stdout) == published


def test_shell_completion(tmp_path):
    environment = {"_GPUFLOW_COMPLETE": "bash_complete", "COMP_WORDS": "gpuflow re", "COMP_CWORD": "1"}
    assert gpuflow(cwd=tmp_path, env=environment).stdout.split() == ["plain,rehearse", "plain,report"]
    assert "_GPUFLOW_COMPLETE" in gpuflow("completion", "zsh", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        (
            "0::/job/step",
            {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "1000000"},
        ),
        (
            "2:cpu,cpuacct:/job\n1:memory:/job",
            {
                "cpu,cpuacct/job/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
                "memory/job/memory.limit_in_bytes": "1000000",
            },
        ),
    ],
)
def test_cgroup_limits_bind_at_any_level(cgroup, files, tmp_path):
    for name, text in {
        "proc/1/cgroup": cgroup,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    limits = Limits(1, tmp_path)
    assert (limits.cores(), limits.ram()) == ((0.5, "a cgroup CPU quota"), 1_000_000)


@pytest.mark.parametrize("shared", [True, False])
def test_hyper_threads_of_one_core_count_once(shared, tmp_path):
    allowed = os.sched_getaffinity(0)
    assert Limits(root=tmp_path).physical_cores() is None
    for cpu in allowed:
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"0-{max(allowed)}\n" if shared else f"{cpu}\n")
    assert Limits(root=tmp_path).physical_cores() == (1 if shared else len(allowed))
