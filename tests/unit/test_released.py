"""What a release offered stays: its reports of the stored runs, its Python names, its flags and its routes.

A file in tests/released changes only when a result is corrected on purpose. Later releases may add to any of them.
"""

import inspect
import json

import pytest
from gpuflow.dashboards.server import create_server
from support import TESTS, answer

import gpuflow
from gpuflow import explain
from gpuflow.cli.main import app
from gpuflow.report.view import ReportView, json_schema

RELEASED, RUNS = TESTS / "released", TESTS / "runs"


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from differences(old[key], new[key], f"{path}.{key}") if key in new else [f"{path}.{key} is gone"]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new)):
            yield from differences(*pair, f"{path}[{index}]")
    elif new != (pytest.approx(old, rel=1e-4, abs=1e-7) if isinstance(old, float) else old):
        yield f"{path} was {old!r}, and is {new!r}"


def parameters(function):
    return {
        name: [position if one.kind is not one.KEYWORD_ONLY else None, repr(one.default)]
        for position, (name, one) in enumerate(inspect.signature(function).parameters.items())
    }


def described(value):
    if inspect.isfunction(value):
        return parameters(value)
    if inspect.isclass(value):
        return {name: described(part) for name, part in vars(value).items() if name == "__init__" or name[0] != "_"}
    return {}


def flags(command):
    return {word: getattr(one, "is_flag", False) for one in command.params for word in (*one.opts, *one.secondary_opts)}


def interface():
    public = {
        f"{module.__name__}.{name}": getattr(module, name) for module in (gpuflow, explain) for name in module.__all__
    }
    return {
        "names": {name: described(value) for name, value in {**public, "ReportView": ReportView}.items()},
        "flags": {name: flags(command) for name, command in app.commands.items()},
        "routes": {
            rule.rule: dict.fromkeys(sorted(rule.methods), True)
            for rule in create_server(RUNS / "format-1", "token").url_map.iter_rules()
            if not rule.rule.startswith(("/_", "/assets"))
        },
        "report keys": {
            name: dict.fromkeys(part["properties"], True) for name, part in json.loads(json_schema())["$defs"].items()
        },
    }


@pytest.mark.parametrize("name", sorted(path.name for path in RUNS.iterdir()))
def test_a_stored_run_gives_the_report_that_it_gave(name):
    released = json.loads((RELEASED / f"{name}.json").read_text())
    assert list(differences(released, answer("report", name, cwd=RUNS))) == []


def test_every_released_name_flag_and_route_is_still_there():
    assert list(differences(json.loads((RELEASED / "interface.json").read_text()), interface())) == []


def test_a_changed_or_missing_value_is_noticed_and_an_added_one_is_not():
    old, new = {"a": [1.0, "x"], "b": 2}, {"a": [1.01, "x"], "c": 3}
    assert list(differences(old, new)) == [".a[0] was 1.0, and is 1.01", ".b is gone"]
