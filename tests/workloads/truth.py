"""Compares a recorded run with the simulator's own account of it."""

import numpy as np

from gpuflow.analysis.evidence import Evidence
from gpuflow.record.reader import Run


def kernel_share(folder, truth, device=0):
    """The share of the run's steady state in which a kernel really ran, other than a collective's."""
    track = Evidence(Run(folder)).track
    monotonic = np.array(track.steady_span) - track.source.clock_shift
    busy = np.array(truth["devices"][device]["busy_ns"]["kernel"]) / 1e9
    edges = (truth["epoch_monotonic_ns"] + truth["bucket_ns"] * np.arange(len(busy) + 1)) / 1e9
    before, after = np.interp(monotonic, edges, np.r_[0, np.cumsum(busy)])
    return float((after - before) / (monotonic[1] - monotonic[0]))
