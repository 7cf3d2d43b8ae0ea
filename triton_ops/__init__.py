"""The GPU kernels of fused_ops, which the plans in csrc/gpu/ launch. Private."""
