"""A small real training job with a real input bottleneck."""
