"""Pure functions from a recorded run to a typed report. Never imports torch."""
