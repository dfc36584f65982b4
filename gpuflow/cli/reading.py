"""Commands that read stored runs."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuflow.cli.arguments import AsJson, Port, RunName
from gpuflow.cli.output import say, show, write_private
from gpuflow.errors import GpuflowError

if TYPE_CHECKING:
    from gpuflow.analysis.analyse import Analysis


class Format(enum.Enum):
    PERFETTO, SPEEDSCOPE, CSV, PROMETHEUS, FLAT = "perfetto", "speedscope", "csv", "prometheus", "flat"


def _analysis(name: str | None) -> Analysis:
    from gpuflow.analysis.analyse import analyse
    from gpuflow.record.folders import find_run

    return analyse(find_run(name))


def report(
    run: RunName = None,
    as_json: AsJson = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a bug report.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one offline page.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the JSON Schema of --json.")] = False,
) -> None:
    """Print a run's full report."""
    from gpuflow.report.view import ReportView, json_schema

    if as_json + markdown + schema + (html is not None) > 1:
        raise GpuflowError("Choose one of --json, --markdown, --html and --schema.")
    if schema:
        print(json_schema())
    elif html:
        from gpuflow.dashboards.standalone import html_report

        write_private(html, html_report(_analysis(run)))
    else:
        view = ReportView(_analysis(run).report)
        print(view.to_json() if as_json else view.to_markdown() if markdown else view)


def dashboard(
    run: RunName = None,
    port: Port = 0,
    compare: Annotated[str | None, typer.Option(metavar="RUN", help="A run to compare with.")] = None,
) -> None:
    """Serve the dashboard of a run, live or finished."""
    from gpuflow.launch.dashboard_host import Address, listen
    from gpuflow.record.folders import find_run

    folder, other = find_run(run).absolute(), compare and find_run(compare).absolute()
    listener = listen(port, strict=True)
    address = Address(listener)
    say(f"Dashboard: {address.url}")
    say(f"From another machine, first: {address.forwarding}")
    from gpuflow.dashboards.server import serve

    serve(folder, listener, address.token, other or None)


def whatif(
    run: RunName = None,
    num_workers: Annotated[int | None, typer.Option(min=0, max=1024)] = None,
    prefetch_factor: Annotated[int | None, typer.Option(min=1, max=1024)] = None,
    pin_memory: Annotated[bool | None, typer.Option("--pin-memory/--no-pin-memory", show_default=False)] = None,
    persistent_workers: Annotated[
        bool | None, typer.Option("--persistent-workers/--no-persistent-workers", show_default=False)
    ] = None,
    in_order: Annotated[bool | None, typer.Option("--in-order/--no-in-order", show_default=False)] = None,
    cores: Annotated[float | None, typer.Option(min=0.1, max=1e5, help="Usable cores on each node.")] = None,
    gpu_speed: Annotated[float, typer.Option(min=0.01, max=1000, help="2 is a GPU twice as fast.")] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Predict a run's speed with other loader settings, more cores or a faster GPU."""
    from gpuflow.analysis.whatif import what_if
    from gpuflow.report.answers import what_if_blocks

    given = {"num_workers": num_workers, "prefetch_factor": prefetch_factor, "pin_memory": pin_memory}
    given |= {"persistent_workers": persistent_workers, "in_order": in_order}
    if gpu_speed != gpu_speed or cores != cores:
        raise GpuflowError("--cores and --gpu-speed take a number.")
    answer = what_if(
        _analysis(run), {name: value for name, value in given.items() if value is not None}, cores, gpu_speed
    )
    show(answer, what_if_blocks(answer), as_json)


def compare(
    before: Annotated[str, typer.Argument(metavar="A")],
    after: Annotated[str, typer.Argument(metavar="B")],
    fail_if_slower: Annotated[
        float | None, typer.Option(min=0, metavar="PCT", help="Exit with 1 if B is this much slower, beyond noise.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what changed between two runs."""
    from gpuflow.analysis.compare import compare as compare_runs
    from gpuflow.report.answers import comparison_blocks

    comparison = compare_runs(_analysis(before), _analysis(after))
    show(comparison, comparison_blocks(comparison), as_json)
    if fail_if_slower is not None and comparison.slower_by(fail_if_slower):
        raise GpuflowError(f"B is more than {fail_if_slower:g}% slower than A.", 1)


def export(
    run: RunName = None,
    kind: Annotated[Format, typer.Option("--format", "-f")] = Format.PERFETTO,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: standard output.", show_default=False)
    ] = None,
) -> None:
    """Write a run for other tools: Perfetto, speedscope, CSV, Prometheus, or flat JSON."""
    from gpuflow.report.exports import export as export_text

    text = export_text(_analysis(run), kind.value)
    if output:
        write_private(output, text)
    else:
        print(text, end="")


def list_runs(
    folder: Annotated[Path | None, typer.Argument(help="Default: gpuflow-runs.", show_default=False)] = None,
    last: Annotated[int, typer.Option(min=1, help="How many to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List past runs."""
    from gpuflow.record.folders import runs_folder, stored_runs
    from gpuflow.report.listing import list_entry, listing_blocks

    if folder and not folder.is_dir():
        raise GpuflowError(f"{folder} is not a folder.")
    entries = [list_entry(run) for run in stored_runs(folder)[-last:]]
    show(entries, listing_blocks(entries, folder or runs_folder()), as_json)


def merge(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A new folder.")],
) -> None:
    """Join the folders that separate nodes recorded into one run."""
    from gpuflow.record.folders import find_run, merge_runs

    say(f"Merged into {merge_runs([find_run(run) for run in runs], output)}")
