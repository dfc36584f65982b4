"""Where memory goes, whether it leaks, and why it ran out."""
