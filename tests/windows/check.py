"""Uses gpuflow as someone on Windows would. scripts/check-windows runs it under Wine, and it runs on Windows too."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from synthetic_traces import loop

GPUFLOW = [sys.executable, "-m", "gpuflow"]
QUICK = ["--stacks", "in-process"]  # under Wine, each of py-spy's reads stops the job
JOB = """
import os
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
            print(os.getpid(), flush=True)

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
    assert finding["settings"]["num_workers"] <= 2 * os.cpu_count(), finding["settings"]
    assert report["loaders"][0]["cpu_share"] > 0.7, report["loaders"][0]
    assert "__main__" in finding["notes"][0]
    assert any("RAM" in effect for effect in finding["side_effects"])
    assert "__getitem__" in [frame["function"] for frame in finding["stack"]], report["warnings"]
    assert "Traceback" not in gpuflow("report", "plain")
    gpuflow("report", "plain", "--html", "plain.html")


def spawned_workers_are_timed():
    gpuflow("run", *QUICK, "--no-dashboard", "-o", "workers", "guarded.py", "2500", "2")
    report = report_of("workers")
    assert report["loaders"][0]["cpu_share"] > 0.7, report["loaders"][0]
    assert max((one["settings"].get("num_workers", 0) for one in report["findings"]), default=0) <= 2 * os.cpu_count()


def the_dashboard_answers_and_a_stopped_job_gets_its_report():
    job = subprocess.Popen(
        [*GPUFLOW, "run", *QUICK, "-o", "live", "guarded.py", "30000", "0"],
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace",
    )  # fmt: skip
    try:
        url = re.search(r"http://\S+", job.stderr.readline())[0]
        script = psutil.Process(int(job.stdout.readline()))
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
        assert b"gpuflow" in browser.open(url, timeout=45).read()
        assert json.load(browser.open(url.replace("/?", "/report.json?"), timeout=45))["steps"] > 0
        script.kill()
        summary = job.communicate(timeout=20)[1]
    finally:
        job.kill()
    assert "DATA-BOUND" in summary, summary
    assert "Traceback" not in summary, summary


def a_block_is_profiled_from_python():
    block = "import gpuflow\nwith gpuflow.profile('block', stacks='in-process'):\n    main()\n"
    Path("block.py").write_text(JOB + block)
    subprocess.run([sys.executable, "block.py", "300", "0"], check=True, capture_output=True, timeout=120)
    report = report_of("block")
    assert (report["verdict"], report["run"]["state"], len(report["hosts"])) == ("data-bound", "finished", 1)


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
        the_dashboard_answers_and_a_stopped_job_gets_its_report,
        a_block_is_profiled_from_python,
        explain_reads_a_log_that_powershell_wrote,
        a_trace_is_read,
    ):
        if sys.argv[1:] and check.__name__ not in sys.argv:
            continue
        try:
            check()
            print("ok  ", check.__name__, flush=True)
        except Exception as error:
            failed += 1
            print("FAIL", check.__name__, ascii(error)[-1500:], flush=True)
    sys.exit(bool(failed))
