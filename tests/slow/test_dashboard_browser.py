"""The dashboard and the HTML report, in Chromium."""

import re
import shutil
import subprocess
import sys

import pytest
from gpuflow.dashboards.standalone import html_report
from playwright.sync_api import expect, sync_playwright
from synthetic import write_run

from gpuflow.advice.advise import advise

WAIT_MS = 90_000
PLOT = "#timeline-figure"
HOSTILE = "<img src=x><a href=x>crop</a>"
ERROR = "RuntimeError: CUDA out of memory. Tried to allocate 90.00 GiB (GPU 0; 15.78 GiB total capacity)"
JOB = f"""
import os, time, torch
from torch.utils.data import DataLoader
from torchvision.transforms import Compose

def crop(x):
    time.sleep(0.01)
    return x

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
    samples.transform = Compose([crop])
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in DataLoader(samples, 8, num_workers=2):
        model(x).sum().backward()
        optimizer.step()
        if os.path.exists("stop"):
            break
"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    page.set_default_timeout(WAIT_MS)
    page.errors, page.requested = [], []
    page.on("console", lambda message: page.errors.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    page.close()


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


def shown_range(page):
    return page.locator(PLOT).evaluate("plot => plot.layout.xaxis.range")


def await_update(page):
    steps = page.locator("#fact-steps")
    expect(steps).not_to_have_text(steps.inner_text())


def drag(page, start, end):
    box = page.locator(f"{PLOT} .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 20, steps=5)
    page.mouse.up()


def test_a_live_run_from_its_start_to_its_end(page, job, tmp_path):
    page.goto(job.url)
    expect(page.locator("#verdict")).to_have_text("data-bound")
    expect(page.locator(".state.running")).to_be_visible()
    expect(page.locator(PLOT)).to_contain_text("Step time")
    assert "token" not in page.url
    whole = shown_range(page)
    await_update(page)
    page.wait_for_function(f"end => document.querySelector('{PLOT}').layout.xaxis.range[1] > end", arg=whole[1])

    whole = shown_range(page)
    drag(page, 0.5, 0.55)
    expect(page.locator("#selection")).to_be_visible()
    for lane in ("worker 0", "worker 1", "training thread", "model (CPU)"):
        expect(page.locator(PLOT)).to_contain_text(lane)
    zoomed = shown_range(page)
    assert zoomed[1] - zoomed[0] < (whole[1] - whole[0]) / 2
    with page.expect_response(lambda response: "timeline-drawing" in (response.request.post_data or "")):
        await_update(page)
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
    page.click("#open-what-if")
    page.fill("#cores", "48")
    expect(page.locator("#workers-text")).to_contain_text("With 48 cores")
    page.click("#open-report")
    expect(page.locator("#report-card")).to_contain_text("Where the time goes")
    page.click("#open-explain")
    page.fill("#log", ERROR)
    expect(page.locator("#explanation-card")).to_contain_text("single-huge-allocation")
    assert page.locator(".page img, .page a").count() == 0

    errors = list(page.errors)  # the server may end in the middle of an answer, which the browser then logs
    (tmp_path / "stop").touch()
    expect(page.locator("#gone")).to_be_visible()
    expect(page.locator("#gone")).to_contain_text(re.compile(r"gpuflow dashboard \S*runs.live"))
    requests = len(page.requested)
    page.click("#open-timeline")
    expect(page.locator(PLOT)).to_be_visible()
    drag(page, 0.2, 0.4)
    page.wait_for_timeout(2000)
    expect(page.locator("#verdict")).to_have_text("data-bound")
    assert [url for url in page.requested[requests:] if url.startswith("http")] == []
    assert errors == []
    own = job.url.partition("?")[0]
    assert [url for url in page.requested if not url.startswith((own, "data:", "blob:"))] == []


def test_the_html_report_opens_offline(page, tmp_path):
    run = write_run(tmp_path / "run", 2, data=0.02, host=0.005, host_function=HOSTILE, command=("python", HOSTILE))
    report = tmp_path / "report.html"
    report.write_text(html_report(advise(run)), encoding="utf-8")
    page.context.set_offline(True)
    page.goto(report.as_uri())
    expect(page.locator("#verdict")).to_have_text("data-bound")
    expect(page.locator(".paste")).to_contain_text("num_workers=")
    for figure, text in (("timeline", "GPU utilisation"), ("flame", HOSTILE), ("device-memory", "live tensors")):
        expect(page.locator(f"#{figure}-figure")).to_contain_text(text)
    expect(page.locator(".document")).to_contain_text("Where the time goes")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    assert page.locator(".page img, .page a").count() == 0
    assert page.errors == []
    assert [url for url in page.requested if not url.startswith(("data:", "blob:"))] == [report.as_uri()]
