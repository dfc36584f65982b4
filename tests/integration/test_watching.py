"""`top` in a real terminal, `attach` on live jobs, the real trackers, and options from the environment."""

import contextlib
import json
import os
import re
import sys
import termios
import time

import pexpect
import pyte
import pytest
from support import ENV, GPUFLOW, TORCHRUN, WORKLOADS, answer, call, gpuflow, on_gpus, record, script, start, wait_until
from synthetic import write_run

ESCAPES = "\x1b]0;taken\x07\x1b[2J"
SLOW = """
import os, sys, time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.zeros(8)

model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def steps():
    for step, x in enumerate(torch.utils.data.DataLoader(Slow(), 4)):
        model(x).sum().backward()
        optimizer.step()
        yield step
"""
UNTIL_TOLD = SLOW + "for step in steps():\n    if os.path.exists('stop'): break\n"


class Terminal:
    """A pseudo-terminal, and an emulator that draws what is written to it."""

    def __init__(self, *arguments, cwd, rows=24, columns=80, **variables):
        self.screen, self.written = pyte.Screen(columns, rows), b""
        self._stream = pyte.ByteStream(self.screen)
        env = {**ENV, "TERM": "xterm-256color", "LANG": "C.UTF-8", **variables}
        self.program = pexpect.spawn(GPUFLOW, list(map(str, arguments)), cwd=cwd, env=env, dimensions=(rows, columns))

    def lines(self):
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            while data := self.program.read_nonblocking(1 << 16, 0.05):
                self.written += data
                self._stream.feed(data)
        return self.screen.display

    def shows(self, *texts):
        return wait_until(lambda: all(text in "\n".join(self.lines()) for text in texts))

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        self.screen.reset()
        self.program.setwinsize(rows, columns)

    def leave(self, key):
        self.program.send(key)
        wait_until(lambda: self.lines() and not self.program.isalive())
        return self.program.exitstatus


def test_top_follows_a_live_run_and_a_resize_and_gives_the_terminal_back(tmp_path):
    with start(GPUFLOW, "run", "--no-dashboard", "-o", "my run", script(tmp_path, UNTIL_TOLD), cwd=tmp_path) as job:
        try:
            assert job.stderr.readline().endswith(f"gpuflow top '{tmp_path / 'my run'}'\n")
            terminal = Terminal("top", "my run", cwd=tmp_path)
            terminal.shows("DATA-BOUND", "num_workers=", "time.sleep(0.005)", "CPU load", "live", "Press q")
            for rows, columns in ((40, 120), (4, 24), (24, 80)):
                terminal.resize(rows, columns)
                terminal.shows("DATA-BOUND")
                assert rows < 24 or wait_until(
                    lambda: terminal.lines()[0][-1] != " " and "live" in terminal.lines()[0][-16:]
                )
            settled = job.stderr.readline()
        finally:
            (tmp_path / "stop").touch()
        assert settled.startswith("gpuflow: DATA-BOUND so far.") and "so far" not in job.communicate()[1]
    terminal.shows("finished")
    assert terminal.leave("q") == 0 and b"\x1b[?1049l" in terminal.written and b"\x1b[?25h" in terminal.written
    assert termios.tcgetattr(terminal.program.child_fd)[3] & termios.ECHO


@pytest.mark.parametrize("variables", [{"NO_COLOR": "1"}, {"PYTHONIOENCODING": "ascii"}])
def test_top_works_in_a_plain_terminal_and_no_name_steers_it(variables, tmp_path):
    run = write_run(tmp_path / "run", host=0.02, host_function=f"{ESCAPES}log")
    terminal = Terminal("top", run, cwd=tmp_path, **variables)
    terminal.shows("HOST-BOUND", "GPU 0", "]0;taken")
    colours = {cell.fg for row in terminal.screen.buffer.values() for cell in row.values()}
    assert (colours == {"default"}) == ("NO_COLOR" in variables) and terminal.screen.title == ""
    assert terminal.leave("\x03") == 0 and b"Traceback" not in terminal.written
    once = gpuflow("top", run, "--once", cwd=tmp_path, env=variables).stdout
    assert "HOST-BOUND" in once and "\x1b" not in once and len(once.splitlines()) <= 24


@pytest.mark.alone
def test_attach_names_the_line_inside_a_worker_for_every_rank_under_a_launcher(tmp_path):
    source = """
        import time, torch, torch.distributed as dist
        from harness import Samples, train
        dist.init_process_group("nccl")
        torch.cuda.set_device(dist.get_rank())
        def read_remote(index):
            time.sleep(0.01 * dist.get_rank())
            return torch.zeros(8)
        loader = torch.utils.data.DataLoader(Samples(10**6, read_remote), 8, num_workers=2)
        train(loader, ms=10, after=lambda step, loss: step == 3 and open("ready", "w").close())
    """
    attaching = sys.executable, WORKLOADS / "attaching.py", "ready", 8, "run"
    result = call(*on_gpus(2), *attaching, *TORCHRUN, script(tmp_path, source), cwd=tmp_path)
    assert "DATA-BOUND" in result.stderr and "wait for rank 1" in gpuflow("top", "run", cwd=tmp_path).stdout
    report = answer("report", "run", cwd=tmp_path)
    finding = report["findings"][0]
    assert [rank["device"] for rank in report["ranks"]] == ["GPU 0", "GPU 1"] and report["straggler_rank"] == 1
    assert (
        finding["settings"]["num_workers"] > 2 and finding["stack"][0]["source"] == "time.sleep(0.01 * dist.get_rank())"
    )


def test_attach_never_stops_the_job_and_says_when_it_ends_or_its_file_was_edited(tmp_path):
    source = SLOW + "for step in steps():\n    step or print(flush=True)\n    if os.path.exists('stop'): break\n"
    with start(sys.executable, file := script(tmp_path, source), cwd=tmp_path) as job:
        job.stdout.readline()
        os.utime(file, (time.time() + 60,) * 2)
        with start(GPUFLOW, "attach", job.pid, "--no-dashboard", "-o", "run", cwd=tmp_path) as attach:
            wait_until(lambda: list(tmp_path.glob("run/nodes/*/stacks.bin")))
            for _ in range(500):
                with open(f"/proc/{job.pid}/status") as status:
                    fields = dict(line.split(":\t", 1) for line in status)
                assert fields["State"][0] not in "tT" and fields["TracerPid"] == "0\n"
                time.sleep(0.005)
            (tmp_path / "stop").touch()
            assert f"Process {job.pid} has ended" in attach.communicate()[1] and attach.returncode == 0
    report = answer("report", "run", cwd=tmp_path)
    assert any("job.py has changed since" in text for text in report["warnings"])
    assert [report["lines"][0]["stack"][0][key] for key in ("function", "source")] == ["__getitem__", ""]


def test_attach_names_why_it_cannot_read_a_process(tmp_path):
    with start("sleep", 60, cwd=tmp_path) as other, start(sys.executable, "-c", "input()", cwd=tmp_path) as python:
        refused = gpuflow("attach", other.pid, cwd=tmp_path)
        assert refused.returncode == 2 and "is sleep, which is not Python" in refused.stderr
        as_another = f"import os; from gpuflow.cli.main import main; os.geteuid = lambda: {os.getuid() + 1}; main()"
        refused = call(sys.executable, "-c", as_another, "attach", python.pid, cwd=tmp_path)
        assert refused.returncode == 2 and "belongs to another user" in refused.stderr and not list(tmp_path.iterdir())
        unread = call(
            sys.executable, WORKLOADS / "no_ptrace.py", GPUFLOW, "attach", python.pid, "--seconds", 3, cwd=tmp_path
        )
        assert "SYS_PTRACE" in unread.stderr and "INCONCLUSIVE" in unread.stderr
        other.kill()
        python.kill()


TRACKED = (
    SLOW
    + """
import glob, json, mlflow, tensorboardX, wandb
if "X" in sys.argv:
    import keras  # on TensorFlow, so that its probes start beside torch's
from torch.utils.tensorboard import SummaryWriter

writer = (tensorboardX.SummaryWriter if "X" in sys.argv else SummaryWriter)("board", flush_secs=1)
run, client = wandb.init(), mlflow.MlflowClient()
own = client.create_run("0").info.run_id
def has_arrived():
    writer.flush()
    on_the_board = any(b"gpuflow/step_ms" in open(file, "rb").read() for file in glob.glob("board/*"))
    return on_the_board and "gpuflow/verdict" in client.get_run(own).data.tags and "gpuflow/verdict" in run.summary
rows, left = 0, 3
for step in steps():
    if step % 10 == 0:
        writer.add_scalar("loss", 1.0, rows)
        client.log_metric(own, "loss", 1.0, step=rows)
        wandb.log({"loss": 1.0}, **({"step": rows} if "X" in sys.argv else {}))
        rows, left = rows + 1, left - has_arrived()
        if not left: break
writer.close()
wandb.finish()
print(json.dumps({"rows": rows, "metrics": client.get_run(own).data.metrics, "tags": client.get_run(own).data.tags}))
"""
)
READ_BACK = """
import glob, json, struct
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from wandb.proto import wandb_internal_pb2

(file,) = glob.glob("board/*")
points = [(value.tag, event.step) for event in LegacyEventFileLoader(file).Load() for value in event.summary.value]
# W&B's file is a LevelDB log: blocks of 32 KiB, in which a record may come in several parts.
data, at, record, rows = open(*glob.glob("wandb/offline-*/*.wandb"), "rb").read(), 7, b"", []
while (at := at + (32768 - at % 32768) * (32768 - at % 32768 < 7)) + 7 <= len(data):
    size, kind = struct.unpack_from("<HB", data, at + 4)
    record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
    if kind in (1, 4):
        parsed, record = wandb_internal_pb2.Record.FromString(record), b""
        if parsed.HasField("history"):
            items = parsed.history.item
            rows.append({one.key or ".".join(one.nested_key): json.loads(one.value_json) for one in items})
print(json.dumps({"tags": [tag for tag, _ in points], "repeats": len(points) - len(set(points)), "rows": rows}))
"""
LOCAL = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


@pytest.mark.parametrize("variant", [(), ("X",)], ids=["counted steps", "given steps and tensorboardX"])
def test_figures_reach_each_tracker_and_leave_the_jobs_own_steps_alone(variant, tmp_path):
    env = {
        **LOCAL,
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "GPUFLOW_LOG_TO": "tensorboard,wandb mlflow",
        "KERAS_BACKEND": "tensorflow",
    }
    run = record(tmp_path, script(tmp_path, TRACKED), *variant, env=env)
    said, stored = json.loads(run.result.stdout), json.loads(call(sys.executable, "-c", READ_BACK, cwd=tmp_path).stdout)
    wanted = {"loss", "gpuflow/step_ms", "gpuflow/breakdown/data", "gpuflow/samples_per_second"}
    assert (
        wanted <= set(stored["tags"])
        and wanted <= set(said["metrics"])
        and any(wanted <= set(row) for row in stored["rows"])
    )
    assert said["tags"]["gpuflow/verdict"] == "data-bound" and "gpuflow/verdict/text_summary" in stored["tags"]
    assert [(row["_step"], row["loss"]) for row in stored["rows"]] == [(step, 1) for step in range(said["rows"])]
    assert stored["repeats"] == 0 and not re.search("gpuflow: (Nothing was logged|Logging to)", run.result.stderr)


def test_a_tracker_that_fails_or_hangs_neither_fails_nor_holds_the_job(tmp_path):
    source = (
        SLOW
        + """
import glob, mlflow, threading
from torch.utils.tensorboard import SummaryWriter

class Hanging(mlflow.MlflowClient):
    def log_batch(self, *args, **kwargs):
        hung.set()
        threading.Event().wait()

def refuse(*args):
    raise OSError("the disk is full")

hung, writer = threading.Event(), SummaryWriter("board")
writer.file_writer.add_summary = refuse
Hanging().create_run("0")
for step in steps():
    if hung.is_set() and b"Logging to" in open(*glob.glob("run0/nodes/*/events.jsonl"), "rb").read(): break
print("done")
"""
    )
    env = {**LOCAL, "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    options = [word for name in ("tensorboard", "mlflow", "wandb") for word in ("--log-to", name)]
    result = record(tmp_path, script(tmp_path, source), options=options, env=env).result
    assert result.stdout == "done\n" and "Nothing was logged to W&B" in result.stderr
    assert "MLflow had taken none" in result.stderr and "Nothing was logged to MLflow" not in result.stderr
    assert "gpuflow: Logging to TensorBoard failed (OSError: the disk is full)" in result.stderr


def test_a_tracker_that_is_not_installed_is_refused_before_the_job_starts(tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "bare", cwd=tmp_path)
    (tmp_path / "wandb").mkdir()  # as W&B leaves in the working folder
    result = gpuflow("run", "--log-to", "wandb", "--", "bare/bin/python", "-c", "print('started')", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "") and "W&B is not installed for bare/bin/python" in result.stderr
    assert not (tmp_path / "gpuflow-runs").exists()


def test_options_come_from_the_environment_and_the_command_line_wins(tmp_path):
    env = {"GPUFLOW_OUTPUT": "chosen", "GPUFLOW_NO_DASHBOARD": "1", "GPUFLOW_STACKS": "in-process", "GPUFLOW_PORT": ""}
    env |= {"GPUFLOW_SET": "num_workers=1 prefetch_factor=3", "GPUFLOW_GPU_PRICE": "3", "GPUFLOW_DISK_CAP": "1GiB"}
    source = (
        "import torch\nfrom harness import Samples, train\ntrain(torch.utils.data.DataLoader(Samples(200), 8), ms=5)"
    )
    result = gpuflow("run", "--stacks", "off", script(tmp_path, source), cwd=tmp_path, gpus=1, env=env)
    report = answer("report", "chosen", cwd=tmp_path)
    assert "Dashboard" not in result.stderr and (report["run"]["stack_source"], report["cost"]["price"]) == ("off", 3)
    assert report["run"]["overrides"] == {"num_workers": 1, "prefetch_factor": 3}
    refused = gpuflow("run", "true", cwd=tmp_path, env={"GPUFLOW_PORT": "http"})
    assert refused.returncode == 2 and "GPUFLOW_PORT" in refused.stderr
