"""The dashboard and the HTML report, in Chromium."""

import json
import re
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from browsing import PLOT, await_change, column, drag, fact, served, shown_range
from gpuflow.dashboards.standalone import html_report
from growing import Growing
from playwright.sync_api import expect
from support import TESTS
from synthetic import GIB, write_run

from gpuflow.advice.advise import advise
from gpuflow.analysis.tuning import TUNE_FILE, Attempt, Tuning
from gpuflow.record import schema
from gpuflow.record.folders import create_run
from gpuflow.results import Edit
from gpuflow.units import parse_size

SLOW_TUNNEL = """() => {
  const direct = fetch;
  window.fetch = async (url, options) => {
    if (url.includes("_dash-update")) await new Promise((resolve) => setTimeout(resolve, 800));
    return direct(url, options);
  };
}"""
HOSTILE = "<img src=x><a href=x>crop</a>"
ERROR = "RuntimeError: CUDA out of memory. Tried to allocate 90.00 GiB (GPU 0; 15.78 GiB total capacity)"
JOB = f"""
import itertools, os, time, torch
from torch.utils.data import DataLoader
from torchvision.transforms import Compose

def crop(x):
    time.sleep(0.004)
    return x

def flip(x):
    time.sleep(0.002)
    return x

def rare(x):
    time.sleep(0.4 * (next(calls) % 200 == 50))
    return x

calls = itertools.count()
crop.__name__ = crop.__qualname__ = {HOSTILE!r}
crop.__code__ = crop.__code__.replace(co_name=crop.__name__)

class Samples:
    transform = None
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        return self.transform(torch.zeros(8))

if __name__ == "__main__":
    samples = Samples()
    samples.transform = Compose([crop, flip, rare])
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in DataLoader(samples, 8, num_workers=2):
        model(x).sum().backward()
        optimizer.step()
        if os.path.exists("stop"):
            raise ValueError("the loss is NaN")
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.py").write_text(JOB)
    write_run(tmp_path / "runs" / "earlier")
    command = [sys.executable, "-m", "gpuflow", "run", "-o", "runs/live", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            yield process
        finally:
            (tmp_path / "stop").touch()
            process.communicate(timeout=120)


def test_a_live_run_from_its_start_to_its_crash(page, job, tmp_path):
    page.goto(job.url)
    expect(page.locator("#first-view")).to_have_count(0)
    expect(page.locator("#verdict")).to_have_text("data-bound")
    expect(page.locator(".state.running")).to_be_visible()
    expect(page.locator(PLOT)).to_contain_text("Step time")
    assert "token" not in page.url
    whole = shown_range(page)
    await_change(fact(page, "steps"))
    page.wait_for_function(f"end => document.querySelector('{PLOT}').layout.xaxis.range[1] > end", arg=whole[1])

    whole = shown_range(page)
    drag(page, 0.5, 0.6)
    expect(page.locator("#selection")).to_be_visible()
    for lane in ("worker 0", "worker 1", "training thread", "model (CPU)"):
        expect(page.locator(PLOT)).to_contain_text(lane)
    zoomed = shown_range(page)
    assert zoomed[1] - zoomed[0] < (whole[1] - whole[0]) / 2
    with page.expect_response(lambda response: "timeline-drawing" in (response.request.post_data or "")):
        await_change(page.locator("#run-line"))
    page.wait_for_timeout(1000)
    assert shown_range(page) == zoomed
    page.locator(f"{PLOT} .nsewdrag").first.dblclick(force=True)
    expect(page.locator("#selection")).to_be_hidden()

    for tab, card, text in (
        ("lost", "flame", "lost time"),
        ("ranks", "stalls", "rank 0"),
        ("loaders", "loaders", HOSTILE),
        ("what-if", "workers", "this run"),
        ("memory", "device-memory", "This run used no GPU."),
        ("compare", "changes", "slower than A"),
    ):
        page.click(f"#open-{tab}")
        expect(page.locator(f"#{card}-card")).to_contain_text(text)
    page.click("#open-report")
    await_change(page.locator("#report-card li", has_text="Steps:"))
    page.click("#open-loaders")
    page.wait_for_function(
        "() => parseInt(document.querySelectorAll('#loaders-card .facts b')[1].textContent.replace(',', '')) > 300"
    )
    rows = page.locator("#loaders-card tbody tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    )
    ms = {name: float(cost.split()[0]) for name, cost, _, _ in rows}
    assert 3.5 < ms[HOSTILE] < 6 and 1.5 < ms["flip"] < 3.5 and 0.5 < ms["rare"] < 4
    assert sum(float(share.rstrip("%")) for _, _, share, _ in rows) == pytest.approx(100, abs=2.5)
    page.click("#open-explain")
    page.fill("#log", ERROR)
    expect(page.locator("#explanation-card")).to_contain_text("single-huge-allocation")
    assert page.locator(".page img, .page a").count() == 0

    page.click("#open-timeline")
    page.evaluate(SLOW_TUNNEL)  # so that the job ends while this zoom is unanswered
    drag(page, 0.2, 0.4)
    (tmp_path / "stop").touch()
    assert job.wait(120) == 1
    expect(page.locator("#header > :first-child")).to_contain_text(
        re.compile("The job failed.*the loss is NaN.*train.py:")
    )
    expect(fact(page, "steps")).to_have_text(f"{advise(tmp_path / 'runs/live').report.steps:,}")
    expect(page.locator("#offline")).to_contain_text(re.compile(r"final report.*gpuflow dashboard \S*runs.live"))
    requests = len(page.requested)
    page.click("#open-report")
    expect(page.locator("#report-card")).to_contain_text("the loss is NaN")
    page.click("#open-timeline")
    drag(page, 0.2, 0.4)
    page.wait_for_timeout(2000)
    expect(page.locator("#verdict")).to_have_text("failed")
    assert [url for url in page.requested[requests:] if url.startswith("http")] == []
    assert page.errors == []
    own = job.url.partition("?")[0]
    assert [url for url in page.requested if not url.startswith((own, "data:", "blob:"))] == []


def test_every_view_follows_the_range_and_the_address_keeps_it(page, tmp_path):
    def data(rank, steps):
        return np.where((rank == 1) & (steps >= 1000), 0.03, 1e-5)

    run = write_run(tmp_path / "run", 2, 2000, data=data, allocated=lambda step: GIB + GIB * (step >= 1000))
    with served(run) as address:
        page.goto(address)
        expect(page.locator(PLOT)).to_contain_text("Step time")
        expect(page.locator("#stages")).to_contain_text("start-up")
        expect(page.locator("#verdict")).to_have_text("data-bound")
        drag(page, 0.02, 0.15)
        expect(page.locator("#verdict")).to_have_text("compute-bound")
        page.click("#open-loaders")
        expect(fact(page, "of the time lost", "#loaders-card")).to_have_text("0%")
        page.click("#open-ranks")
        expect(page.locator("#rank-table-card tbody tr")).to_have_count(2)
        assert column(page, "#rank-table-card", 5) == ["0%", "0%"]
        page.click("#open-memory")
        live = page.locator("#holders-card tr", has_text="live tensors")
        expect(live).to_contain_text("1.00 GiB")

        page.reload()
        expect(live).to_contain_text("1.00 GiB")
        expect(page.locator("#verdict")).to_have_text("compute-bound")
        page.click("#whole-run")
        expect(live).to_contain_text("2.00 GiB")
        expect(page.locator("#verdict")).to_have_text("data-bound")
        assert page.url.endswith("/#tab=memory") and page.errors == []


def test_a_lost_connection_shows_the_age_of_the_data_and_mends_itself(page, tmp_path):
    growing = Growing(write_run(tmp_path / "run", steps=10_000, data=0.02, status=None), 250)
    with growing.in_real_time(), served(growing.folder) as address:
        page.goto(address)
        expect(page.locator(PLOT)).to_contain_text("Step time")
        page.context.set_offline(True)
        expect(page.locator("#offline .when-lost").first).to_be_visible()
        expect(page.locator("#age")).to_have_text(re.compile(r"data is \d+ s old"))
        await_change(page.locator("#age"))
        page.click("#open-report")
        steps = fact(page, "steps").inner_text()
        page.context.set_offline(False)
        expect(page.locator("#offline")).to_be_hidden()
        expect(fact(page, "steps")).not_to_have_text(steps)
        expect(page.locator("#report-card")).to_contain_text("Where the time goes")


def test_the_clock_of_a_hang_keeps_running(page, tmp_path):
    growing = Growing(run := write_run(tmp_path / "run", steps=30_000, status=None), 250)
    process = next((run / schema.PROCESSES).iterdir())
    growing.stop(process)
    stall = {"event": "stall", "time": growing.now, "step": 9, "backwards": 9, "seconds": 10, "site": 0}
    with open(process / schema.EVENTS, "a") as events:
        events.write(json.dumps(stall) + "\n")
    with growing.in_real_time(), served(run) as address:
        page.goto(address)
        hang = page.locator("#header .alert", has_text="No step has ended")
        for _ in range(2):
            await_change(hang)


def test_what_if_explains_odd_input_and_draws_as_far_as_workers_help(page, tmp_path):
    with served(write_run(tmp_path / "run", steps=400, data=0.2, machine={"cores": 2})) as address:
        page.goto(f"{address}#tab=what-if")
        text = page.locator("#workers-text")
        expect(text).to_contain_text("num_workers=24 is enough")
        expect(page.locator("#workers-figure .xtick").last).to_have_text("48")
        for box, typed in (("cores", "-3"), ("cores", "many"), ("cores", "1/2"), ("prefetch_factor", "2.5")):
            page.fill(f"#{box}", typed)
            expect(text).to_contain_text(f"and not '{typed}'")
            page.fill(f"#{box}", "")
            expect(text).to_contain_text("An empty box keeps this run's value: the cores")
        page.fill("#cores", "48")
        expect(text).to_contain_text("With 48 cores")


def test_a_run_that_is_empty_deleted_or_damaged_says_so_and_recovers(page, tmp_path):
    good, run = write_run(tmp_path / "good", data=0.02), create_run(tmp_path / "run", ["python", HOSTILE])
    with served(run) as address:
        page.goto(address)
        header = page.locator("#header")
        expect(header).to_contain_text("No steps were recorded")
        for harm, message in (
            (lambda: shutil.rmtree(run), "deleted or moved"),
            (lambda: (run / schema.MANIFEST).write_text("{"), "is damaged"),
        ):
            harm()
            expect(header).to_contain_text(message)
            shutil.copytree(good, run, dirs_exist_ok=True)
            expect(header).not_to_contain_text(message)
            expect(page.locator("#verdict")).to_have_text("data-bound")
        expect(page.locator(PLOT)).to_contain_text("Step time")
        assert page.errors == []


def test_holders_add_up_after_an_out_of_memory_error(page, tmp_path):
    run = write_run(tmp_path / "run", steps=600, allocated=lambda step: GIB + step * 2**23, status=1)
    sizes = {"requested": GIB, "limit": 8 * GIB, "total": 8 * GIB, "free": 0, "allocated": 6 * GIB, "reserved": 7 * GIB}
    oom = {"event": "oom", "step": 600, "site": 0, "grad_enabled": True, "evaluating": False, **sizes}
    oom["holders"] = [{"bytes": 4 * GIB, "blocks": 500}]
    crash = {"event": "crash", "type": "OutOfMemoryError", "message": "CUDA out of memory.", "site": 0}
    crash["variables"] = [{"name": "losses", "bytes": 5 * GIB, "tensors": 600, "site": 0, "with_graph": True}]
    with open(next((run / schema.PROCESSES).iterdir()) / schema.EVENTS, "a") as events:
        events.writelines(json.dumps(event | {"time": 9.2}) + "\n" for event in (oom, crash))
    with served(run) as address:
        page.goto(f"{address}#tab=memory")
        expect(page.locator("#holders-card")).to_contain_text("losses")
        expect(page.locator("#header .hero > :first-child")).to_contain_text("why it died")
        for last_row, whole in (("the whole GPU", [8]), ("all live tensors", [6, 6])):
            tables = page.locator("#holders-card table", has_text=last_row).all()
            sizes = [
                [parse_size(text) / GIB for text in one.locator("td:first-child").all_inner_texts()] for one in tables
            ]
            assert [rows[-1] for rows in sizes] == whole
            assert [sum(rows[:-1]) for rows in sizes] == pytest.approx(whole, abs=0.02)


def test_on_a_phone_nothing_covers_a_chart_or_overflows(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 844})
    with served(write_run(tmp_path / "run", 8, data=0.02)) as address:
        page.goto(address)
        for tab, card, name in (("timeline", "timeline", "GPU 7"), ("memory", "device-memory", "live tensors")):
            page.click(f"#open-{tab}")
            key, plot = page.locator(f"#{card}-figure + .key"), page.locator(f"#{card}-figure")
            expect(key).to_contain_text(name)
            assert key.bounding_box()["y"] >= plot.bounding_box()["y"] + plot.bounding_box()["height"]
            assert plot.locator(".legendtext").count() == 0
        page.click("#open-report")
        expect(page.locator("#report-card")).to_contain_text("Where the time goes")
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.click("#open-explain")
        page.fill(
            "#log",
            "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 16.00 GiB total capacity; "
            "9.00 GiB already allocated; 0.50 GiB free; 15.00 GiB reserved in total by PyTorch)",
        )
        expect(page.locator("#explanation-card")).to_contain_text("expandable_segments")
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_legends_keep_clear_of_titles_and_hide_a_line_through_a_zoom(page, tmp_path):
    page.set_viewport_size({"width": 780, "height": 1400})
    with served(write_run(tmp_path / "run", 16, data=0.02)) as address:
        page.goto(address)
        expect(page.locator(PLOT)).to_contain_text("node0 GPU 0")
        headings = page.locator(f"{PLOT} .heading:has(.entry)").all()
        boxes = [[heading.locator(part).bounding_box() for part in ("b", ".key")] for heading in headings]
        assert len(boxes) >= 2 and all(title["x"] + title["width"] < legend["x"] for title, legend in boxes)
        drawn = lambda: page.evaluate(f"document.querySelector('{PLOT}').data.at(-1).visible ?? true")  # noqa: E731
        entry = page.locator(f"{PLOT} .entry", has_text="slowest step")
        entry.click()
        drag(page, 0.1, 0.9)
        expect(page.locator(".verdict .scope")).to_be_visible()
        expect(page.locator(f"{PLOT} .band")).to_have_count(0)
        assert drawn() == "legendonly"
        entry.click()
        assert drawn() is True and page.errors == []


def test_trials_efficiency_and_a_trace_are_shown_and_a_paste_is_copied(page, tmp_path):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    run = shutil.copytree(TESTS / "runs" / "format-1-efficiency", tmp_path / "run")
    common = {"verdict": "compute-bound", "predicted_speedup": None}
    trials = [
        Attempt(settings={}, step_ms=30, measured_speedup=1, **common),
        Attempt(settings={"num_workers": 2}, step_ms=10, measured_speedup=3, speedup_range=(2.5, 3.25), **common),
    ]
    edit = Edit(paste=HOSTILE, kind="command", where="the command")
    found = {"speedup": 3, "speedup_range": (2.5, 3.25), "paste": HOSTILE, "edits": [edit], "notes": []}
    tuning = Tuning(trials=trials, settings={"num_workers": 2}, change_at=None, patch=f"+{HOSTILE}\n", **found)
    (run / TUNE_FILE).write_bytes(msgspec.json.encode(tuning))
    with served(run) as address:
        page.goto(f"{address}#tab=trials")
        expect(page.locator("#trials-figure .xerror").last).to_be_visible()
        expect(page.locator("#tuned-card")).to_contain_text("(2.50 to 3.25)")
        expect(page.locator("#tuned-card pre").first).to_have_text(f"+{HOSTILE}")
        page.click("#header button.copy")
        assert page.evaluate("navigator.clipboard.readText()") == HOSTILE
        page.click("#open-efficiency")
        expect(page.locator("#efficiency-card .facts")).to_contain_text("MFU")
        page.locator("#efficiency-card button.copy").first.click()
        paste = advise(run).report.efficiency.findings[0].paste
        assert page.evaluate("navigator.clipboard.readText()") == paste
    with served(TESTS / "runs" / "format-1-trace") as address:
        page.goto(f"{address}#tab=efficiency")
        expect(page.locator("#kernels-card")).to_contain_text("Top kernels")
        expect(page.locator("#open-trials")).to_be_hidden()


def test_the_html_report_opens_offline(page, tmp_path):
    run = write_run(tmp_path / "run", 2, data=0.02, host=0.005, host_function=HOSTILE, command=("python", HOSTILE))
    report = tmp_path / "report.html"
    report.write_text(html_report(advise(run)), encoding="utf-8")
    page.context.set_offline(True)
    page.goto(report.as_uri())
    expect(page.locator("#verdict")).to_have_text("data-bound")
    expect(page.locator("#header .paste")).to_contain_text("num_workers=")
    for figure, text in (("timeline", "GPU utilisation"), ("flame", HOSTILE), ("device-memory", "live tensors")):
        expect(page.locator(f"#{figure}-figure")).to_contain_text(text)
    expect(page.locator(".document").last).to_contain_text("Where the time goes")
    start, end = shown_range(page)
    page.locator(PLOT).scroll_into_view_if_needed()
    drag(page, 0.75, 0.25)
    assert shown_range(page) == pytest.approx([start + (end - start) * part for part in (0.25, 0.75)], rel=0.01)
    page.locator(f"{PLOT} .nsewdrag").first.dblclick(force=True)
    assert shown_range(page)[1] >= end
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.locator(".page img, .page a").count() == 0
    assert page.errors == []
    assert [url for url in page.requested if not url.startswith(("data:", "blob:"))] == [report.as_uri()]
