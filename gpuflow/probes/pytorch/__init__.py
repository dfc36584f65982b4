"""Turns torch's calls into the core's events."""
