"""Starts the probes in a Python that lacks gpuflow, then runs the sitecustomize that this one hides.

Any interpreter that the job starts loads this file, so its syntax suits old ones too.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGES = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_OLDEST_PYTHON = (3, 10)


def _start_probes():  # type: () -> None
    import importlib.machinery
    import importlib.util

    if "gpuflow" not in sys.modules:
        # It alone is loaded from that folder, since the job must not see the launcher's other packages.
        spec = importlib.machinery.PathFinder.find_spec("gpuflow", [_PACKAGES])
        assert spec and spec.loader
        sys.modules["gpuflow"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["gpuflow"])
    importlib.import_module("gpuflow.probes.entry")


def _end_if_unguarded():  # type: () -> None
    """The note has the trial stop and name this program, as the guard's own would."""
    scratch = os.environ.get("GPUFLOW_GUARD")
    if scratch and os.environ.get("GPUFLOW_GUARD_PROGRAMS"):
        with open(os.path.join(scratch, "stopped-program"), "w") as note:
            note.write(sys.executable)
        os._exit(125)


def _restore_path():  # type: () -> None
    """A script that added to an empty PYTHONPATH would have left an empty entry, which means the current folder."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    was_extended = os.environ.get("GPUFLOW_PATH_WAS_EMPTY") and len(entries) > 1
    in_its_place = [os.getcwd()] if was_extended and os.getcwd() not in sys.path else []
    sys.path[:] = [new for old in sys.path for new in (in_its_place if os.path.abspath(old) == _HERE else [old])]


def _run_hidden_sitecustomize():  # type: () -> None
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):  # the user's file exists, and one of its imports failed
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    try:
        if sys.version_info >= _OLDEST_PYTHON:
            _start_probes()
    except Exception as error:
        sys.stderr.write("gpuflow: the probes did not start in this process: " + repr(error) + "\n")
    _restore_path()
    if "gpuflow.probes.entry" not in sys.modules:
        _end_if_unguarded()
    elif "gpuflow.probes.children" in sys.modules:
        sys.modules["gpuflow.probes.children"].hide_entry()
    _run_hidden_sitecustomize()
