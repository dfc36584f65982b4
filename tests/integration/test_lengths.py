"""The lengths of a batch's texts, as the probes read them."""

import pytest
import torch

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
