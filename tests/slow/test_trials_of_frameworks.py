"""Trials of jobs that save and delete checkpoints through a real framework."""

import sys

import pytest
from support import JOBS, call, gpuflow


@pytest.fixture(scope="module", params=["hf_trainer_saves.py", "lightning_saves.py"])
def saving_job(request, tmp_path_factory):
    """A job that has already run once, so that it has checkpoints to overwrite and delete."""
    folder = tmp_path_factory.mktemp("project")
    call(sys.executable, JOBS / request.param, "out", cwd=folder, check=True)
    for file in (folder / "out").rglob("*"):
        if file.suffix in (".safetensors", ".ckpt"):  # so that an identical rewrite would show
            file.write_bytes(file.read_bytes() + b"earlier")
    return JOBS / request.param, folder


@pytest.mark.parametrize("kind", ["", "stop-before-write"])
@pytest.mark.parametrize(
    "trial", [["tune", "--trials", "2"], ["fit"], ["rehearse", "--batches", "1000"]], ids=lambda trial: trial[0]
)
def test_a_trial_leaves_every_file_as_it_was(trial, kind, saving_job, tmp_path):
    job, folder = saving_job

    def contents():
        return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    before, environment = contents(), {"GPUFLOW_GUARD_KIND": kind, "GPUFLOW_RUNS": str(tmp_path)}
    result = gpuflow(*trial, "--yes", job, "out", cwd=folder, env=environment)
    assert len(before) > 0
    assert contents() == before
    # These jobs run on the CPU, so fit gets as far as its first trial, and then has nothing to fit.
    assert (result.returncode, "used no CUDA GPU" in result.stderr) == ((1, True) if trial == ["fit"] else (0, False))
