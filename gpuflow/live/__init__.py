"""Follows a run as it grows, for the dashboard, the terminal and the job's trackers."""
