"""The pages that `gpuflow help` prints. They are installed as gpuflow.manual."""
