"""Renders a report, and exports a run for other tools."""
