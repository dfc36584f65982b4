"""What runs inside a job only when it is a trial."""
