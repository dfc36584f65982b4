"""Watches the job from outside: NVML, psutil and py-spy."""
