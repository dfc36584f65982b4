"""The run as a table of GPUs by time. The verdict, the stages, the ranks and every range are sums over it."""
