"""The GPU kernels of fused_ops and their launchers. Private; arguments are checked by callers."""
