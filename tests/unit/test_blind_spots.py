"""The full report says what gpuflow cannot see in a job, and only for jobs that this may affect."""

import pytest
import recordings
from synthetic import write_run

from gpuflow.advice.advise import advise
from gpuflow.record import schema
from gpuflow.record.writer import Writer
from gpuflow.report.document import as_text
from gpuflow.report.full import report_blocks


@pytest.mark.parametrize(
    ("words", "affected", "unaffected"),
    [
        ("On a CPU", "forgot_to_move_the_model", "busy_gpu"),
        ("gaps between kernels", "many_tiny_layers", "busy_gpu"),
        ("a rare copy", "drawn-10000", "busy_gpu"),
        ("Another process uses", "neighbour_that_begins_later", "busy_gpu"),
        ("inside compiled code", "compiled_model_branches", "busy_gpu"),
        ("leave out attention", "sft_with_lora", "no_dataloader"),
        ("sampled stacks", "blocking_logger", "busy_gpu"),
        ("taken for evaluation", "evaluation_without_a_loader", "healthy-validation"),
        ("taken for rollouts", "own_loop_with_one_environment", "ppo_with_one_environment"),
        ("each whole process", "a_replay_buffer_that_fills", "busy_gpu"),
        ("searched the dataset", "no_workers", "one_worker"),
        ("storage stays as fast", "one_worker", "blocking_logger"),
        ("several loaders", "no_workers", "blocking_logger"),
    ],
)
def test_a_blind_spot_is_told_to_the_jobs_that_it_affects(words, affected, unaffected, tmp_path):
    for name in (affected, unaffected):
        recordings.unpack(name, tmp_path / name)
        text = " ".join(as_text(report_blocks(advise(tmp_path / name / "run").report)).split())
        assert (words in text.partition("What gpuflow cannot see in this job")[2]) == (name == affected), name


@pytest.mark.parametrize(("stacks", "is_told"), [("off", True), ("py-spy", False)])
def test_without_a_loader_or_stacks_a_wait_for_batches_cannot_be_told_from_python(stacks, is_told, tmp_path):
    write_run(tmp_path, host=0.02)
    (file,) = tmp_path.glob(f"{schema.PROCESSES}/*/{schema.EVENTS}")
    file.write_text("".join(line for line in file.read_text().splitlines(True) if '"loader"' not in line))
    node = Writer(str(tmp_path), schema.NODES, "node0")
    node.event("stack_source", time=1, source=stacks)
    node.flush()
    assert any("no DataLoader" in warning for warning in advise(tmp_path).report.warnings) == is_told
