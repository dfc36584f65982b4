"""The demo runs outside the checkout, from a built wheel and from a git URL."""

import os
import shutil
import sys
import sysconfig
import zipfile

import pytest
from support import ROOT, call, variant

BUILD_INPUTS = ("gpuflow", "dashboards", "docs", "pyproject.toml", "setup.py", "README.md")


@pytest.mark.parametrize("source", ["wheel", variant("git")])
def test_the_installed_demo(source, tmp_path):
    clone, home = tmp_path / "clone", tmp_path / "home"
    clone.mkdir()
    home.mkdir()
    for name in BUILD_INPUTS:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, clone / name)
    if source == "git":
        commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
        call("sh", "-c", commit, cwd=clone, check=True)
        target = f"git+file://{clone}"
    else:
        call(sys.executable, "-m", "build", "--wheel", cwd=clone, check=True)
        (target,) = clone.glob("dist/*.whl")
        names = zipfile.ZipFile(target).namelist()
        assert {name.split("/")[0].split("-")[0] for name in names} == {"gpuflow", "gpuflow.pth"}
        assert {"gpuflow/dashboards/assets/live.js", "gpuflow/launch/inline.js"} <= set(names)

    # The dependencies are borrowed, since torch alone is gigabytes.
    call(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path, check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in os.scandir(sysconfig.get_path("purelib")):
        if not entry.name.startswith(("gpuflow", "__editable__")):
            (packages / entry.name).symlink_to(entry.path)
    call(tmp_path / "env/bin/python", "-m", "pip", "install", "--no-deps", target, cwd=tmp_path, check=True)
    shutil.rmtree(clone)

    result = call(tmp_path / "env/bin/gpuflow", "demo", cwd=home, env={"PYTHONPATH": ""})
    assert result.returncode == 0, result.stderr
    assert "DATA-BOUND" in result.stderr
    assert result.stdout.count("trained on") == 2
    assert "measured" in result.stderr.splitlines()[-2]
    assert call(tmp_path / "env/bin/gpuflow", "report", "--html", "report.html", cwd=home).returncode == 0
    assert "num_workers" in call(tmp_path / "env/bin/gpuflow", "help", "too-few-workers", cwd=home).stdout
