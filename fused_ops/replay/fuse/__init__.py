"""Rewrites a trace so that it launches fewer kernels.

`patterns` puts our operators in the place of torch's, `constants` takes out what never changes,
and `merge` computes equal values once and drops those that nothing needs.
"""
