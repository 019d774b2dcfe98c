"""Dispatch and combine as separate calls."""
