"""Turns the traces of torch.profiler into a run folder."""
