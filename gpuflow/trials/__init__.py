"""Short, guarded reruns of the user's command: tune, fit and rehearse."""
