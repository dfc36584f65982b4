"""The job's variables, import path, mocks and modes are as they would be without gpuflow."""

import shutil
import sys
import sysconfig

import pytest
from support import GPUFLOW, ROOT, answer, call, gpuflow, on_gpus, record, script

TRAINING = """
    import os, sys, time, torch
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def train(rows=40, device="cpu"):
        for x in torch.utils.data.DataLoader(torch.ones(rows, 8), 4):
            model(x.to(device)).sum().backward()
            optimizer.step()
"""
# Whether the probes are in, without the wait for torch.
PATH_AND_PROBES = "import sys; print(sys.path); print('gpuflow.probes.startup' in sys.modules)"


def both_ways(folder, *command, without=("PYTHONPATH",)):
    bare = ["env", *(f"-u{name}" for name in without)]
    profiled = call(*bare, GPUFLOW, "run", "--no-dashboard", "--", *command, cwd=folder)
    return call(*bare, *command, cwd=folder, check=True).stdout.splitlines(), profiled.stdout.splitlines()


@pytest.mark.parametrize(
    ("line", "reaches_any_python"),
    [
        ("true", True),
        ("export PYTHONPATH=$PYTHONPATH:lib", True),
        ("export PYTHONPATH=lib:${PYTHONPATH}", True),
        ("export PYTHONPATH=${PYTHONPATH:-$PWD}", False),
        ("export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}lib", False),
        ('[ -z "$PYTHONPATH" ] && export PYTHONPATH=lib', False),
        ("export PYTHONPATH=lib", False),
    ],
)
@pytest.mark.parametrize("has_gpuflow", [True, False])
def test_a_script_that_sets_pythonpath_has_its_own_import_path(line, reaches_any_python, has_gpuflow, tmp_path):
    if not has_gpuflow:
        call(sys.executable, "-m", "venv", "--without-pip", "other", cwd=tmp_path, check=True)
    script(tmp_path, line, "paths.sh")
    script(tmp_path, f'. ./paths.sh\n{"" if has_gpuflow else "other/bin/"}python -c "{PATH_AND_PROBES}"', "job.sh")
    plain, profiled = both_ways(tmp_path, "bash", "job.sh")
    assert profiled == [plain[0], str(has_gpuflow or reaches_any_python)]


@pytest.mark.parametrize(
    "files",
    [
        {"job.sh": "make -s", "Makefile": "include a.mk\nall:\n\tPYTHON -c 'SHOW'", "a.mk": "export PYTHONPATH ?= lib"},
        {
            "job.sh": "HERE=.; source $HERE/paths\nPYTHON -c 'SHOW'",
            "paths": ': "${PYTHONPATH:=lib}"; export PYTHONPATH',
        },
        {"job.sh": "NAME=paths; source ./$NAME\nPYTHON -c 'SHOW'", "paths": "export PYTHONPATH=${PYTHONPATH:-lib}"},
    ],
)
@pytest.mark.parametrize("python", ["python", "other/bin/python"])
def test_a_default_for_pythonpath_holds_wherever_it_is_given(files, python, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "other", cwd=tmp_path, check=True)
    for name, text in files.items():
        (tmp_path / name).write_text(
            text.replace("PYTHON ", f"{python} ").replace("SHOW", "import sys; print(sys.path)")
        )
    plain, profiled = both_ways(tmp_path, "bash", "job.sh")
    assert profiled == plain and f"{tmp_path}/lib" in plain[0]


@pytest.mark.parametrize("parent", ["python", "other/bin/python"])
@pytest.mark.parametrize("change", ["", "os.environ.setdefault('PYTHONPATH', 'lib')"])
def test_a_python_sees_its_own_pythonpath_and_its_children_get_the_probes(parent, change, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "other", cwd=tmp_path, check=True)
    job = f"""
        import os, subprocess
        print(os.environ.get("PYTHONPATH"), flush=True); {change}
        for env in (None, dict(os.environ)):
            subprocess.run(["other/bin/python", "-c", "{PATH_AND_PROBES}"], env=env)
    """
    plain, profiled = both_ways(tmp_path, parent, script(tmp_path, job))
    assert profiled == [line.replace("False", "True") for line in plain]


def test_the_job_gets_no_variable_but_gpuflows_own(tmp_path):
    script(tmp_path, "env | grep -v ^GPUFLOW_ | sort", "job.sh")
    plain, profiled = both_ways(tmp_path, "sh", "job.sh", without=("PYTHONPATH", "LANG", "LC_ALL", "LC_CTYPE"))
    assert profiled == plain != []


def test_gpuflow_in_a_zip_file_has_its_probes(tmp_path):
    shutil.make_archive(tmp_path / "zipped", "zip", ROOT, "gpuflow")
    call(sys.executable, "-m", "venv", "--without-pip", "other", cwd=tmp_path, check=True)
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    job = script(tmp_path, TRAINING + "    train(); print(sys.modules['gpuflow'].__file__)")
    command = ["other/bin/python", "-m", "gpuflow", "run", "--no-dashboard", "--", "other/bin/python", job]
    assert "zipped.zip" in call(*command, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "zipped.zip")}).stdout
    report = answer("report", cwd=tmp_path)
    assert (report["steps"], [text for text in report["warnings"] if "loader probe" in text]) == (10, [])


def test_no_mock_is_called_and_no_frozen_clock_is_read(tmp_path):
    job = """
    import contextlib, freezegun, time_machine
    from unittest import mock
    with time_machine.travel(0):
        train()
    sleep, names = time.sleep, "time.sleep time.time time.perf_counter time.thread_time os.open os.write os.getpid"
    with contextlib.ExitStack() as stack:
        names += " os.path.exists builtins.open json.dumps"
        fakes = [stack.enter_context(mock.patch(name)) for name in names.split()]
        sleep(0.7)
    with freezegun.freeze_time("2001-01-01"):
        train(), sleep(0.5), train()
    print([fake.call_count for fake in fakes])
    """
    recorded = record(tmp_path, script(tmp_path, TRAINING + job), options=["--stacks", "in-process"])
    assert recorded.result.stdout == f"{[0] * 10}\n"
    assert (recorded.report["steps"], [text for text in recorded.report["warnings"] if "damaged" in text]) == (30, [])


def test_no_operator_of_the_probes_enters_a_graph_or_a_dispatch_mode(tmp_path):
    job = """
    import collections, warnings
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import TorchDispatchMode
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[str(function)] += 1
            return function(*args, **kwargs or {})
    class Net(torch.nn.Linear):
        offset = torch.ones(8)
        def forward(self, x): return super().forward(x + self.offset.to(x.device) + self.offset.cuda())
    seen, net, x = collections.Counter(), Net(8, 8).cuda(), torch.ones(2, 8, device="cuda")
    model.cuda(), train(12, "cuda")
    with warnings.catch_warnings(record=True) as caught:
        print(make_fx(net)(x).code, torch.export.export(net, (x,)).graph)
        print(torch.jit.trace(net, x, check_trace=False).graph)
    with Counting():
        train(40, "cuda")
    print(sorted(seen.items()), len(caught))
    """
    plain = call(*on_gpus(1), sys.executable, script(tmp_path, TRAINING + job), cwd=tmp_path, check=True)
    assert record(tmp_path, tmp_path / "job.py", gpus=1).result.stdout == plain.stdout


@pytest.mark.parametrize("calls_the_original", [True, False])
def test_a_probe_that_never_runs_says_so(calls_the_original, tmp_path):
    job = f"""
    import functools
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    fetch = iterator.__next__ if {calls_the_original} else lambda self: self._next_data()
    iterator.__next__ = functools.wraps(iterator.__next__)(lambda self: fetch(self))
    train(120)
    """
    report = record(tmp_path, script(tmp_path, TRAINING + job)).report
    told = [text for text in report["warnings"] if "has replaced _BaseDataLoaderIter.__next__" in text]
    assert (report["steps"], len(told)) == (30, not calls_the_original)


def test_a_torch_that_is_newer_than_any_tested_is_named(tmp_path):
    report = record(tmp_path, script(tmp_path, TRAINING + "    torch.__version__ = '2.100.0'; train()")).report
    assert [text for text in report["warnings"] if "torch 2.100.0, and gpuflow has been tested only up to" in text]


def test_a_requeued_job_goes_on_in_its_run_which_stays_out_of_git(tmp_path):
    job = script(tmp_path, TRAINING + "    train(); assert 'SLURM_RESTART_COUNT' in os.environ")
    call("git", "init", "-q", cwd=tmp_path, check=True)

    def status_of(**slurm):
        return gpuflow(
            "run", "--no-dashboard", "-o", "run", job, cwd=tmp_path, env={"SLURM_JOB_ID": "7", **slurm}
        ).returncode

    assert [status_of(), status_of(), status_of(SLURM_JOB_ID="8", SLURM_RESTART_COUNT="1")] == [1, 2, 2]
    assert status_of(SLURM_RESTART_COUNT="1") == 0
    report = answer("report", "run", cwd=tmp_path)
    assert (report["steps"], len(report["ranks"]), report["run"]["state"], report["run"]["error"]) == (
        20,
        1,
        "finished",
        None,
    )
    assert "requeued" in [stage["name"] for stage in report["stages"]]
    assert call("git", "status", "--porcelain", cwd=tmp_path).stdout == "?? job.py\n"


def test_a_forked_rank_lets_the_sampler_read_it(tmp_path):
    job = """
    from gpuflow.probes.core import process
    process.admit_tracer = lambda launcher: print(launcher == grandparent, flush=True)
    grandparent = os.getppid()
    os.wait() if os.fork() else train()
    """
    assert record(tmp_path, script(tmp_path, TRAINING + job)).result.stdout == "True\n"
