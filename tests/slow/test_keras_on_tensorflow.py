"""Keras on a back end that gpuflow knows only through Keras' own callbacks."""

import shutil

from pasting import apply_edits
from support import JOBS, answer, functions, record


def run(folder, *command, **options):
    return record(folder, *command, env={"KERAS_BACKEND": "tensorflow", "KERAS_HOME": str(folder)}, **options).report


def test_steps_input_wait_and_evaluation_are_recorded_and_the_advice_works(tmp_path):
    command = [shutil.copy(JOBS / "keras_tensorflow.py", tmp_path), "scans"]
    report = run(tmp_path, *command)
    assert (report["verdict"], report["steps"], report["evaluation"]["steps"]) == ("data-bound", 48, 8)
    assert (report["model"]["parameters"], report["warnings"]) == (17, [])
    finding = report["findings"][0]
    assert (finding["change_at"]["source"], functions(finding)[0]) == ("training = Scans()", "__getitem__")
    assert run(tmp_path, *apply_edits(finding, command))["step_ms"] < report["step_ms"] / 1.5


def test_a_death_in_evaluation_names_the_batch_size_to_change(tmp_path):
    command = [shutil.copy(JOBS / "keras_tensorflow.py", tmp_path), "arrays"]
    report = run(tmp_path, *command, status=1)
    assert report["headline"].startswith("The job ran out of memory in evaluation.")
    finding = report["memory"]["findings"][0]
    assert (finding["paste"], finding["change_at"]["source"][:15]) == ("batch_size=64", "model.evaluate(")
    assert (report["steps"], "OOM" in report["run"]["error"]) == (16, True)
    assert run(tmp_path, *apply_edits(finding, command))["run"]["state"] == "finished"


def test_a_rehearsal_reaches_the_validation_of_a_pipeline(tmp_path):
    env = {"KERAS_BACKEND": "tensorflow", "KERAS_HOME": str(tmp_path)}
    rehearsal = answer("rehearse", "--yes", JOBS / "keras_tensorflow.py", "pipeline", cwd=tmp_path, env=env, status=1)
    assert rehearsal["summary"] == "The job runs out of memory in evaluation."
    assert "from 128 to 64" in rehearsal["memory"]["findings"][0]["notes"][0]
