"""One process's rows of the table: its steps, each with a role and with its device's time by class."""
