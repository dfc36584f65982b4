"""What the tests in a browser share."""

import contextlib
import re
import subprocess
import sys

from playwright.sync_api import expect

PLOT = "#timeline-figure"


def shown_range(page):
    return page.locator(PLOT).evaluate("plot => plot.layout.xaxis.range")


def await_change(locator):
    expect(locator).not_to_have_text(locator.inner_text(), use_inner_text=True)


def fact(page, name, inside="#header"):
    return page.locator(f"{inside} .facts div:has(span:text-is('{name}')) b")


def column(page, table, index):
    return page.locator(f"{table} tbody tr td:nth-child({index + 1})").all_inner_texts()


@contextlib.contextmanager
def served(*arguments, program=("-m", "gpuflow")):
    command = [sys.executable, *program, "dashboard", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.findall(r"http\S+", server.stderr.readline())[0]
        finally:
            server.terminate()


def drag(page, start, end):
    box = page.locator(f"{PLOT} .nsewdrag").first.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 20, steps=5)
    page.mouse.up()
