"""Code that runs inside the job. It needs only the standard library and the job's own torch."""
