"""In Chromium: the page says only what is so, and a keyboard and a phone can use it."""

import contextlib
import json
import re
import socket

import numpy as np
import psutil
import pytest
import recordings
from browsing import PLOT, column, drag, fact, served, shown_range
from gpuflow.dashboards.standalone import html_report
from playwright.sync_api import expect
from support import GPUFLOW, TESTS, command_of, script, start
from synthetic import GIB, STARTUP, edited, tell, write_run
from synthetic_attached import STARVED, write_attached
from synthetic_traces import loop

from gpuflow.advice.advise import advise
from gpuflow.record import schema

JOB = """
import time, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.zeros(8)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
"""
LONG_NAME = "read_and_decode_one_very_long_named_recording_from_the_archive"
LONG_PATH = "/home/someone/projects/a_long_project_name/src/datasets/recordings_of_speech.py"
TABS = ("timeline", "lost", "ranks", "loaders", "what-if", "memory", "efficiency", "compare", "report")
# Elements whose text is wider than they are, or that reach past the screen. A flame's boxes have a list beneath them.
CUT = """() => [...document.querySelectorAll(".page *")].filter(one => {
  if (one.closest(".figure, .command, .controls") || !one.checkVisibility()) return false;
  return one.getBoundingClientRect().right > innerWidth || (one.clientWidth && one.scrollWidth > one.clientWidth + 1);
}).map(one => one.outerHTML.slice(0, 90))"""


def in_half(half):
    return lambda rank, steps: np.where(steps // 200 == half, 0.02, 1e-5)


def opened(page, tab):
    page.click(f"#open-{tab}")
    expect(page.locator(f"#{tab}-tab .card:visible").first).to_be_visible()
    return page.locator(f"#{tab}-tab")


@pytest.mark.parametrize(
    ("killed", "title", "text"),
    [
        ({"job"}, "The job has ended", "final report"),
        ({"job", "gpuflow"}, "The job was killed", "So was gpuflow"),
        ({"gpuflow"}, "gpuflow was stopped", "The job goes on"),
    ],
    ids=["the job", "both", "gpuflow"],
)
def test_after_a_kill_the_page_says_what_has_ended(killed, title, text, page, tmp_path):
    with start(GPUFLOW, "run", script(tmp_path, JOB), cwd=tmp_path) as launcher:
        page.goto(re.findall(r"http\S+", launcher.stderr.readline())[0])
        (job,) = [one for one in psutil.Process(launcher.pid).children() if len(command_of(one)) == 2]
        try:
            expect(fact(page, "steps")).to_be_visible()
            for name, process in (("gpuflow", launcher), ("job", job)):
                if name in killed:
                    process.kill()
            expect(page.locator("#offline")).to_contain_text(re.compile(f"{title}.*{text}"), use_inner_text=False)
            assert "others" not in page.locator("#header").inner_text() + page.locator("#offline").inner_text()
        finally:
            with contextlib.suppress(psutil.Error):
                job.kill()


def test_each_tab_says_what_a_trace_cannot_know_and_how_to_get_it(page, tmp_path):
    with served(loop(load=30_000, world_size=2).save(tmp_path / "rank0.json")) as address:
        page.goto(address)
        expect(page.locator("#header")).to_contain_text("too-few-workers")
        expect(opened(page, "loaders")).to_contain_text(re.compile("7\\d%of the time lost.*gpuflow run"))
        expect(opened(page, "lost")).to_contain_text(
            re.compile("no Python stacks.*with_stack=True.*waiting for the DataLoader")
        )
        expect(opened(page, "ranks")).to_contain_text("Only 1 of the 2 ranks")
        assert column(page, "#rank-table-card", 4) == column(page, "#rank-table-card", 5) == ["-"]
        expect(opened(page, "memory")).to_contain_text("only from inside the job")
        expect(opened(page, "what-if")).to_contain_text(re.compile(r"num_workers=\d is enough. It gives [34]\.\d+x"))
        assert page.errors == []


def test_a_traces_idle_shares_are_those_of_its_verdict(page):
    with served(TESTS / "runs" / "format-1-trace") as address:
        page.goto(f"{address}#tab=efficiency")
        row = page.locator("#kernels-card tr", has_text="data: waiting")
        share = round(float(row.locator("td").first.inner_text().rstrip("%")))
        expect(page.locator(".verdict .key")).to_contain_text(f"data {share}%")


def test_the_traces_of_several_ranks_open_together_with_whole_kernel_names(page, tmp_path):
    name, files = "void cutlass::Kernel<" + "a_long_template_argument, " * 6 + "the_end>", []
    for rank in range(2):
        trace = loop(rank=rank, world_size=2)
        files.append(tmp_path / f"rank{rank}.json")
        files[-1].write_text(trace.text().replace('"gemm"', json.dumps(name)))
    with served(*files) as address:
        page.goto(f"{address}#tab=efficiency")
        expect(page.locator("#kernels-card")).to_contain_text("the_end>")
        expect(fact(page, "device")).to_contain_text("2 x")
        assert page.evaluate(CUT) == []


def test_an_attached_job_has_its_lines_and_says_what_needs_probes(page, tmp_path):
    with served(write_attached(tmp_path / "run", STARVED)) as address:
        page.goto(address)
        expect(page.locator("#verdict")).to_have_text("data-bound")
        expect(opened(page, "lost")).to_contain_text("__getitem__ (train.py:30)")
        for tab in ("ranks", "loaders", "what-if", "memory", "efficiency"):
            expect(opened(page, tab)).to_contain_text("gpuflow run")
        for tab, control in (("timeline", "#slowest"), ("what-if", "#cores")):
            expect(opened(page, tab).locator(control)).to_be_hidden()
        assert page.errors == []


def test_a_narrow_range_neither_denies_the_transforms_nor_shows_times_from_outside(page, tmp_path):
    run = write_run(tmp_path / "run", steps=400, data=lambda rank, steps: np.where(steps < 200, 0.01, 0.3))
    tell(run, "transforms", loader=0, samples=32, seconds=[("Resize", 0.005)])
    with served(run) as address:
        page.goto(f"{address}#tab=loaders&from={STARTUP + 2}&to={STARTUP + 2.5}")
        card = page.locator("#loaders-card")
        expect(card).to_contain_text(re.compile("these are for the whole run.*Resize"))
        expect(fact(page, "load, a batch", "#loaders-card")).to_have_text("10.0 ms")
        page.evaluate("location.hash = '#tab=loaders&from=20&to=20.05'")  # inside one batch of 300 ms
        expect(card).to_have_text(re.compile("^(This range has fewer than 5 batches|No loader gave a batch)"))


@pytest.mark.parametrize(
    ("broken", "where"),
    [("live.reading.advise_from", "#header"), ("dashboards.tabs.timeline_figure", "#timeline-card")],
)
def test_a_fault_of_gpuflows_own_is_not_called_damage(broken, where, page, tmp_path):
    module = broken.rpartition(".")[0]
    program = (
        f"import gpuflow.{module}; from gpuflow.cli.main import main; gpuflow.{broken} = lambda *a, **k: 1 / 0; main()"
    )
    with served(write_run(tmp_path / "run"), program=("-c", program)) as address:
        page.goto(address)
        expect(page.locator(where)).to_contain_text("gpuflow has a fault here (ZeroDivisionError")
        assert "damaged" not in page.locator(".page").inner_text()


def test_after_a_restart_the_page_asks_for_the_new_address(page, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with start(GPUFLOW, "dashboard", run := write_run(tmp_path / "run"), "--port", port, cwd=tmp_path) as first:
        page.goto(re.findall(r"http\S+", first.stderr.readline())[0])
        assert f"forward port {port} in VS Code" in first.stderr.readline()
        expect(page.locator(PLOT)).to_contain_text("Step time")
        first.terminate()
    expect(page.locator("#offline")).to_contain_text("No connection", use_inner_text=True)
    with served(run, "--port", port) as address:
        expect(page.locator("#offline")).to_contain_text("This address no longer works", use_inner_text=True)
        assert "catch up" not in page.locator("#offline").inner_text()
        page.goto(address)
        expect(page.locator(PLOT)).to_contain_text("Step time")


def test_what_if_answers_for_a_run_without_a_loader(page, tmp_path):
    with served(write_run(tmp_path / "run", has_loader=False, host=0.01)) as address:
        page.goto(f"{address}#tab=what-if")
        expect(page.locator("#workers-text")).to_contain_text("2 times as fast gives 1.3")
        page.fill("#gpu_speed", "10")
        expect(page.locator("#workers-text")).to_contain_text("10 times as fast gives 1.8")


def test_the_keyboard_selects_a_range_and_opens_a_box_which_a_new_range_closes(page, tmp_path):
    with served(write_run(tmp_path / "run", steps=400, data=in_half(0), host=in_half(1))) as address:
        page.goto(address)
        expect(page.locator(PLOT)).to_contain_text("Step time")
        start, end = shown_range(page)
        page.focus("#slowest")
        for key in ("Tab", "+", "+", "ArrowRight", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        expect(page.locator("#verdict")).to_have_text("host-bound")
        page.wait_for_function(
            f"at => document.querySelector('{PLOT}').layout.xaxis.range[0] > at", arg=start + 0.55 * (end - start)
        )
        page.keyboard.press("Escape")
        expect(page.locator("#selection")).to_be_hidden()

        opened(page, "lost")
        flame = page.locator("#flame-figure")
        expect(flame).to_contain_text("__getitem__")
        flame.get_by_role("button", name=re.compile("^data")).focus()
        page.keyboard.press("Enter")
        expect(flame).not_to_contain_text("log_metrics")
        expect(flame.locator(":focus")).to_have_attribute("aria-expanded", "true")
        page.evaluate(f"location.hash = '#tab=lost&from={start + 0.4 * (end - start)}&to={end}'")
        expect(flame).to_contain_text("log_metrics")


def test_back_returns_to_the_last_view_and_a_reload_keeps_the_choices(page, tmp_path):
    for name in ("first", "second"):
        write_run(tmp_path / name, data=0.01)
    with served(write_run(tmp_path / "run", data=0.02)) as address:
        page.goto(address)
        expect(page.locator(PLOT)).to_contain_text("Step time")
        drag(page, 0.2, 0.6)
        opened(page, "ranks")
        page.go_back()
        expect(page.locator(PLOT)).to_be_visible()
        expect(page.locator("#selection")).to_be_visible()
        page.go_back()
        expect(page.locator("#selection")).to_be_hidden()

        page.click("#theme")
        opened(page, "compare")
        page.click("#other")
        page.get_by_role("option", name="first").click()
        expect(page.locator("#changes-card")).to_contain_text("first")
        opened(page, "what-if")
        page.fill("#cores", "48")
        expect(page.locator("#workers-text")).to_contain_text("With 48 cores")
        page.reload()
        expect(page.locator("#workers-text")).to_contain_text("With 48 cores")
        expect(page.locator("html")).to_have_attribute("data-theme", "dark")
        expect(opened(page, "compare").locator("#changes-card")).to_contain_text("first")


def test_on_a_phone_no_text_is_cut_and_the_flame_has_names(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 844})
    write_run(tmp_path / "other", 2)
    loading = [(LONG_PATH, 12, LONG_NAME), ("/lib/site-packages/torch/utils/data/_utils/fetch.py", 52, "fetch")]
    run = write_run(tmp_path / "run", 2, data=0.2, loading=loading)
    with served(tell(run, "transforms", loader=0, samples=32, seconds=[(LONG_NAME, 0.005)])) as address:
        page.goto(address)
        for tab in TABS:
            opened(page, tab)
            assert page.evaluate(CUT) == [], tab
        expect(page.locator("#header .fix")).to_contain_text(f"{LONG_PATH}:12")
        box = opened(page, "lost").get_by_role("button", name=LONG_NAME)
        assert box.bounding_box()["width"] > 200
        expect(opened(page, "what-if").locator(".xtick").first).to_be_visible()
        assert page.locator("#workers-figure .textpoint").count() == 0


def test_numbers_plurals_and_backticks_read_as_they_should(page, tmp_path):
    run = write_run(tmp_path / "run", steps=20, data=20.0)
    with served(tell(run, "compute", flops=[("matmul", "float32", 1e3)], complete=True)) as address:
        page.goto(address)
        for tab in TABS:
            assert not re.search(r"`|\de[-+]\d|\dk ms", opened(page, tab).inner_text()), tab
        expect(opened(page, "ranks")).to_contain_text("10,000 ms")
        expect(opened(page, "report").locator("p > code").first).to_contain_text("gpuflow help")
        page.evaluate("location.hash = '#from=110&to=130'")
        expect(fact(page, "step")).to_have_text("1")
        page.click("#open-explain")
        page.fill(
            "#log",
            "[rank3]: RuntimeError: CUDA out of memory. Tried to allocate 9.00 GiB (GPU 0; 15.78 GiB total capacity)",
        )
        expect(page.locator("#explanation-card h3")).to_contain_text("rank 3")


def test_the_offline_page_names_no_tab_and_draws_a_leak_of_ram(page, tmp_path):
    run = write_run(tmp_path / "run", steps=6000)
    for table, name, values in (
        (schema.USAGE, "resident", lambda t: GIB + t * 2**28),
        (schema.HOST, "ram_available", lambda t: 400 * GIB - t * 2**28),
    ):
        with edited(run, table) as rows:
            rows[name] = values(rows["time"])
    for text in ("One notice.", "Another notice."):
        tell(run, "notice", text=text)
    (file := tmp_path / "report.html").write_text(html_report(advise(run)), encoding="utf-8")
    page.goto(file.as_uri())
    expect(page.locator("#host-memory-figure")).to_contain_text("forecast: full in")
    expect(page.locator("#header")).to_contain_text(re.compile(r"The full report has \d more"))
    assert not re.search(r"\btabs?\b", page.locator(".page").inner_text()) and page.errors == []


def test_padding_generation_each_gpu_and_the_cost_are_shown(page, tmp_path):
    for name, wanted in (("padded_to_the_model_limit", "of positions are padding"), ("grpo", "in generation")):
        recordings.unpack(name, tmp_path / name)
        with served(tmp_path / name / "run") as address:
            page.goto(f"{address}#tab=efficiency")
            expect(fact(page, wanted, "#efficiency-card")).to_be_visible()
    run = write_run(tmp_path / "run", 2, data=lambda rank, steps: 0.03 * rank + 0 * steps)
    with open(run / schema.NODES / "node0" / schema.EVENTS, "a") as events:
        events.write(json.dumps({"event": "price", "time": 0, "per_hour": 2}) + "\n")
    with served(run) as address:
        page.goto(address)
        expect(page.locator("#each-gpu")).to_contain_text(re.compile("GPU 0.*waits for others 5.%.*GPU 1.*stalls 5.%"))
        expect(fact(page, "cost in a day of the same steps", "#cost")).to_have_text(re.compile(r"^72\.\d\d$"))
