"""From each process's rows to its steps, with their device time by class."""
