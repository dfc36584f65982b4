"""Does what scripts do before their first step, none of which should end a trial."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import subprocess
import tempfile
from multiprocessing import shared_memory
from pathlib import Path

import filelock

if __name__ == "__main__":
    os.makedirs("out", exist_ok=True)
    for _ in range(2):
        Path("out/run-2/logs").mkdir(parents=True, exist_ok=True)
    Path("out/run-2/config.yaml").write_text("lr: 1")
    assert Path("out/run-2/config.yaml").read_text() == "lr: 1"
    assert sorted(os.listdir("out/run-2")) == ["config.yaml", "logs"]
    assert os.access("out/run-2", os.W_OK) and shutil.disk_usage("out/run-2").total
    shutil.rmtree(Path("out/run-2/logs").resolve(strict=True))
    (marker := Path(tempfile.mkdtemp(), "ready")).touch()
    assert marker.exists()
    with filelock.FileLock("data.lock"):
        pass
    logging.basicConfig(filename="train.log")
    logging.warning("started")
    with open("notes.txt", "a") as notes, open(os.devnull, "w") as nothing:
        notes.write("more")
        nothing.write("nothing")
    with contextlib.suppress(FileNotFoundError):
        os.remove("out/absent.bin")
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir="/tmp"):
        Path(folder, "draft.bin").write_bytes(b"draft")
        subprocess.run(f"cp out/model.bin {folder} >/dev/null 2>&1", shell=True, check=True)
    assert sqlite3.connect("out/runs.db").execute("select * from runs").fetchall() == [(1,)]
    assert pickle.loads(pickle.dumps((open, os.stat))) == (open, os.stat)
    segment = shared_memory.SharedMemory(create=True, size=4096)
    segment.close()
    segment.unlink()
    with multiprocessing.Manager() as manager:
        assert manager.list([1])[0] == 1
    print("finished")
