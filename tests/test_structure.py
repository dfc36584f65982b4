"""Imports run one way, the job needs only the standard library, and Windows can import everything."""

import ast
import sys

import pytest
from support import ROOT

ANYONE = {"errors", "units", "growth", ""}
MAY_IMPORT = {
    "record": set(),
    "explain": set(),
    "probes": {"record"},
    "samplers": {"record"},
    "launch": {"record", "samplers", "probes"},
    "analysis": {"record", "explain"},
    "trials": {"record", "explain", "launch", "analysis"},
    "report": {"record", "analysis", "trials"},
    "dashboards": {"record", "explain", "analysis", "report"},
    "demo": set(),
}
READING = {"gpuflow.record.reader", "gpuflow.record.events"}
POSIX_ONLY = {"fcntl", "pwd", "grp", "resource", "termios", "pty", "tty", "posix"}
MODULES = {
    ".".join(("gpuflow", *path.relative_to(ROOT).with_suffix("").parts[top == "gpuflow" :])): path
    for top in ("gpuflow", "dashboards")
    for path in (ROOT / top).rglob("*.py")
}


def imports(module, top_level=False):
    tree = ast.parse(MODULES[module].read_text())
    for node in tree.body if top_level else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = (
                ".".join([*module.split(".")[: -node.level], *filter(None, [node.module])])
                if node.level
                else node.module
            )
            yield from (
                f"{parent}.{alias.name}" if f"{parent}.{alias.name}" in MODULES else parent for alias in node.names
            )


def layer(module):
    return [*module.split("."), ""][1]


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_imports_run_one_way(name):
    used = {
        layer(target)
        for module in MODULES
        if layer(module) == name
        for target in imports(module)
        if target.startswith("gpuflow")
    }
    assert used <= MAY_IMPORT[name] | ANYONE | {name}


def test_code_inside_the_job_needs_only_the_standard_library_and_torch():
    inside = [module for module in MODULES if layer(module) in ("probes", "record", *ANYONE) and module not in READING]
    used = {target for module in inside for target in imports(module)}
    assert {target.partition(".")[0] for target in used} - sys.stdlib_module_names == {"gpuflow", "torch"}
    assert not used & READING


def test_only_the_probes_and_the_demo_import_torch():
    users = {
        layer(module) for module in MODULES if any(target.partition(".")[0] == "torch" for target in imports(module))
    }
    assert users == {"probes", "demo"}


def test_nothing_posix_only_is_imported_unguarded():
    assert not [module for module in MODULES if POSIX_ONLY & set(imports(module, top_level=True))]
