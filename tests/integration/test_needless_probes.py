"""What the probes read of texts, generation, frozen models and recomputing."""

import sys

import pytest
import torch
from support import JOBS, call, record

from gpuflow.probes.pytorch.work import tokens_in
from gpuflow.record.schema import NOT_FILLED, TOLD

IDS = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 9], [5, 9, 9, 9]])
MASK = (IDS != 9).long()


@pytest.mark.parametrize(
    ("batch", "texts"),
    [
        ({"input_ids": IDS, "attention_mask": MASK}, [([4, 2, 1], 4, TOLD)]),
        ({"input_ids": IDS.flip(1), "attention_mask": MASK.flip(1).bool()}, [([4, 2, 1], 4, TOLD)]),
        ({"input_ids": IDS, "labels": IDS.where(IDS != 9, -100)}, [([4, 2, 1], 4, TOLD)]),
        ({"input_ids": IDS, "labels": IDS}, [([4, 2, 1], 4, 9)]),
        ((IDS, torch.zeros(3)), [([4, 2, 1], 4, 9)]),
        ({"input_ids": torch.arange(12).view(3, 4), "labels": torch.full((3, 4), -100)}, [([4] * 3, 4, NOT_FILLED)]),
        (
            {"a_input_ids": IDS, "a_attention_mask": MASK, "b_input_ids": IDS[:, :2], "b_attention_mask": MASK[:, :2]},
            [([4, 2, 1], 4, TOLD), ([2, 2, 1], 2, TOLD)],
        ),
        ({"input_features": torch.zeros(3, 2, 4), "attention_mask": MASK}, None),
        (object(), None),
    ],
)
def test_lengths(batch, texts):
    assert getattr(tokens_in(batch, 3), "texts", None) == texts


def test_each_part_is_timed_and_the_job_learns_the_same(tmp_path):
    run = record(tmp_path, JOBS / "needless_parts.py")
    report, plain = run.report, call(sys.executable, JOBS / "needless_parts.py", cwd=tmp_path)
    assert run.result.stdout == plain.stdout != ""
    assert {part["kind"] for part in report["efficiency"]["parts"]} == {"generation", "frozen", "recompute"}
    assert report["efficiency"]["padding_share"] == 3 / 16
    assert (report["steps"], report["evaluation"], report["generation"]["batch"]) == (32, None, 4)
    assert not [warning for warning in report["warnings"] if "turned itself off" in warning]
