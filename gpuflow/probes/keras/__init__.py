"""Turns the callbacks of Keras into the core's events, on back ends other than torch."""
