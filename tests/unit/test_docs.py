"""The docs name only what exists, and their commands run."""

import re

import pytest
from support import ROOT, TESTS

from gpuflow.cli.main import app
from gpuflow.record import schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def sources(folder, pattern="*.py"):
    return "\n".join(path.read_text() for path in folder.rglob(pattern))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_options_exist(page):
    text, commands = page.read_text(), app.commands
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
    for name, rest in re.findall(
        r"(?:^|`|\$ )gpuflow ([a-z]+)\b([^`\n#]*)(?=[`#]|$)",
        "\n".join(re.findall(r"```sh.*?```|`[^`\n]+`", text, re.S)),
        re.M,
    ):
        known = {
            option for parameter in commands[name].params for option in (*parameter.opts, *parameter.secondary_opts)
        }
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", rest.split(" -- ")[0])) <= known | {"--help"}


def test_every_cause_has_an_entry_and_a_workload():
    rows = re.findall(r"^\| `([\w-]+)` .* `(\w+)` \|$", text_of("causes.md"), re.M)
    in_code = re.findall(
        r'"([a-z]+(?:-[a-z]+)+|checkpoint|recompilation|throttled)"', sources(ROOT / "gpuflow/analysis/causes")
    )
    others = re.findall(r"^\| `([a-z\d]+-[a-z-]+)` ", text_of("efficiency.md"), re.M)
    others += re.findall(r"^## (\S+)$", text_of("recipes.md"), re.M)
    assert {cause for cause, _ in rows} == set(in_code) - {"start-up", *others}
    workloads = sources(TESTS / "workloads")
    for cause, workload in rows:
        assert f'"{cause}"' in workloads.split(f"def {workload}(")[0].rpartition("@case(")[2]


def test_every_yes_in_the_support_table_is_a_test():
    named = re.findall(r"\| yes \|.*\| (.*) \|$", text_of("support.md"), re.M)
    assert len(named) > 15
    assert not [name for name in named if f"def {name.strip('`')}(" not in sources(TESTS, "test_*.py")]


def test_the_record_format_lists_every_column():
    for table in schema.TABLES:
        assert f"`{table.file}` | `{' '.join(map(':'.join, table.columns.items()))}`" in text_of("record-format.md")
