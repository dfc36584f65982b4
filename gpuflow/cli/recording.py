"""Commands that record a job: run, attach and demo."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuflow import units
from gpuflow.cli import arguments
from gpuflow.cli.output import say, show_summary
from gpuflow.errors import GpuflowError
from gpuflow.record.environment import STACK_SOURCES, TRACKER_NAMES

if TYPE_CHECKING:
    from gpuflow.launch.node import Options
    from gpuflow.results import Report

BRIEF_ATTACH = 30.0  # seconds. The summary then follows too soon for a word on the verdict before it.


@click.command(cls=arguments.FromEnvironment, context_settings=arguments.TAKES_COMMAND)
@arguments.command
@arguments.output
@arguments.no_dashboard
@arguments.port
@arguments.allow_host
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Give every DataLoader this argument, such as num_workers=4.",
)
@click.option("--join", is_flag=True, help="Share the folder of -o with the job's other machines.")
@click.option(
    "--stacks", type=click.Choice(STACK_SOURCES), default=STACK_SOURCES[0], help="How to find the job's lines."
)
@click.option("--memory-trace", is_flag=True, help="Record the line of every GPU allocation.")
@click.option("--disk-cap", metavar="SIZE", default="256MiB", help="For each process. Beyond it, less is stored.")
@arguments.source
@click.option(
    "--log-to", "trackers", multiple=True, type=arguments.ChoiceList(list(TRACKER_NAMES)),
    help="Add gpuflow's figures to the job's own run in this tracker. May be repeated.",
)  # fmt: skip
@arguments.gpu_price
def run(
    command: tuple[str, ...], output: Path | None, no_dashboard: bool, port: int, settings: tuple[str, ...], join: bool,
    stacks: str, memory_trace: bool, disk_cap: str, sources: tuple[str, ...], hosts: tuple[str, ...],
    trackers: tuple[str, ...], gpu_price: float | None,
) -> None:  # fmt: skip
    """Run a command unchanged, and say what its GPU waits for."""
    from gpuflow.launch.node import Options
    from gpuflow.launch.signals import exit_as

    if join and output is None:
        raise GpuflowError("--join needs -o with a folder that all nodes share.")
    options = Options(
        "run",
        stacks,
        memory_trace,
        arguments.parse_settings(settings),
        disk_cap=max(1, units.parse_size(disk_cap)),
        sources=sources,
        gpu_price=gpu_price,
        trackers=tuple(dict.fromkeys(trackers)),
    )
    status, _ = _record(list(command), output, options, None if no_dashboard else port, join, hosts)
    exit_as(status)


def _record(
    words: list[str],
    output: Path | None,
    options: Options,
    port: int | None,
    join: bool = False,
    hosts: tuple[str, ...] = (),
) -> tuple[int, Report | None]:
    from gpuflow.launch.command import resolve_command
    from gpuflow.launch.job import run_job
    from gpuflow.launch.node import NodeFolder
    from gpuflow.launch.reporter_host import ReporterHost, require_trackers
    from gpuflow.record.folders import create_run

    command = resolve_command(words)
    require_trackers(options.trackers, command, say)
    folder = create_run(output, words, join)
    node = NodeFolder(folder, options)
    reporter, alarm = ReporterHost(node, say), _HangAlarm(folder)

    def hear(note: str) -> None:
        reporter.hear(note)
        alarm(note)

    with _dashboard(folder, port, hosts) as job_ended:
        with closing(reporter):
            status = run_job(command, node, say, hear)
        job_ended()
        for sentence in () if join else reporter.unlogged():  # of several machines, as a rule only one has the tracker
            say(sentence)
        return status, _summarise(folder)


@contextmanager
def _dashboard(folder: Path, port: int | None, hosts: tuple[str, ...] = ()) -> Iterator[Callable[[], None]]:
    from gpuflow.launch.dashboard_host import DashboardHost

    host = None
    try:
        host = None if port is None else DashboardHost(folder, port, hosts)
    except GpuflowError as error:
        say(f"No dashboard. {error}")
    if host:
        if port and port != host.address.port:
            say(f"Port {port} is not available, so the dashboard has another.")
        say(f"Dashboard: {host.address.url}")
        say(host.address.forwarding)
    say(f"In another terminal: gpuflow top {shlex.quote(str(folder))}")
    try:
        yield host.job_ended if host else lambda: None
    finally:
        if host:
            host.close()


class _HangAlarm:
    """Every stalled rank sends a note. The first starts a short wait for the others."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._waiting = folder, False

    def __call__(self, note: str) -> None:
        import threading

        if note == "stall" and not self._waiting:
            self._waiting = True
            timer = threading.Timer(2.0, self._tell)
            timer.daemon = True
            timer.start()

    def _tell(self) -> None:
        from contextlib import suppress

        from gpuflow.advice.narrative import hang_of
        from gpuflow.analysis.facts.hang import find_hang
        from gpuflow.record.reader import Run

        with suppress(GpuflowError):
            if hang := find_hang(Run(self._folder)):
                say(hang_of(hang).summary)
        self._waiting = False


def _summarise(folder: Path) -> Report | None:
    """Whatever goes wrong here, the job's exit status stands."""
    try:
        from gpuflow.advice.advise import advise

        report = advise(folder, has_just_ended=True).report
        show_summary(report)
    except Exception as error:
        say(f"No report. {error if isinstance(error, GpuflowError) else repr(error)}")
        return None
    return report


@click.command()
@click.argument("pid", type=arguments.COUNT)
@arguments.output
@click.option("--seconds", "--duration", type=arguments.Number(0.1), help="Stop after this long. Default: at Ctrl-C.")
@arguments.no_dashboard
@arguments.port
@arguments.gpu_price
def attach(
    pid: int, output: Path | None, seconds: float | None, no_dashboard: bool, port: int, gpu_price: float | None
) -> None:
    """Say what the GPU waits for in a job that is already running. PID may be a launcher's, such as torchrun's."""
    import signal
    import threading

    from gpuflow.launch.node import NodeFolder, Options
    from gpuflow.launch.reporter_host import ReporterHost
    from gpuflow.launch.watch import watch
    from gpuflow.record.folders import create_run
    from gpuflow.samplers.survey import command_of

    command = command_of(pid)
    folder, stop = create_run(output, command), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    say(f"Sampling process {pid}. Ctrl-C stops this, and leaves the job running.")
    node = NodeFolder(folder, Options(mode="attach", gpu_price=gpu_price))
    with _dashboard(folder, None if no_dashboard else port) as job_ended:
        with closing(ReporterHost(node, say)) as reporter:
            if seconds is None or seconds > BRIEF_ATTACH:
                reporter.hear("rank")
            if not watch(node, pid, say, stop, seconds):
                say(f"Process {pid} has ended, so this is about the time until then.")
        job_ended()
        _summarise(folder)


@click.command()
@arguments.no_dashboard
@arguments.port
def demo(no_dashboard: bool, port: int) -> None:
    """Profile a small CNN with a slow loader, then again with the advice applied."""
    import importlib.util
    import shutil

    from gpuflow.launch.node import Options
    from gpuflow.record.folders import make_runs_folder

    if missing := [
        name for name, module in (("torch", "torch"), ("pillow", "PIL")) if not importlib.util.find_spec(module)
    ]:
        raise GpuflowError(f"The demo needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    # Copied out of the package, so that its lines count as the user's code, and can be edited.
    home = make_runs_folder() / "demo"
    home.mkdir(exist_ok=True)
    original, script = Path(__file__).parent.parent / "demo" / "train.py", home / "train.py"
    if not script.exists():
        shutil.copyfile(original, script)
    elif script.read_bytes() != original.read_bytes():
        say(f"Using your copy in {script}. Delete it to get the original back.")
    command = [sys.executable, os.path.relpath(script), os.path.relpath(home / "photos")]
    say("First, the script as it is written.")
    status, before = _record(command, None, Options(), None if no_dashboard else port)
    usable = (one for one in before.findings if one.settings or "resize-once" in one.remedies) if before else iter(())
    if status or not before or not (advice := next(usable, None)):
        say("The demo's job failed." if status else "No change would help on this machine, so there is no second run.")
        sys.exit(1 if status else 0)
    print(file=sys.stderr)
    if advice.settings:
        say(f"Now the same script with {' '.join(f'--set {name}={value}' for name, value in advice.settings.items())}.")
    else:
        from gpuflow.demo.small_copies import save_small_copies

        command[-1] = os.path.relpath(save_small_copies(home / "photos", home / "small"))
        say(f"Now the same script on smaller copies of the photos, in {command[-1]}.")
    status, after = _record(command, None, Options(overrides=advice.settings), None if no_dashboard else port)
    if status or not (after and after.step_ms and before.step_ms):
        sys.exit(1)
    print(file=sys.stderr)
    predicted = f"Predicted {units.ratio(advice.predicted_speedup)}" if advice.predicted_speedup else "No prediction"
    say(f"{predicted}, measured {units.ratio(before.step_ms / after.step_ms)}.")
    say(f"See it: gpuflow dashboard {Path(before.run.folder).name}")
