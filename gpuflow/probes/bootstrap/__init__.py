"""The folder that goes on the job's PYTHONPATH. It holds nothing else, so that it shadows nothing else."""
