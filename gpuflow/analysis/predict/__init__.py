"""Replays a run's recorded costs under other settings."""
