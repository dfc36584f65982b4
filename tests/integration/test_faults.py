"""Whatever goes wrong, the job behaves as it would alone, the report opens, and no process is left."""

import contextlib
import os
import shutil
import signal
import socket
import sys

import psutil
import pytest
from support import (
    GPUFLOW,
    JOBS,
    TORCHRUN,
    answer,
    call,
    causes,
    gpuflow,
    is_gone,
    record,
    script,
    start,
    variant,
    wait_until,
)

STEPS_A_SECOND = 50  # at most


@contextlib.contextmanager
def training(folder, *options, launcher=(sys.executable,)):
    """Yields the launcher, a rank, its worker and all their relatives, once 60 steps are done."""
    with start(GPUFLOW, "run", *options, "--", *launcher, JOBS / "endless.py", cwd=folder) as process:
        family = []
        try:
            rank, worker, _ = next(map(int, line.split()) for line in process.stdout if line.endswith(" 60\n"))
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            yield process, rank, worker, family
            wait_until(lambda: all(map(is_gone, family)), 40)
        finally:
            for member in family:
                with contextlib.suppress(psutil.Error):
                    member.kill()


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("worker", signal.SIGKILL, 1),
        ("rank", signal.SIGKILL, -signal.SIGKILL),
        ("all", signal.SIGKILL, -signal.SIGKILL),
        ("group", signal.SIGINT, -signal.SIGINT),
        ("launcher", signal.SIGTERM, -signal.SIGTERM),
        variant("launcher", signal.SIGUSR1, -signal.SIGUSR1),
    ],
)
def test_a_killed_job_loses_at_most_a_second(victim, number, status, tmp_path):
    with training(tmp_path) as (launcher, rank, worker, family):
        victims = {"worker": [worker], "rank": [rank], "launcher": [launcher.pid], "group": [-launcher.pid]}
        for pid in victims.get(victim) or [member.pid for member in family]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        output, errors = launcher.communicate()
    assert launcher.returncode == status
    report = answer("report", cwd=tmp_path)
    assert report["steps"] >= max([60, *(int(line.split()[2]) for line in output.splitlines())]) - STEPS_A_SECOND
    assert report["verdict"] == "data-bound"
    died = victim != "all" and number not in (signal.SIGINT, signal.SIGTERM)
    assert ("gpuflow: FAILED. The job" in errors, "DATA-BOUND" in errors) == (died, not died and victim != "all")
    assert "leak" not in causes(report["memory"]["findings"])


def test_a_killed_rank_ends_a_distributed_job(tmp_path):
    with training(tmp_path, launcher=TORCHRUN) as (launcher, rank, _, _):
        os.kill(rank, signal.SIGKILL)
        launcher.communicate()
    report = answer("report", cwd=tmp_path)
    assert (launcher.returncode, report["run"]["state"], len(report["ranks"])) == (1, "failed", 2)


def test_a_stopped_rank_is_seen_from_outside(tmp_path):
    with training(tmp_path) as (launcher, rank, _, _):
        os.kill(rank, signal.SIGSTOP)
        warning = next(line for line in launcher.stderr if "No step has ended" in line)
        hang = answer("report", cwd=tmp_path)["hang"]
        (tmp_path / "stop").touch()
        os.kill(rank, signal.SIGCONT)
        launcher.communicate()
    assert "has been stopped by a signal" in warning
    assert hang["stack"][0]["file"].endswith("endless.py")
    assert answer("report", cwd=tmp_path)["hang"] is None


def test_a_hang_that_holds_the_gil_is_seen_from_outside(tmp_path):
    job = """
        import ctypes, time, torch
        for x in torch.utils.data.DataLoader(torch.ones(40, 8)):
            time.sleep(0.05)
        def stuck():
            ctypes.PyDLL(None).sleep(300)
        stuck()
    """
    with start(GPUFLOW, "run", script(tmp_path, job), cwd=tmp_path) as launcher:
        warning = next(line for line in launcher.stderr if "No step has ended" in line)
        hang = answer("report", cwd=tmp_path)["hang"]
        launcher.terminate()
        launcher.communicate()
    assert ("holds the GIL" in warning, hang["stack"][0]["function"]) == (True, "stuck")


def test_the_job_outlives_its_launcher(tmp_path):
    with training(tmp_path) as (launcher, _, _, _):
        launcher.kill()
        next(line for line in launcher.stdout if line.endswith(" 100\n"))
        (tmp_path / "stop").touch()
        launcher.communicate()
    assert answer("report", cwd=tmp_path)["steps"] >= 100


def test_a_deleted_run_folder_stays_deleted(tmp_path):
    with training(tmp_path, "-o", "run") as (launcher, _, _, _):
        wait_until(lambda: shutil.rmtree(tmp_path / "run", ignore_errors=True) or not (tmp_path / "run").exists())
        next(line for line in launcher.stdout if line.endswith(" 120\n"))
        (tmp_path / "stop").touch()
        errors = launcher.communicate()[1]
    assert launcher.returncode == 0
    assert "No report" in errors
    assert "Traceback" not in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.variant
def test_two_runs_at_once_on_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with training(tmp_path, "--port", port) as (first, *_), training(tmp_path, "--port", port) as (second, *_):
            assert [run["state"] for run in answer("list", cwd=tmp_path)] == ["running", "running"]
            (tmp_path / "stop").touch()
            for launcher in (first, second):
                assert "is not available" in launcher.communicate()[1]
                assert launcher.returncode == 0
        refused = gpuflow("dashboard", "--port", port, cwd=tmp_path)
    assert (refused.returncode, "Address already in use" in refused.stderr) == (2, True)
    assert [run["verdict"] for run in answer("list", cwd=tmp_path)] == ["data-bound", "data-bound"]


def test_a_full_disk_stops_only_the_recording(tmp_path):
    if call("unshare", "-Urm", "true", cwd=tmp_path).returncode:
        pytest.skip("a small disk needs a mount namespace")
    job = """
        import torch
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.utils.data.DataLoader(torch.ones(12000, 8), 1):
            model(x).sum().backward()
            optimizer.step()
        print("finished")
    """
    script(tmp_path, job)
    shell = (
        "mkdir disk; mount -t tmpfs -o size=300k none disk; gpuflow run -o disk/run job.py; echo $?; cp -r disk/run ."
    )
    result = call("unshare", "-Urm", "sh", "-c", shell, cwd=tmp_path)
    assert result.stdout == "finished\n0\n"
    assert "No space left" in result.stderr
    assert "Traceback" not in result.stderr
    assert 0 < answer("report", "run", cwd=tmp_path)["steps"] < 12000


NVML_CALLS = (
    "nvmlDeviceGetSamples nvmlDeviceGetMemoryInfo_v2 nvmlDeviceGetPowerUsage nvmlDeviceGetCurrentClocksEventReasons"
)
MOST_CALLS = (
    f"{NVML_CALLS} nvmlDeviceGetUtilizationRates nvmlDeviceGetMemoryInfo nvmlDeviceGetComputeRunningProcesses_v3 "
    "nvmlDeviceGetTemperature nvmlDeviceGetClockInfo nvmlDeviceGetName nvmlDeviceGetCurrPcieLinkWidth"
)


@pytest.mark.parametrize(
    ("environment", "index", "utilised"),
    [
        ({"SIMGPU_NVML_NO_DRIVER": "1"}, None, False),
        ({"SIMGPU_NVML_LOST_AFTER_S": "2"}, 0, False),
        ({"SIMGPU_NVML_UNSUPPORTED": NVML_CALLS.replace(" ", ","), "SIMGPU_REVERSE_ORDER": "1"}, 2, True),
        variant({"SIMGPU_NVML_UNSUPPORTED": MOST_CALLS.replace(" ", ",")}, 0, False),
        ({"SIMGPU_NVML_PID_OFFSET": "5000", "CUDA_VISIBLE_DEVICES": "1"}, 1, True),
        variant({"SIMGPU_NVML_PERIOD_MS": "1000", "SIMGPU_REVERSE_ORDER": "1", "CUDA_VISIBLE_DEVICES": "2,0"}, 0, True),
    ],
)
def test_nvml_faults_and_device_order(environment, index, utilised, tmp_path):
    report = record(tmp_path, JOBS / "loops.py", "accumulation", "starved", gpus=3, env=environment).report
    assert (report["verdict"], report["steps"]) == ("data-bound", 24)
    used = [device for device in report["devices"] if device["ranks"]]
    assert [device["index"] for device in used] == ([] if index is None else [index])
    assert any(device["utilisation"] for device in used) == utilised
    assert not report["memory"]["other_processes"]
    assert any("NVML" in warning for warning in report["warnings"]) == (
        "DRIVER" in str(environment) or "LOST" in str(environment)
    )
    if "SIMGPU_NVML_UNSUPPORTED" in environment:
        assert used[0]["power_watts"] is None


BUSY = """
    import sys, time
    def crunch():
        end = time.time() + float(sys.argv[1])
        while time.time() < end:
            pass
    print(flush=True)
    crunch()
"""


def test_a_job_without_torch_gets_device_host_and_stack_samples(tmp_path):
    report = record(tmp_path, script(tmp_path, BUSY), 4, gpus=1).report
    assert (report["verdict"], report["breakdown"]["compute"], report["step_ms"]) == ("inconclusive", None, None)
    assert report["lines"][0]["stack"][0]["function"] == "crunch"
    assert report["devices"][0]["utilisation"] == 0
    assert report["hosts"][0]["cpu"] > 0


def test_attach_samples_a_running_job_and_says_what_it_cannot_know(tmp_path):
    with start(sys.executable, script(tmp_path, BUSY), 60, cwd=tmp_path) as job:
        job.stdout.readline()
        result = gpuflow("attach", job.pid, "--seconds", 3, cwd=tmp_path, gpus=1)
        assert (result.returncode, job.poll()) == (0, None)
        job.kill()
    report = answer("report", cwd=tmp_path)
    assert report["lines"][0]["stack"][0]["function"] == "crunch"
    assert "has seen no torch model" in report["reason"]
