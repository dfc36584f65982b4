"""Trials of jobs that save and delete checkpoints through a real framework."""

import sys

import pytest
from support import JOBS, answer, call, gpuflow, script, variant


@pytest.fixture(scope="module", params=["hf_trainer_saves.py", variant("lightning_saves.py")])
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
    "trial",
    [variant(["tune", "--trials", "2", "--rounds", "2"]), ["fit"], ["rehearse", "--batches", "1000"]],
    ids=lambda trial: trial[0],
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
    # A rehearsal that the guard stops has not seen the script to its end.
    status = {"fit": 1, "rehearse": 3 if kind else 0}.get(trial[0], 0)
    assert (result.returncode, "used no CUDA GPU" in result.stderr) == (status, trial == ["fit"])


TRAINER = """
    import sys, torch
    from transformers import Trainer, TrainingArguments

    class Wide(torch.nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x[:, None].expand(-1, 1024, -1))
            return {"loss": logits.sum(), "logits": logits}

    rows = [{"x": torch.ones(8), "labels": 0}]
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=2, per_device_eval_batch_size=2, max_steps=10**7, save_strategy="no",
        eval_strategy=sys.argv[1], eval_steps=10**6,
    )
    trainer = Trainer(Wide(8, 1024), arguments, None, rows * 999, rows * 1400, compute_metrics=lambda _: {})
    trainer.train()
    if sys.argv[1] == "no":
        trainer.evaluate()
"""


@pytest.mark.parametrize("strategy", ["steps", "no"])
def test_a_rehearsal_reaches_the_trainers_evaluation_and_allows_for_its_joined_outputs(strategy, tmp_path):
    command = ["--yes", script(tmp_path, TRAINER), strategy]
    rehearsal = answer("rehearse", *command, cwd=tmp_path, gpus=1, env={"USE_HUB_KERNELS": "NO"}, status=1)
    assert rehearsal["forecast_peak"] == pytest.approx(2 * 1400 * (4 << 20), rel=0.1)
    assert rehearsal["memory"]["findings"][0]["paste"] == "eval_accumulation_steps=1"


@pytest.mark.parametrize("moved", [variant(""), variant("eval_accumulation_steps=1")])
def test_outputs_that_fit_nowhere_are_not_moved_to_ram_and_do_not_pass_there(moved, tmp_path):
    job = TRAINER.replace("rows * 1400", "rows * 10**6").replace("10**6,\n", f"10**6, {moved}\n")
    rehearsal = answer(
        "rehearse",
        "--yes",
        script(tmp_path, job),
        "steps",
        cwd=tmp_path,
        gpus=1,
        env={"USE_HUB_KERNELS": "NO"},
        status=1,
    )
    finding = rehearsal["memory"]["findings"][0]
    assert (finding["paste"], finding["remedies"]) == (None, ["shrink-the-predictions"])


@pytest.mark.variant
def test_fit_edits_the_trainers_own_argument(tmp_path):
    job = script(tmp_path, TRAINER.replace("rows * 999", "rows * 10**5"))
    fit = answer(
        "fit", "--yes", job, "steps", cwd=tmp_path, gpus=1, env={"USE_HUB_KERNELS": "NO", "SIMGPU_MEMORY_GIB": "2"}
    )
    assert (fit["confirmed"], fit["edits"][0]["paste"]) == (True, f"per_device_train_batch_size={fit['largest']}")
