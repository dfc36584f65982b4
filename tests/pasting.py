"""Makes a finding's edits mechanically, as a user who understands nothing of them would."""

import ast
import shlex
from pathlib import Path


def apply_edits(finding, command):
    """Rewrites the job's source, and returns its new command."""
    assert finding["paste"] == finding["edits"][0]["paste"]
    for edit in finding["edits"]:
        if edit["kind"] == "command":
            command = [*command, *shlex.split(edit["paste"])]
        for frame in edit["at"]:
            _set_arguments(Path(frame["file"]), frame["line"], edit["paste"])
    return command


def _set_arguments(file, line, paste):
    wanted = ast.parse(paste if paste.startswith("DataLoader(") else f"call({paste})").body[0].value.keywords
    tree = ast.parse(file.read_text())
    call = next(node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.lineno == line)
    call.keywords = [given for given in call.keywords if given.arg not in {new.arg for new in wanted}] + wanted
    file.write_text(ast.unparse(tree))
