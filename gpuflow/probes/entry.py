"""Importing this starts the probes, once. `gpuflow.pth` does so, or else `bootstrap/sitecustomize.py`."""

import os
import sys

try:
    from gpuflow.probes.startup import start

    start()
except Exception as error:
    sys.stderr.write(f"gpuflow: the probes did not start in this process: {error!r}\n")
    if os.environ.get("GPUFLOW_GUARD"):
        os._exit(125)  # a trial must not run unguarded
