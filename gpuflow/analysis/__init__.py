"""From a recorded run to numbers and diagnoses. It holds no sentence, and never imports torch."""
