"""From diagnoses to words, and to the change as the user's own framework takes it."""
