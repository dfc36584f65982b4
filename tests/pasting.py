"""Makes a finding's edits mechanically, as a user who understands nothing of them would."""

import ast
import shlex
from pathlib import Path

from gpuflow.advice.statements import AFTER, AROUND, AT_THE_START


def apply_edits(finding, command):
    """Rewrites the job's source, and returns its new command."""
    assert finding["paste"] == finding["edits"][0]["paste"]
    trees = {
        frame["file"]: ast.parse(Path(frame["file"]).read_text()) for edit in finding["edits"] for frame in edit["at"]
    }
    for edit in finding["edits"]:
        if edit["kind"] == "command":
            command = [*command, *shlex.split(edit["paste"])]
        if edit["where"] == AT_THE_START:
            next(iter(trees.values())).body[:0] = _new(f"import torch\n{edit['paste']}")
        for frame in edit["at"]:
            change = _add_statements if edit["where"] in (AFTER, AROUND) else _set_arguments
            change(trees[frame["file"]], frame["line"], edit["paste"])
    for file, tree in trees.items():
        Path(file).write_text(ast.unparse(tree))
    return command


def _new(text):
    """Its nodes have no line, so that a later edit cannot take them for the user's."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        node.lineno = 0
    return tree.body


def _set_arguments(tree, line, paste):
    wanted = _new(paste if paste.startswith("DataLoader(") else f"call({paste})")[0].value.keywords
    call = next(node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.lineno == line)
    call.keywords = [given for given in call.keywords if given.arg not in {new.arg for new in wanted}] + wanted


def _add_statements(tree, line, paste):
    bodies = (node.body for node in ast.walk(tree) if isinstance(getattr(node, "body", None), list))
    body, at = next((body, at) for body in bodies for at, statement in enumerate(body) if statement.lineno == line)
    if paste.endswith(":"):
        [block] = _new(f"{paste} pass")
        block.body, body[at] = [body[at]], block
    else:
        body[at + 1 : at + 1] = _new(paste)
