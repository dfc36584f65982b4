"""The environment of a job: the user's own, and as little more as gets the probes into its Python."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from gpuflow.probes.interpreters import BOOTSTRAP, gets_probes, has_gpuflow, python_command
from gpuflow.record import environment

MOST_SCRIPTS, LARGEST_SCRIPT = 20, 1 << 18
_OTHER_ENVIRONMENT = re.compile(
    r"activate\b|\bworkon\b|\b(?:conda|mamba|micromamba|uv|poetry|pixi|pipenv|pdm|hatch|tox|nox|module|ml|make)\s"
    r"|\b(?:singularity|apptainer)\s|(?<![A-Z_])PATH=|/python[\d.]*\b|\bpython\d\.\d|\$\{?PYTHON(?!PATH)"
)
_ASKS_IF_EMPTY = re.compile(r"""\$\{PYTHONPATH:?[=?+]|\$\{PYTHONPATH:?-[^}]|-[zn] +["']?\$\{?PYTHONPATH""")


def users_environment() -> dict[str, str]:
    """As it was before this Python started, which in the C locale sets LC_CTYPE for itself."""
    given = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    locale = psutil.Process().environ().get("LC_CTYPE")
    return given if locale is None else {**given, "LC_CTYPE": locale}


def with_probes(command: Sequence[str], base: Mapping[str, str]) -> dict[str, str]:
    """Where gpuflow is installed, `gpuflow.pth` starts the probes. Any other Python needs an entry in PYTHONPATH."""
    if not _may_lack_gpuflow(command, base):
        return dict(base)
    if not base.get("PYTHONPATH"):
        # Its answer would change, and with it the job's imports. The job matters more than the profile.
        if _ASKS_IF_EMPTY.search(_text_of(command, base)):
            return dict(base)
        return {**base, "PYTHONPATH": BOOTSTRAP, environment.PATH_WAS_EMPTY: "1"}
    paths = [path for path in base["PYTHONPATH"].split(os.pathsep) if path != BOOTSTRAP]
    return {**base, "PYTHONPATH": os.pathsep.join([BOOTSTRAP, *paths])}


def _may_lack_gpuflow(command: Sequence[str], base: Mapping[str, str]) -> bool:
    if python := python_command(command, base):
        starts_others = os.path.basename(command[0]) in ("conda", "poetry", "pipenv", "pdm", "hatch", "tox", "nox")
        return starts_others or not gets_probes(python, base)
    usual = shutil.which("python", path=base.get("PATH")) or shutil.which("python3", path=base.get("PATH"))
    if not (usual and has_gpuflow(usual)):
        return True
    text = _text_of(command, base).replace(f"{os.path.dirname(usual)}{os.sep}", "")
    return _OTHER_ENVIRONMENT.search(text) is not None


def _text_of(command: Sequence[str], base: Mapping[str, str]) -> str:
    """The command, and the shell scripts that it and they name."""
    if python_command(command, base):
        return ""
    texts, seen = [(" ".join(command), Path())], set()
    for text, folder in texts:
        for word in re.findall(r"[\w./-]+", text):
            for file in (Path(word), folder / word.lstrip("/")):
                if file not in seen and len(texts) <= MOST_SCRIPTS and (script := _shell_script(file)):
                    seen.add(file)
                    texts.append((re.sub(r"(?m)^\s*#.*", "", script), file.parent))
    return "\n".join(text for text, _ in texts)


def _shell_script(file: Path) -> str:
    if file.suffix == ".py" or not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return ""
    with open(file, "rb") as opened:
        start = opened.read(LARGEST_SCRIPT)
    is_script = file.suffix in (".sh", ".bash", ".slurm", ".sbatch", ".env") or re.match(rb"#!.*sh\b", start)
    return start.decode(errors="replace") if is_script else ""
