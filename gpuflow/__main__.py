"""`python -m gpuflow`."""

from gpuflow.cli.main import main

main()
