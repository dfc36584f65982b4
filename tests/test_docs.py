"""The docs name only what exists, and their commands run."""

import re
import shlex

import pytest
from support import GPUFLOW, ROOT, TESTS, call, script

from gpuflow.cli.main import app
from gpuflow.record import schema

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRAINING = """
    import time, torch
    class Rows:
        def __len__(self): return 160
        def __getitem__(self, index): return time.sleep(0.01) or torch.ones(8)
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.utils.data.DataLoader(Rows(), 4):
        model(x).sum().backward()
        optimizer.step()
"""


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


def test_the_commands_that_record_and_read_run(tmp_path):
    script(tmp_path, TRAINING, "train.py")
    lines = re.findall(r"^gpuflow ((?:run|list|report|export|whatif|compare).*)", text_of("commands.md"), re.M)
    assert len(lines) > 10
    for line in lines:
        result = call(GPUFLOW, *shlex.split(line), cwd=tmp_path)
        assert result.returncode == 0 or "no GPU" in result.stderr, (line, result.stderr)


def test_every_cause_has_an_entry_and_a_workload():
    rows = re.findall(r"^\| `([\w-]+)` .* `(\w+)` \|$", text_of("causes.md"), re.M)
    in_code = re.findall(
        (
            r"(?:cause=|finding\(\s*|_pause\(\s*evidence,\s*|else "
            r')"([a-z]+(?:-[a-z]+)+|checkpoint|recompilation|throttled)"'
        ),
        sources(ROOT / "gpuflow/analysis/causes"),
    )
    assert {cause for cause, _ in rows} == set(in_code)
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
