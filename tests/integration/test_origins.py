"""A real job's flags, its own code and its slow files, as the report names them."""

import os
import sys
import sysconfig

import pytest
from pasting import apply_edits
from support import call, functions, record, script, variant

ROWS = """
    import time, torch
    from torch.utils.data import DataLoader, Subset
    class Rows:
        def __len__(self): return 160
        def __getitem__(self, index): return decode()
    def decode(): return time.sleep(0.01) or torch.ones(8)
    def train(loader):
        model = torch.nn.Linear(8, 8)
        for x in loader:
            model(x).sum().backward()
"""


def test_a_scripts_own_flag_is_advised_even_if_it_is_parsed_before_torch_is_imported(tmp_path):
    options = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--jobs", type=int, default=0)
    args = parser.parse_args()"""
    command = [script(tmp_path, options + ROWS + "    train(DataLoader(Rows(), 4, num_workers=args.jobs))")]
    finding = record(tmp_path, *command).report["findings"][0]
    workers = finding["settings"]["num_workers"]
    assert (finding["paste"], finding["edits"][0]["where"]) == (f"--jobs {workers}", "the command that starts job.py")
    assert record(tmp_path, *apply_edits(finding, command)).report["loaders"][0]["settings"]["num_workers"] == workers


@pytest.fixture
def installed(tmp_path):
    """The interpreter of an environment in which the user's project is installed beside the libraries."""
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path, check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        (packages / entry.name).symlink_to(entry.path)
    (packages / "mine").mkdir()
    script(packages / "mine", ROWS + "    def main(): train(DataLoader(Rows(), 4))", "__init__.py")
    script(packages / "mine", "from mine import main\nmain()", "__main__.py")
    return tmp_path / "env/bin/python", packages


@pytest.mark.parametrize("way", ["module", variant("command"), "installed from here", variant("source"), "none"])
def test_a_project_that_pip_installed_is_the_users_code(way, installed, tmp_path):
    python, packages = installed
    command = ["-m", "mine"] if way == "module" else [script(tmp_path, "import mine\nmine.main()")]
    if way == "command":
        command = [
            script(
                python.parent, "import sys\nfrom mine import main\nif __name__ == '__main__':\n    main()", "mine-train"
            )
        ]
    if way == "installed from here":
        (about := packages / "mine-1.dist-info").mkdir()
        (about / "direct_url.json").write_text(f'{{"url": "{tmp_path.as_uri()}"}}')
        (about / "RECORD").write_text("mine/__init__.py,,\n")
    options = ["--source", packages / "mine"] * (way == "source")
    finding = record(tmp_path, python, *command, options=options).report["findings"][0]
    if way == "none":
        assert "mine builds this loader" in finding["notes"][0]
    else:
        assert (functions(finding)[0], finding["notes"]) == ("decode", [])
        assert "time.sleep" in finding["stack"][0]["source"]
        assert "DataLoader(Rows()" in finding["change_at"]["source"]


@pytest.mark.parametrize("variable", ["HF_MODULES_CACHE", "TORCHINDUCTOR_CACHE_DIR"])
def test_code_that_a_library_generates_or_downloads_is_not(variable, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    script(cache, "import time, torch\ndef decode(): return time.sleep(0.01) or torch.ones(8)", "fetched.py")
    job = script(tmp_path, ROWS + "    from fetched import decode\n    train(DataLoader(Rows(), 4))")
    report = record(tmp_path, job, env={variable: str(cache), "PYTHONPATH": str(cache)}).report
    assert functions(report["findings"][0])[0] == "__getitem__"


@pytest.mark.parametrize(("workers", "field"), [(0, "samples"), (1, "im_files")])
def test_a_slow_sample_is_named_by_its_file(workers, field, tmp_path):
    job = f"""
    class Files(Rows):
        def __init__(self):
            paths = [f"https://me:swordfish@host/{{number}}.jpg" for number in range(160)]
            self.{field} = [(path, 0) for path in paths] if "{field}" == "samples" else paths
        def __getitem__(self, index): return time.sleep(0.5 if index == 117 else 0.002) or torch.ones(8)
    train(DataLoader(Subset(Files(), range(60, 160)), 4, num_workers={workers}))
    """
    slowest = record(tmp_path, script(tmp_path, ROWS + job)).report["loaders"][0]["slowest_samples"][0]
    assert (slowest["index"], slowest["name"]) == (57, "https://me:***@host/117.jpg")


@pytest.mark.parametrize(("building", "line"), [("DataLoader(Rows(), 4)", 13), ("eval('DataLoader(Rows(), 4)')", None)])
def test_a_loader_from_before_the_block_is_found_in_the_source_or_said_to_be_unknown(building, line, tmp_path):
    job = f"""    import gpuflow
    loader = {building}
    with gpuflow.profile(stacks="off", show=True) as run:
        train(loader)
    finding = run.report().findings[0]
    print(finding.change_at.line if not finding.notes else None)
    """
    result = call(sys.executable, script(tmp_path, ROWS + job), cwd=tmp_path)
    assert result.stdout == f"{line}\n", result.stderr
    assert ("DATA-BOUND" in result.stderr, "could not find the line" in result.stderr) == (True, line is None)
