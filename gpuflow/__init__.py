"""gpuflow: what the GPU waits for, which line causes it, and what the fix will gain."""

__version__ = "0.1.0"
