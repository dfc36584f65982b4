"""Starts the job, injects the probes and passes on signals."""
