"""The tutorial and the page for each stack work as they are written."""

import re

import nbformat
import pytest
from manual import blocks_of, follow
from nbclient import NotebookClient
from support import ROOT

STACKS = sorted(f"stacks/{page.name}" for page in (ROOT / "docs/stacks").glob("*.md") if page.stem != "notebooks")
# What a page's sample output claims, beyond figures that differ between machines.
CLAIMS = r"[A-Z]+-BOUND|\[[a-z-]+\]|\w*workers=|--workers|cache=ram|wait for rank \d|as fast as A|the speed|--- a/\S+"


# These models train on every core, and a gain is promised only where the replay matches the recorded time.
MARKS = {"stacks/ultralytics.md": pytest.mark.alone, "stacks/hugging-face.md": [pytest.mark.alone, pytest.mark.variant]}
MARKS["tutorial.md"] = pytest.mark.alone  # its trial starts 32 workers, and must measure their gain
MARKS |= dict.fromkeys(("stacks/keras.md", "stacks/lightning.md"), pytest.mark.variant)  # as in test_frameworks.py


@pytest.mark.parametrize("page", [pytest.param(page, marks=MARKS.get(page, ())) for page in ("tutorial.md", *STACKS)])
def test_a_page_can_be_followed(page, tmp_path):
    steps = list(follow(page, tmp_path))
    assert steps and all(printed.strip() for printed, _ in steps)
    for printed, shown in steps:
        claims = re.findall(CLAIMS, shown)
        assert bool(claims) == bool(shown)
        assert [claim for claim in claims if claim not in " ".join(printed.split())] == [], printed


def test_the_page_on_notebooks_can_be_followed(tmp_path):
    cells = [nbformat.v4.new_code_cell(text) for _, text in blocks_of("stacks/notebooks.md")]
    notebook = nbformat.v4.new_notebook(cells=cells)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    _, training, reading, watching = (str(cell.outputs) for cell in notebook.cells)
    assert "cell In[1], line 17" in training and "data-bound DataLoader(..., num_workers=" in reading
    assert "iframe" in training and "iframe" in watching
