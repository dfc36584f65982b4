"""Uses gpuflow as someone on Windows would. scripts/check-windows runs it under Wine, and it runs on Windows too."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from synthetic_traces import loop

GPUFLOW = [sys.executable, "-m", "gpuflow"]
JOB = """
import sys
import torch
from torch.utils.data import DataLoader, Dataset

class Photos(Dataset):
    def __len__(self):
        return int(sys.argv[1])

    def __getitem__(self, index):
        sum(number * number for number in range(60_000))
        return torch.zeros(8)

def main():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(DataLoader(Photos(), 2, num_workers=int(sys.argv[2]))):
        model(x).sum().backward()
        optimizer.step()
        if step == 50:
            print("training", flush=True)

"""
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 512.00 MiB. GPU 0 has a total capacity of 8.00 GiB "
    "of which 0 bytes is free. Of the allocated memory 7.10 GiB is allocated by PyTorch, and 90.00 MiB is reserved by "
    "PyTorch but unallocated.\r\n"
)


def gpuflow(*arguments):
    result = subprocess.run([*GPUFLOW, *arguments], capture_output=True, text=True, errors="replace", timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def report_of(run):
    return json.loads(gpuflow("report", run, "--json"))


def advice_for_a_script_without_workers():
    gpuflow("run", "--no-dashboard", "-o", "plain", "unguarded.py", "1500", "0")
    report = report_of("plain")
    finding = report["findings"][0]
    assert (report["verdict"], finding["cause"]) == ("data-bound", "too-few-workers"), report["headline"]
    assert finding["settings"]["num_workers"] <= 1.5 * os.cpu_count() + 1, finding["settings"]
    assert report["loaders"][0]["cpu_share"] > 0.7, report["loaders"][0]
    assert "__main__" in finding["notes"][0]
    assert any("RAM" in effect for effect in finding["side_effects"])
    assert "__getitem__" in [frame["function"] for frame in finding["stack"]], report["warnings"]
    assert "Traceback" not in gpuflow("report", "plain")
    gpuflow("report", "plain", "--html", "plain.html")


def spawned_workers_are_timed():
    gpuflow("run", "--no-dashboard", "-o", "workers", "guarded.py", "2500", "2")
    report = report_of("workers")
    assert report["loaders"][0]["cpu_share"] > 0.7, report["loaders"][0]
    assert max((one["settings"].get("num_workers", 0) for one in report["findings"]), default=0) <= 2 * os.cpu_count()


def the_dashboard_answers_and_the_job_can_be_stopped():
    job = subprocess.Popen(
        [*GPUFLOW, "run", "-o", "live", "guarded.py", "100000", "0"], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        text=True, errors="replace", creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
    )  # fmt: skip
    try:
        url = re.search(r"http://\S+", job.stderr.readline())[0]
        assert job.stdout.readline() == "training\n"
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
        assert b"gpuflow" in browser.open(url, timeout=120).read()
        time.sleep(2)
        job.send_signal(signal.CTRL_BREAK_EVENT)
        summary = job.communicate(timeout=60)[1]
    finally:
        job.kill()
    assert "DATA-BOUND" in summary, summary
    assert "Traceback" not in summary, summary


def explain_reads_a_log_that_powershell_wrote():
    Path("train.log").write_text(OOM, encoding="utf-16")
    assert json.loads(gpuflow("explain", "train.log", "--json"))["cause"] == "capacity"


def a_trace_is_read():
    assert report_of(str(loop(load=30_000).save(Path("trace.json.gz"))))["verdict"] == "data-bound"


if __name__ == "__main__":
    assert sys.platform == "win32"
    assert sys.prefix != sys.base_prefix, "run it from a venv, whose python.exe is only a stand-in"
    os.chdir(tempfile.mkdtemp())
    Path("unguarded.py").write_text(JOB + "main()\n")
    Path("guarded.py").write_text(JOB + 'if __name__ == "__main__":\n    main()\n')
    failed = 0
    for check in (
        advice_for_a_script_without_workers,
        spawned_workers_are_timed,
        the_dashboard_answers_and_the_job_can_be_stopped,
        explain_reads_a_log_that_powershell_wrote,
        a_trace_is_read,
    ):
        try:
            check()
            print("ok  ", check.__name__, flush=True)
        except Exception as error:
            failed += 1
            print("FAIL", check.__name__, ascii(error)[:2000], flush=True)
    sys.exit(bool(failed))
