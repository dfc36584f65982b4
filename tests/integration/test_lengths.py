"""A loader's length is worked out without a call of the job's code, or is left unknown."""

import numpy
import pandas
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset, TensorDataset

from gpuflow.probes.pytorch.loader_settings import batches_in


class Stored:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        """A docstring is no effect."""
        return len(self.rows)


class Windows(Stored):
    width = 3

    @property
    def count(self):
        return self.rows.shape[0]

    def __len__(self):
        return self.count - self.width + 1


class Counted(Stored):
    def __len__(self):
        self.rows.append(0)
        return 10


@pytest.mark.parametrize(
    "options", [{"batch_size": 4}, {"batch_size": 4, "drop_last": True, "shuffle": True}, {"batch_size": None}]
)
@pytest.mark.parametrize(
    "dataset",
    [
        range(10),
        torch.ones(10),
        TensorDataset(torch.ones(11)),
        Stored(pandas.DataFrame({"a": range(13)})),
        Windows(numpy.ones(20)),
        ConcatDataset([Subset(Stored([1] * 9), [1, 2]), Stored("abcde")]),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_the_length_is_the_one_that_len_gives(dataset, options):
    loader = DataLoader(dataset, **options)
    assert batches_in(loader, calls_len=False) == len(loader)


def test_a_rank_gets_its_share():
    assert batches_in(DataLoader(range(40), 2, sampler=DistributedSampler(range(40), 4, 0)), calls_len=False) == 5


def test_a_length_with_an_effect_is_known_only_to_a_trial():
    loader = DataLoader(Stored(Counted(calls := [])), 2)
    assert (batches_in(loader, calls_len=False), calls) == (None, [])
    assert batches_in(loader, calls_len=True) == 5
