"""Keeps all that is outside a trial unchanged while it reruns the user's script."""
