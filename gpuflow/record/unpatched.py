"""The standard library as it was before the job could mock it, freeze its clock or make it cooperative.

Code that runs inside the job takes these from here, so that it never calls a stand-in of the job's.
"""

import _thread
import builtins
import importlib.machinery
import json
import os
import time
from types import SimpleNamespace
from typing import TYPE_CHECKING

if not TYPE_CHECKING:
    _thread, json, os = (SimpleNamespace(**vars(module)) for module in (_thread, json, os))
    os.path = SimpleNamespace(**vars(os.path))
    # A second instance of the module, because freezegun finds and replaces the first one's functions wherever they are.
    time = importlib.machinery.BuiltinImporter.create_module(importlib.machinery.BuiltinImporter.find_spec("time"))
    importlib.machinery.BuiltinImporter.exec_module(time)

open, get_ident, start_new_thread = builtins.open, _thread.get_ident, _thread.start_new_thread
perf_counter, process_time, thread_time = time.perf_counter, time.process_time, time.thread_time

__all__ = ["get_ident", "json", "open", "os", "perf_counter", "process_time", "start_new_thread", "thread_time", "time"]
