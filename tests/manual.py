"""Follows a page of the manual as a reader would: saves its files, makes its edits and runs its commands."""

import re
import shlex
import sys
import urllib.request

from support import QUICK_START, ROOT, call, start

ENVIRONMENT = {"USE_HUB_KERNELS": "NO", "HF_HUB_OFFLINE": "1", "YOLO_OFFLINE": "true", "PYTHONPATH": QUICK_START}


def blocks_of(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.M | re.S)


def follow(page, folder, shells=("sh",)):
    """Yields what each block of commands printed, with the output that the page shows for it, if any."""
    blocks, file = blocks_of(page), None
    for (language, text), (next_language, shown) in zip(blocks, [*blocks[1:], ("", "")]):
        if language == "python":
            file = folder / re.match(r"# (\S+\.py)\n", text)[1]
            file.write_text(text)
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            assert file.read_text().count(old) == 1
            file.write_text(file.read_text().replace(old, new))
        elif language in shells:
            printed = [_run(line, folder) for line in text.splitlines()]
            yield printed[-1], shown if next_language == "text" else ""


def _run(line, folder):
    env = {**ENVIRONMENT, "YOLO_CONFIG_DIR": str(folder), "KERAS_HOME": str(folder)}
    if line.startswith("gpuflow dashboard"):
        with start(*shlex.split(line), cwd=folder, env=env) as server:
            try:
                with urllib.request.urlopen(re.findall(r"http\S+", server.stderr.readline())[0]) as page:
                    return page.read().decode()
            finally:
                server.terminate()
    result = call("sh", "-c", line, cwd=folder, env=env, timeout=300)
    assert result.returncode == 0, f"{line}\n{result.stderr[-3000:]}"
    return result.stdout + result.stderr


if __name__ == "__main__":  # python tests/manual.py PAGE SHELL, in an empty folder
    from pathlib import Path

    for printed, _ in follow(sys.argv[1], Path.cwd(), sys.argv[2:]):
        print(printed)
