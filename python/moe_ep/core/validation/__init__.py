"""Checks made before the core is called."""
