"""Sends CPU tensors down the GPU's path, through Triton's interpreter."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_rebinding = torch.library.Library("fused_ops", "IMPL")
for _name in ("col_sum", "sort_edges", "aggregate", "edge_gate", "row_dot"):
    _launch = torch.library.get_kernel(f"fused_ops::{_name}", "CUDA").call_boxed
    _rebinding.impl(_name, _launch, "CPU", with_keyset=True, allow_override=True)


def _sort(values):
    """The interpreter takes seconds to step through Triton's own sorting network."""
    handle = interpreter.TensorHandle(np.sort(values.handle.data), values.handle.dtype)
    return tl.tensor(handle, values.type)


tl.sort = _sort
