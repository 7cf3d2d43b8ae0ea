"""Rewrites a trace so that it launches fewer kernels."""
