"""The transports and expert kernels of the split path."""
