"""A job under gpuflow behaves as it does alone."""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import signal
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import psutil
import pytest
from support import (
    ENV,
    GPUFLOW,
    JOBS,
    answer,
    call,
    command_of,
    gpuflow,
    on_gpus,
    record,
    script,
    start,
    variant,
    wait_until,
)

from gpuflow.cli.main import app
from gpuflow.launch import signals

ON_THE_OLDEST_TORCH = importlib.metadata.version("torch").startswith("2.4.")


def probes_turned_off(recorded):
    """Autograd's graph has no shapes in the oldest torch, so FLOPs cannot be counted there."""
    warnings = [warning for warning in recorded.report["warnings"] if "turned itself off" in warning]
    return [warning for warning in warnings if not (ON_THE_OLDEST_TORCH and "FLOP probe" in warning)]


TRAINING = """
    import copy, functools, hashlib, random, numpy, torch

    class Noisy(torch.utils.data.Dataset):
        def __init__(self): self.as_list, self.as_tuple = Compose([torch.sin, torch.exp]), Compose((torch.cos,))
        def __len__(self): return 400
        def __getitem__(self, index):
            longer = copy.deepcopy(self.as_list)
            longer.transforms.insert(0, torch.neg)
            self.as_list.transforms.append(torch.neg)
            x = self.as_list(longer(torch.randn(8))) + index + random.random() + float(numpy.random.rand())
            return Compose(self.as_tuple.transforms + (self.as_list.transforms.pop(),))(x)

    class Compose:
        def __init__(self, transforms): self.transforms = transforms
        def __call__(self, x): return functools.reduce(lambda x, transform: transform(x), self.transforms, x)

    class Buckets:
        def __iter__(self): return iter(random.sample(range(400), 400))
        def __len__(self): return len(list(iter(self)))

    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(), torch.nn.BatchNorm1d(32))
    optimizer = torch.optim.Adam(model.parameters())
    for workers in (0, 2):
        for x in torch.utils.data.DataLoader(Noisy(), 8, sampler=Buckets(), num_workers=workers):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    print(hashlib.sha256(b"".join(p.numpy().tobytes() for p in model.state_dict().values())).hexdigest())
"""
SIGNAL_COUNTER = """
    import signal, sys, time
    received = []
    signal.signal(int(sys.argv[1]), lambda *_: received.append(1))
    time.sleep(0.5)
    print("ready", flush=True)
    while not received:
        time.sleep(0.05)
    time.sleep(1)
    print("received", len(received))
    sys.exit(7)
"""


@pytest.mark.parametrize("stacks", [variant("py-spy"), "in-process"])
def test_weights_are_bit_identical(stacks, tmp_path):
    job = script(tmp_path, TRAINING)
    recorded = record(tmp_path, job, options=["--stacks", stacks])
    assert recorded.result.stdout == call(sys.executable, job, cwd=tmp_path).stdout != ""
    assert recorded.report["steps"] == 100


@pytest.mark.parametrize("device", [variant("cpu"), "cuda"])
def test_compile_script_lazy_subclass_pickle_profiler_and_chdir(device, tmp_path):
    gpus = int(device == "cuda")
    plain = call(*on_gpus(gpus), sys.executable, JOBS / "features.py", device, cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    recorded = record(tmp_path, JOBS / "features.py", device, gpus=gpus)
    assert recorded.result.stdout == plain.stdout
    assert recorded.report["steps"] == 100
    assert not probes_turned_off(recorded)


@pytest.mark.parametrize("device", [variant("cpu"), "cuda"])
def test_identities_frames_warnings_and_calls_of_the_jobs_code_are_unchanged(device, tmp_path):
    gpus = int(device == "cuda")
    plain = call(*on_gpus(gpus), sys.executable, JOBS / "bystander.py", device, cwd=tmp_path)
    assert plain.returncode == 0, plain.stderr
    recorded = record(tmp_path, JOBS / "bystander.py", device, gpus=gpus)
    assert recorded.result.stdout.splitlines() == plain.stdout.splitlines()
    assert recorded.report["steps"] == 70
    assert not probes_turned_off(recorded)


def test_the_table_lists_every_patch_and_no_class_changes_between_steps(tmp_path):
    found = json.loads(call(*on_gpus(1), sys.executable, JOBS / "patched.py", cwd=tmp_path, check=True).stdout)
    assert found["unlisted"] == found["classes that changed between steps"] == found["left behind"] == []
    assert found["patched"] > 30


def test_no_planted_secret_reaches_the_run_folder_or_an_export(tmp_path):
    job = """
        import os, sys, time, torch
        class Remote:
            files = [f"https://me:planted1@host/{index}.jpg?token=planted2" for index in range(80)]
            def __len__(self): return 80
            def __getitem__(self, index):
                time.sleep(0.01) or dict(token="planted3", url="postgresql://me:planted4@db")
                if index == 79:
                    raise OSError(f"mysql://me:planted5@db refused {os.environ['API_KEY']}, {sys.argv[2]}")
                return torch.ones(8)
        model, password = torch.nn.Linear(8, 8), "planted6"
        for x in torch.utils.data.DataLoader(Remote(), 2, num_workers=1, timeout=len(dict(api_key="planted7")) * 99):
            model(x).sum().backward()
    """
    recorded = record(tmp_path, script(tmp_path, job), "--hf-token", "planted8", env={"API_KEY": "planted9"}, status=1)
    assert "planted5" in recorded.result.stderr  # the job's own output is the job's
    assert 'dict(token="***"' in json.dumps(recorded.report).replace("\\", "")
    formats = next(option for option in app.commands["export"].params if "--format" in option.opts).type.choices
    commands = [*(["export", "-f", kind] for kind in formats), ["report", "--markdown"], ["report", "--html", "a.html"]]
    texts = [gpuflow(*command, recorded.folder, cwd=tmp_path, check=True).stdout.encode() for command in commands]
    files = [file.read_bytes() for file in (tmp_path / "a.html", *recorded.folder.rglob("*")) if file.is_file()]
    assert b"mysql://me:***@db refused ***, ***" in b"".join(files)
    assert not re.findall(rb"planted\d", b"".join([*texts, *files, json.dumps(recorded.report).encode()]))


def test_a_function_that_differs_from_its_source_is_left_alone_and_the_verdict_is_withheld(tmp_path):
    job = """
        import time, torch, gpuflow
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        iterator.__next__ = eval("lambda self, fetch=iterator.__next__: fetch(self)")
        model = torch.nn.Linear(8, 8)
        with gpuflow.profile(stacks="off") as run:
            for x in torch.utils.data.DataLoader(range(30), collate_fn=lambda _: time.sleep(0.02) or torch.ones(8)):
                model(x).sum().backward()
        print(run.report().steps, run.report().verdict, *run.report().warnings)
    """
    printed = call(sys.executable, script(tmp_path, job), cwd=tmp_path).stdout
    assert printed.startswith("30 inconclusive")
    assert "this report lacks the time spent waiting for DataLoaders" in printed


def test_the_compiler_never_traces_a_probe(tmp_path):
    job = """
        import torch
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        @torch.compile(backend="eager")
        def step():
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        for _ in range(25):
            step()
        counters = torch._dynamo.utils.counters
        print(counters["frames"]["total"], dict(counters["stats"]))
    """
    plain = call(sys.executable, script(tmp_path, job), cwd=tmp_path, check=True)
    frames, graphs = record(tmp_path, script(tmp_path, job)).result.stdout.split(maxsplit=1)
    assert plain.stdout.endswith(f" {graphs}")
    if not ON_THE_OLDEST_TORCH:  # whose compiler still looks at what a skipped function calls
        assert int(frames) <= int(plain.stdout.split()[0])


def test_a_crash_keeps_its_message_unless_the_jobs_own_code_would_make_it():
    from gpuflow.probes.core.safety import message_of

    class Loud(Exception):
        def __str__(self):
            raise AssertionError

        __repr__ = __str__

    for error in (AssertionError((3, [4])), subprocess.CalledProcessError(1, ["false"]), KeyError("label")):
        assert message_of(error) == str(error)
    assert message_of(Loud("text")) == message_of(ValueError("text", [Loud()])) == "text"


def test_streams_arguments_and_exit_status_pass_through(tmp_path):
    job = script(tmp_path, "import sys; print(sys.stdin.read().upper(), sys.argv[1:], __name__); sys.exit(3)")
    result = gpuflow("run", job.name, "--port", "x", "--", "-o", cwd=tmp_path, input="hello")
    assert (result.returncode, result.stdout) == (3, "HELLO ['--port', 'x', '--', '-o'] __main__\n")
    assert "saw no import of torch" in " ".join(result.stderr.split())
    assert "\x1b" not in result.stderr


def test_a_module_and_a_shell_script_are_probed(tmp_path):
    script(tmp_path, TRAINING)
    shell = script(tmp_path, "cd .\npython -m job\n", "job.sh")
    assert record(tmp_path, "bash", shell).report["steps"] == 100


def matching(text):
    """As `pkill -f` does, among the processes of one run."""

    def send(pid, number):
        for process in (launcher := psutil.Process(pid), *launcher.children()):
            with contextlib.suppress(psutil.NoSuchProcess):
                if text in " ".join(process.cmdline()) and process.name() != "py-spy":
                    process.send_signal(number)

    return send


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, variant(signal.SIGUSR1), variant(signal.SIGHUP)])
@pytest.mark.parametrize("send", [os.kill, os.killpg, matching("job.py"), matching("python"), matching("--no-dash")])
def test_a_signal_arrives_exactly_once(number, send, tmp_path):
    with start(
        GPUFLOW, "run", "--no-dashboard", script(tmp_path, SIGNAL_COUNTER), int(number), cwd=tmp_path
    ) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        send(launcher.pid, number)
        assert (launcher.communicate()[0], launcher.returncode) == ("received 1\n", 7)


def test_a_signal_that_missed_the_launcher_does_not_hide_the_next(tmp_path):
    job = script(
        tmp_path, "import signal, time; signal.signal(10, lambda *_: print(flush=True)); print(); time.sleep(30)"
    )
    with start(GPUFLOW, "run", "--", "python", "-u", job, cwd=tmp_path) as launcher:
        launcher.stdout.readline()
        wait_until(
            lambda: sum("job.py" in " ".join(command_of(one)) for one in psutil.Process(launcher.pid).children()) == 2
        )
        for child in psutil.Process(launcher.pid).children():
            if "job.py" in " ".join(command_of(child)):
                child.send_signal(signal.SIGUSR1)
        launcher.stdout.readline()
        launcher.terminate()
        launcher.communicate()
    assert launcher.returncode == -signal.SIGTERM


SIGNALS = [signal.SIGUSR1, signal.SIGTERM, signal.SIGURG, signal.SIGRTMIN]
NAMES_ITS_SIGNALS = f"""
    import os, select, signal
    for number in {[*map(int, SIGNALS), int(signal.SIGUSR2)]}:
        signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
    print(flush=True)
    while not select.select([0], [], [], 0.1)[0]:  # Python can miss a signal that comes just before it blocks.
        pass
"""


@contextlib.contextmanager
def job_that_names_its_signals(tmp_path):
    with start(GPUFLOW, "run", script(tmp_path, NAMES_ITS_SIGNALS), cwd=tmp_path) as launcher:
        launcher.stdout.readline()
        wait_until(lambda: list(tmp_path.glob("gpuflow-runs/*/nodes/*/events.jsonl")))
        yield launcher
        assert launcher.communicate("")[0] == ""


def idle_shells(launcher):
    return [child for child in psutil.Process(launcher.pid).children() if "/bin/sh" in command_of(child)]


def assert_each_arrives(launcher, send, numbers):
    for number in numbers:
        send(launcher.pid, number)
        assert int(launcher.stdout.readline()) == number


def assert_no_repeat_follows(launcher):
    """The launcher relays signals in order, so any repeat would come before these. The second ends the burst."""
    assert_each_arrives(launcher, os.kill, [signal.SIGUSR2] * 2)


def test_signals_in_quick_succession_each_arrive_once(tmp_path):
    with job_that_names_its_signals(tmp_path) as launcher:
        assert_each_arrives(launcher, os.killpg, SIGNALS * 3)
        assert_no_repeat_follows(launcher)
        assert_each_arrives(launcher, os.kill, SIGNALS * 2)


@pytest.mark.parametrize("send", [os.killpg, matching("job.py")])
def test_repeated_signals_arrive_once_each_on_a_busy_machine(send, tmp_path):
    """The kernel merges the repeats for a process that it does not run in between, which stopping one imitates."""
    with job_that_names_its_signals(tmp_path) as launcher:
        shells = idle_shells(launcher)
        assert len(shells) == 2
        for shell in shells:
            shell.suspend()
        wait_until(lambda: all(shell.status() == psutil.STATUS_STOPPED for shell in shells))
        assert_each_arrives(launcher, send, SIGNALS * 3)
        for shell in shells:
            shell.resume()
        assert_no_repeat_follows(launcher)
        assert_each_arrives(launcher, os.kill, SIGNALS)


def test_signals_arrive_once_after_the_idle_shells_were_killed(tmp_path):
    def catches_signals(shell):
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{shell.pid}/status").read_text())[1]
        return int(caught, 16) >> (signal.SIGRTMIN - 1) & 1

    with job_that_names_its_signals(tmp_path) as launcher:
        killed = idle_shells(launcher)
        commands = sorted(map(command_of, killed))
        for shell in killed:
            shell.kill()
        wait_until(lambda: sum(catches_signals(one) for one in idle_shells(launcher) if one not in killed) == 2, 20)
        assert sorted(map(command_of, idle_shells(launcher))) == commands
        assert_each_arrives(launcher, os.killpg, SIGNALS)
        assert_no_repeat_follows(launcher)


def test_a_repeat_that_the_launcher_handles_after_the_witness_is_not_passed_on(tmp_path, monkeypatch):
    """The relay's pauses drive the events, so that their order is certain."""
    repeated, other, to_the_launcher_alone = signal.SIGUSR1, signal.SIGTERM, signal.SIGUSR2
    answers = iter([{repeated}, {other}])
    arrivals = iter([[other], [repeated], [to_the_launcher_alone]])
    received, wake = os.pipe()
    with start(sys.executable, script(tmp_path, NAMES_ITS_SIGNALS), cwd=tmp_path) as job, open(wake, "wb", 0) as pipe:
        job.stdout.readline()
        relay = object.__new__(signals.SignalRelay)  # without taking over the signals of the test's own process
        relay._job, relay._witnessed = job, lambda numbers, since: next(answers, set())

        def pause(seconds):
            pipe.write(bytes(numbers)) if (numbers := next(arrivals, None)) else pipe.close()

        monkeypatch.setattr(signals, "time", types.SimpleNamespace(monotonic=lambda: 0.0, sleep=pause))
        pipe.write(bytes([repeated]))
        relay._relay(received)
        assert (int(job.stdout.readline()), job.communicate("")[0]) == (to_the_launcher_alone, "")
    os.close(received)


def test_death_by_a_signal_is_passed_up(tmp_path):
    recorded = record(tmp_path, "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert "No steps were recorded" in recorded.report["reason"]


@pytest.mark.parametrize("colour", [True, False])
def test_the_job_keeps_the_terminal(colour, tmp_path):
    job = script(tmp_path, "import os; print('tty', os.isatty(0), os.isatty(1), os.tcgetpgrp(0) == os.getpgrp())")
    environment = {**ENV, "TERM": "xterm", "NO_COLOR": "" if colour else "1"}
    controller, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    subprocess.run(["setsid", "--ctty", "--wait", GPUFLOW, "run", job], cwd=tmp_path, env=environment, **streams)
    screen = os.read(controller, 65536).decode()
    assert "tty True True True" in screen
    assert ("\x1b[" in screen) == colour


def test_the_users_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "import builtins; builtins.mark = 'mine'", "sitecustomize.py")
    job = script(tmp_path, "import sys, sitecustomize; print(mark, sitecustomize.__file__, sys.path)")
    environment = {"PYTHONPATH": str(tmp_path)}
    expected = call(sys.executable, job, cwd=tmp_path, env=environment).stdout
    assert record(tmp_path, job, env=environment).result.stdout == expected != ""


def test_a_job_in_an_environment_without_gpuflow(tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", "other", cwd=tmp_path, check=True)
    (packages,) = (tmp_path / "other").glob("lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if not entry.name.startswith(("gpuflow", "__editable__", "psutil", "msgspec", "pynvml", "rich", "click")):
            (packages / entry.name).symlink_to(entry.path)
    python = tmp_path / "other/bin/python"
    assert call(python, "-c", "import gpuflow", cwd=tmp_path).returncode
    assert record(tmp_path, python, script(tmp_path, TRAINING)).report["steps"] == 100


def test_a_missing_internal_turns_off_one_probe(tmp_path):
    job = """
        import torch
        from harness import Samples, train
        del torch._C._cuda_attach_out_of_memory_observer
        torch.cuda.Stream.synchronize = torch._C._CudaStreamBase.synchronize
        train(torch.utils.data.DataLoader(Samples(240), 8), ms=20)
        torch.cuda.synchronize()
    """
    report = record(tmp_path, script(tmp_path, job), gpus=1).report
    assert (report["steps"], report["model"]["compute_ms"] > 19) == (30, True)
    assert [warning.split(" probe")[0] for warning in report["warnings"]] == ["The out-of-memory", "The copy"]


def test_no_batch_is_kept_and_cuda_is_not_started(tmp_path):
    job = """
        import gc, weakref, torch
        gc.disable()
        model = torch.nn.Linear(8, 8)
        optimizer, references = torch.optim.SGD(model.parameters(), 0.1), []
        for x in torch.utils.data.DataLoader(torch.ones(80, 8), 4):
            model(x).sum().backward()
            optimizer.step()
            references.append(weakref.ref(x))
        references.append(weakref.ref(model))
        del x, model
        print(sum(reference() is not None for reference in references[1:]), torch.cuda.is_initialized())
    """
    assert record(tmp_path, script(tmp_path, job), gpus=1).result.stdout == "0 False\n"


def test_an_error_from_a_signal_handler_is_the_jobs():
    from gpuflow.probes.core import safety

    def handler(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(TimeoutError):
            safety.guarded("pause")(lambda: signal.raise_signal(signal.SIGUSR2))()
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert "pause" not in safety.failed


def test_set_changes_the_loader_but_not_an_iterable_datasets_workers(tmp_path):
    job = """
        from torch.utils.data import DataLoader, IterableDataset
        class Stream(IterableDataset):
            def __iter__(self): return iter(range(8))
        print(DataLoader(range(8), 2, False, None, None, 0).num_workers, DataLoader(Stream()).num_workers)
    """
    options = ["--set", "num_workers=2", "--set", "persistent_workers=true"]
    assert record(tmp_path, script(tmp_path, job), options=options).result.stdout == "2 0\n"


def test_profile_records_a_part_of_a_script_and_leaves_no_patch(tmp_path):
    job = """
        import time, torch, gpuflow
        from torch.utils.data import DataLoader, dataloader

        def patchable():
            fetch = dataloader._BaseDataLoaderIter.__next__
            return [torch.nn.Module.__call__, torch.autograd.backward, DataLoader.__init__, torch.save, fetch]

        class Rows:
            def __len__(self): return 120
            def __getitem__(self, index): return time.sleep(0.005) or torch.ones(8)

        model, loader, before = torch.nn.Linear(8, 8), DataLoader(Rows(), 4, num_workers=1), patchable()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def epoch(batches):
            for x in batches:
                model(x).sum().backward()
                optimizer.step()

        for batches in (loader, gpuflow.instrument([torch.ones(8)] * 12)):
            with gpuflow.profile() as run:
                epoch(batches)
            epoch(batches)
            print(run.report().steps, len(batches), patchable() == before)
        report = gpuflow.load_report(sorted(run.folder.parent.glob("2*"))[0])
        print(report["verdict"], report.loaders[0].load_ms >= 20, "</table>" in report._repr_html_())
        print(gpuflow.instrument(loader) is loader)
    """
    result = call(sys.executable, script(tmp_path, job), cwd=tmp_path)
    assert result.stdout == "30 30 True\n12 12 True\ndata-bound True True\nTrue\n", result.stderr
    assert [run["state"] for run in answer("list", cwd=tmp_path)] == ["finished", "finished"]


def test_profile_sees_iterators_and_workers_from_before_the_block(tmp_path):
    job = """
        import time, torch, gpuflow
        class Rows:
            def __len__(self): return 80
            def __getitem__(self, index): return time.sleep(0.005) or torch.ones(8)
        model = torch.nn.Linear(8, 8)
        lasting = torch.utils.data.DataLoader(Rows(), 4, num_workers=1, persistent_workers=True)
        for batches in (iter(torch.utils.data.DataLoader(Rows(), 4)), lasting, lasting):
            with gpuflow.profile(stacks="off") as run:
                for x in batches:
                    model(x).sum().backward()
            print(run.report().verdict, len(run.report().loaders), len(run.report().findings) > 0)
    """
    result = call(sys.executable, script(tmp_path, job), cwd=tmp_path)
    assert result.stdout == "data-bound 1 True\n" * 3, result.stderr


def test_an_instrumented_iterable_behaves_as_itself():
    import gpuflow

    class Epochs(list):
        epoch = 0

    wrapped = gpuflow.instrument(batches := Epochs([4, 5]))
    wrapped.epoch = 3
    assert (batches.epoch, wrapped[1], list(wrapped), next(gpuflow.instrument(iter(batches)))) == (3, 5, [4, 5], 4)
