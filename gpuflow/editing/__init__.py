"""Finds things in the user's files and command, and changes their text. It knows nothing of what a run showed."""
