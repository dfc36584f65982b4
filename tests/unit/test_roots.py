"""Whose code a file is."""

import pytest
from support import TESTS, answer

from gpuflow.record.frames import Roots

RECORDED = Roots(
    ["/env/lib/python3.11/site-packages", "/opt/python/lib/python3.11", "/tmp/torchinductor_me", "C:\\Py\\Lib"]
)


@pytest.mark.parametrize(
    ("file", "mine"),
    [
        ("/project/train.py", True),
        ("/home/me/Lib/bin/train", True),
        ("/tmp/torchinductor_me_too/train.py", True),
        ("<ipython-input-3-abc>", True),
        ("/tmp/torchinductor_me/ab/cabc.py", False),
        ("/env/lib/python3.11/site-packages/torch/nn.py", False),
        ("/added/later/site-packages/timm/data.py", False),
        ("C:\\Py\\Lib\\queue.py", False),
        ("<frozen runpy>", False),
    ],
)
def test_the_jobs_own_roots_decide(file, mine):
    assert RECORDED.is_user_file(file) == mine


def test_the_innermost_root_wins():
    roots = Roots(["/project/.venv/site-packages"], ["/project", "/project/.venv/site-packages/mine"])
    files = ["/project/a.py", "/project/.venv/site-packages/torch/a.py", "/project/.venv/site-packages/mine/a.py"]
    assert list(map(roots.is_user_file, files)) == [True, False, True]


def test_a_stored_run_can_be_read_with_another_source(tmp_path):
    def functions(*options):
        report = answer("report", TESTS / "runs" / "format-1", *options, cwd=tmp_path)
        return {frame["function"] for line in report["lines"] for frame in line["stack"]}

    assert functions() < functions("--source", "/env/lib/python3.11/site-packages/torch")
