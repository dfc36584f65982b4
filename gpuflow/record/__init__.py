"""The run folder: its schema, writing and reading."""
