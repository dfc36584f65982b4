"""Adds the one file that pyproject.toml cannot: `gpuflow.pth`, which starts the probes in a job that gpuflow runs."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# Python runs this line as it starts. Without one of these variables it does nothing.
HOOK = 'import os; any(map(os.environ.get, ("GPUFLOW_RUN", "GPUFLOW_GUARD"))) and __import__("gpuflow.probes.entry")'


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build folder.
        folder = Path(self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "gpuflow.pth").write_text(HOOK + "\n")


setup(cmdclass={"build_py": BuildWithHook})
