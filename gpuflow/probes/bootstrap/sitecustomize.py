"""Starts gpuflow's probes in a Python process of the job, then runs the sitecustomize that this one hides.

Any interpreter that the job starts loads this file, so its syntax suits old ones too.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_OLDEST_PYTHON = (3, 10)


def _start_probes():  # type: () -> None
    import importlib.util

    # Loaded by path: the job's interpreter may lack gpuflow, and must not see the launcher's other packages.
    spec = importlib.util.spec_from_file_location("gpuflow", os.path.join(_PACKAGE, "__init__.py"))
    assert spec and spec.loader
    sys.modules["gpuflow"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["gpuflow"])
    importlib.import_module("gpuflow.probes.startup").start()


def _run_hidden_sitecustomize():  # type: () -> None
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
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
        if os.environ.get("GPUFLOW_GUARD"):
            os._exit(125)  # a trial must not run unguarded
    _run_hidden_sitecustomize()
