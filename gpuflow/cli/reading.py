"""Commands that read stored runs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpuflow.cli import arguments
from gpuflow.cli.arguments import PATH, Number
from gpuflow.cli.output import emit, say, show, show_summary, write_private
from gpuflow.errors import GpuflowError

if TYPE_CHECKING:
    from gpuflow.advice.advise import AdvisedRun

FORMATS = ("perfetto", "speedscope", "csv", "prometheus", "flat")


def _analysis(*names: str | None, sources: tuple[str, ...] = (), gpu_price: float | None = None) -> AdvisedRun:
    from gpuflow.advice.advise import advise_on
    from gpuflow.analysis.cost import at_price

    analysis = advise_on(names, [os.path.abspath(path) for path in sources])
    if gpu_price is not None and analysis.report.cost:
        analysis.report.cost = at_price(analysis.report.cost, gpu_price)
    return analysis


@click.command("import")
@click.argument("traces", nargs=-1, required=True, type=PATH, metavar="TRACE...")
@arguments.output
def import_traces(traces: tuple[Path, ...], output: Path | None) -> None:
    """Make a run from torch.profiler traces: files or a folder, with one trace for each rank."""
    from gpuflow.advice.advise import advise
    from gpuflow.importers import run_folder

    show_summary(advise(run_folder.import_traces(traces, output)).report)


@click.command()
@arguments.run_or_traces
@arguments.as_json
@click.option("--markdown", is_flag=True, help="Print Markdown, for a bug report.")
@click.option("--html", type=PATH, metavar="FILE", help="Write one offline page.")
@click.option("--schema", is_flag=True, help="Print the JSON Schema of --json.")
@click.option(
    "--source", "sources", multiple=True, metavar="PATH", type=click.Path(readable=False),
    help="Count this path of the job's machine as your own code. May be repeated.",
)  # fmt: skip
@arguments.gpu_price
def report(
    run: tuple[str, ...],
    as_json: bool,
    markdown: bool,
    html: Path | None,
    schema: bool,
    sources: tuple[str, ...],
    gpu_price: float | None,
) -> None:
    """Print a run's full report. RUN is a folder or a name, by default the latest. Traces are read too."""
    from gpuflow.report.view import ReportView, json_schema

    if as_json + markdown + schema + (html is not None) > 1:
        raise GpuflowError("Choose one of --json, --markdown, --html and --schema.")
    if schema:
        emit(json_schema())
    elif html:
        from gpuflow.dashboards.standalone import html_report

        write_private(html, html_report(_analysis(*run, sources=sources, gpu_price=gpu_price)))
    else:
        view = ReportView(_analysis(*run, sources=sources, gpu_price=gpu_price).report)
        emit(view.to_json() if as_json else view.to_markdown() if markdown else str(view))


@click.command()
@arguments.run_or_traces
@click.option("--once", is_flag=True, help="Print one frame and end, as it does when the output is no terminal.")
def top(run: tuple[str, ...], once: bool) -> None:
    """Show a run in the terminal, live or finished: its GPUs, its verdict and the first change."""
    from gpuflow.importers.opening import run_or_traces
    from gpuflow.live import top as view

    view.top(run_or_traces(run).absolute(), once)


@click.command()
@arguments.run_or_traces
@arguments.port
@arguments.allow_host
@click.option("--compare", metavar="RUN", help="A run to compare with.")
def dashboard(run: tuple[str, ...], port: int, compare: str | None, hosts: tuple[str, ...]) -> None:
    """Serve the dashboard of a run, live or finished."""
    from gpuflow.importers.opening import run_or_traces
    from gpuflow.launch.dashboard_host import Address, listen

    folder, other = run_or_traces(run).absolute(), compare and run_or_traces([compare]).absolute()
    listener = listen(port, strict=True)
    address = Address(listener)
    say(f"Dashboard: {address.url}")
    say(address.forwarding)
    from gpuflow.dashboards.server import serve

    serve(folder, listener, address.token, other or None, hosts=hosts)


@click.command()
@arguments.run
@click.option("--num-workers", type=click.IntRange(0, 1024), help="The number of workers to assume.")
@click.option("--prefetch-factor", type=click.IntRange(1, 1024), help="The batches that each worker keeps ready.")
@click.option("--pin-memory/--no-pin-memory", default=None, help="Whether the loader pins its batches.")
@click.option("--persistent-workers/--no-persistent-workers", default=None, help="Whether workers outlive an epoch.")
@click.option("--in-order/--no-in-order", default=None, help="Whether batches must arrive in order.")
@click.option("--cores", type=Number(0.1, 1e5), help="The cores that the job may use on each machine.")
@click.option(
    "--gpu-speed", type=Number(0.01, 1000), default=1.0, help="For example, 2 for a GPU that is twice as fast."
)
@arguments.as_json
def whatif(run: str | None, cores: float | None, gpu_speed: float, as_json: bool, **given: int | None) -> None:
    """Predict a run's speed with other loader settings, more cores or a faster GPU."""
    from gpuflow.advice.questions import what_if
    from gpuflow.report.answers import what_if_blocks

    answer = what_if(
        _analysis(run), {name: value for name, value in given.items() if value is not None}, cores, gpu_speed
    )
    show(answer, what_if_blocks(answer), as_json)


@click.command()
@click.argument("before", metavar="A", type=click.Path(readable=False))
@click.argument("after", metavar="B", type=click.Path(readable=False))
@click.option(
    "--fail-if-slower", type=Number(0), metavar="PCT", help="Exit with 1 if B is this much slower, beyond noise."
)
@arguments.as_json
def compare(before: str, after: str, fail_if_slower: float | None, as_json: bool) -> None:
    """Show what changed between two runs."""
    from gpuflow.advice.questions import compare as compare_runs
    from gpuflow.report.answers import comparison_blocks

    comparison = compare_runs(_analysis(before), _analysis(after))
    show(comparison, comparison_blocks(comparison), as_json)
    if fail_if_slower is not None and comparison.slower_by(fail_if_slower):
        slower = f"B is more than {fail_if_slower:g}% slower than A."
        raise GpuflowError("A and B do not do the same work." if comparison.same_work is False else slower, 1)


@click.command()
@arguments.run
@click.option("--format", "-f", "kind", type=click.Choice(FORMATS), default=FORMATS[0], help="What to write.")
@click.option("--output", "-o", type=PATH, help="The file to write. Default: standard output.")
def export(run: str | None, kind: str, output: Path | None) -> None:
    """Write a run for other tools: Perfetto, speedscope, CSV, Prometheus, or flat JSON."""
    from gpuflow.report.exports import export as export_text

    text = export_text(_analysis(run), kind)
    if output:
        write_private(output, text)
    else:
        emit(text, end="")


@click.command("list")
@click.argument("folder", required=False, type=PATH)
@click.option("--last", type=arguments.COUNT, default=20, help="How many to show.")
@arguments.as_json
def list_runs(folder: Path | None, last: int, as_json: bool) -> None:
    """List past runs."""
    from gpuflow.record.folders import runs_folder, stored_runs
    from gpuflow.report.listing import list_entry, listing_blocks

    if folder and not folder.is_dir():
        raise GpuflowError(f"{folder} is not a folder.")
    runs = stored_runs(folder)
    entries = [list_entry(run) for run in runs[-last:]]
    show(entries, listing_blocks(entries, folder or runs_folder()), as_json)
    if len(runs) > last:
        say(f"These are the last {last:,} of {len(runs):,} runs. Pass --last {len(runs)} to see them all.")


@click.command()
@click.argument("runs", nargs=-1, required=True, type=click.Path(readable=False))
@click.option("--output", "-o", type=PATH, required=True, help="A new folder for the joined run.")
def merge(runs: tuple[str, ...], output: Path) -> None:
    """Join the folders that separate machines recorded into one run."""
    from gpuflow.record.folders import find_run, merge_runs

    say(f"Merged into {merge_runs([find_run(run) for run in runs], output)}")
