"""Runs are compared by the samples and real tokens that they trained on."""

import numpy as np
import pytest
from synthetic import add_epochs, append_rows, edited, tell, write_run

from gpuflow.advice.advise import advise
from gpuflow.advice.questions import compare
from gpuflow.record import schema
from gpuflow.record.writer import Writer


def run_of(folder, steps=200, epochs=2, tokens=None, **costs):
    """`tokens` are the real ones and the positions in each batch."""
    add_epochs(write_run(folder, steps=steps, **costs), epochs)
    if tokens:
        writer = Writer(str(folder), schema.PROCESSES, "node0-0")
        append_rows(
            writer, schema.TOKENS, time=np.arange(50.0), samples=32, real=tokens[0], positions=tokens[1], named=1
        )
        writer.flush()
    return folder


def compared(first, second):
    return compare(advise(first), advise(second))


def test_an_epoch_that_lost_samples_is_no_gain(tmp_path):
    comparison = compared(run_of(tmp_path / "a", data=0.02), run_of(tmp_path / "b", steps=100))
    assert (comparison.same_work, comparison.speedup, comparison.samples_per_epoch) == (False, None, (3200, 1600))
    assert comparison.slower_by(1000)


def test_padding_is_no_work(tmp_path):
    padded = run_of(tmp_path / "a", compute=0.04, tokens=(2000, 16384))
    comparison = compared(padded, run_of(tmp_path / "b", compute=0.01, tokens=(2000, 2500)))
    assert (comparison.same_work, comparison.speedup) == (True, pytest.approx(40.2 / 10.2, rel=0.01))
    assert comparison.tokens_per_second == pytest.approx((2000 / 0.0402, 2000 / 0.0102), rel=0.01)


def test_truncated_texts_are_other_work(tmp_path):
    comparison = compared(run_of(tmp_path / "a", tokens=(2000, 4096)), run_of(tmp_path / "b", tokens=(1500, 2048)))
    assert (comparison.same_work, comparison.speedup) == (False, None)


def test_a_larger_batch_over_the_same_samples_is_the_same_work(tmp_path):
    with edited(larger := run_of(tmp_path / "b", steps=100, compute=0.012), schema.BATCHES) as batches:
        batches["samples"] = 64
    comparison = compared(run_of(tmp_path / "a"), larger)
    assert (comparison.same_work, comparison.speedup) == (True, pytest.approx(2 * 10.2 / 12.2, rel=0.01))


def test_workers_that_repeat_their_augmentations_do_other_work(tmp_path):
    repeating = run_of(tmp_path / "b", workers=2)
    for epoch in (1, 2):
        tell(
            repeating, "habits", loader=0, began=epoch, generators=[{"path": "dataset.rng", "how": "PCG64", "state": 7}]
        )
    comparison = compared(run_of(tmp_path / "a", data=0.02), repeating)
    assert (comparison.same_work, comparison.speedup, comparison.only_in) == (False, None, {"repeats-draws": "B"})


MODEL = {
    "name": "Net",
    "device": "cuda",
    "parameters": 1,
    "parameter_bytes": 4,
    "gradient_bytes": 4,
    "optimizer_bytes": 0,
}


@pytest.mark.parametrize(
    ("kind", "first", "second", "same"),
    [
        (
            "model",
            MODEL | {"inputs": ["float32[32, 3, 128, 128]"]},
            MODEL | {"inputs": ["float32[32, 3, 64, 64]"]},
            False,
        ),
        ("model", MODEL | {"inputs": ["float32[32, 3, 64, 64]"]}, MODEL | {"inputs": ["uint8[64, 64, 64, 3]"]}, True),
        ("dataset", {}, {"with_replacement": True}, False),
        ("habits", {}, {"uses_up": "dataset.patches"}, False),
        ("habits", {"draws": True}, {}, None),
    ],
)
def test_as_many_samples_may_still_be_other_work(kind, first, second, same, tmp_path):
    runs = (run_of(tmp_path / name, workers=2) for name in "ab")
    told = (tell(run, kind, loader=0, **fields) for run, fields in zip(runs, (first, second)))
    assert compared(*told).same_work is same


def test_the_same_epochs_settle_a_gain_that_uneven_steps_would_hide(tmp_path):
    def stalling(seconds):
        return lambda rank, step: seconds * (step % 100 == 50)

    comparison = compared(run_of(tmp_path / "a", data=stalling(4)), run_of(tmp_path / "b", data=stalling(1.5)))
    assert comparison.job.significant
    assert comparison.epoch_seconds == pytest.approx((5.02, 2.52), rel=0.01)


def test_a_short_batch_counts_as_short(tmp_path):
    with edited(folder := run_of(tmp_path / "run"), schema.BATCHES) as batches:
        batches["samples"][::2] = 8
    report = advise(folder).report
    assert report.samples_per_second == pytest.approx(20 / 0.0102, rel=0.02)


@pytest.mark.parametrize(("shared", "batches"), [(False, 2), (True, 1)])
def test_ranks_that_share_each_batch_count_once(shared, batches, tmp_path):
    folder = run_of(tmp_path / "run", ranks=2, shared_batches=shared)
    assert advise(folder).report.samples_per_second == pytest.approx(batches * 32 / 0.0102, rel=0.02)
