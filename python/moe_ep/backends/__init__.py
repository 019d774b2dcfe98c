"""The kernels that a config can name."""
